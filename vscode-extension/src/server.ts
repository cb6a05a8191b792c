/** The life of the `probe lsp` process, and the status that it last reported. */

import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import * as vscode from "vscode";
import {
  ExecuteCommandRequest,
  LanguageClient,
  type RequestParam,
  type RequestType,
  RevealOutputChannelOn,
  ShowMessageNotification,
  State,
} from "vscode-languageclient/node";
import { Cli } from "./cli";
import { findProbe, INSTALL_HINT } from "./executable";
import { showFailure, showServerMessage } from "./notifications";
import { type Run, type Status, statusNotification } from "./protocol";

type ServerState = "starting" | "running" | "missing" | "failed";

const NO_STATUS: Status = { run: null, revision: -1 };

export class Server {
  state: ServerState = "starting";
  private status = NO_STATUS;
  private found: Cli | undefined;
  private client: LanguageClient | undefined;
  private lastRestart = Promise.resolve();
  private isRestartWaiting = false;

  private readonly changed = new vscode.EventEmitter<void>();
  private readonly revised = new vscode.EventEmitter<void>();
  /** The state or the shown run changed, as it does with each step. */
  readonly onDidChange = this.changed.event;
  /** The findings, the modules or the list of runs may have changed. */
  readonly onDidRevise = this.revised.event;

  constructor(private readonly log: vscode.LogOutputChannel) {}

  get run(): Run | null {
    return this.status.run;
  }

  /** Finds probe anew and starts its server. Calls made during a restart share the next one. */
  restart(): Promise<void> {
    if (!this.isRestartWaiting) {
      this.isRestartWaiting = true;
      this.lastRestart = this.lastRestart.then(async () => {
        this.isRestartWaiting = false;
        await this.stop();
        await this.start().catch((error) => {
          this.log.error(error);
          this.update("failed");
          showFailure(error);
        });
      });
    }
    return this.lastRestart;
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = this.found = undefined;
    this.update("starting");
    await client?.dispose().catch((error) => this.log.warn(String(error)));
  }

  /** probe's command line. It may have been installed since the last search, so a miss searches again. */
  async cli(): Promise<Cli> {
    await this.lastRestart;
    if (this.state === "missing") await this.restart();
    if (!this.found)
      throw new Error(this.state === "missing" ? INSTALL_HINT : "probe did not start. Its log says why.");
    return this.found;
  }

  async list<P, R>(request: RequestType<P, R[], void>, parameters: RequestParam<P>): Promise<R[]> {
    return this.client?.isRunning() ? this.client.sendRequest(request, parameters) : [];
  }

  async execute(command: "probe.pinRun" | "probe.request", argument: string | null): Promise<void> {
    if (!this.client?.isRunning()) throw new Error("probe's server is not running.");
    await this.client.sendRequest(ExecuteCommandRequest.type, { command, arguments: [argument] });
  }

  private async start(): Promise<void> {
    const executable = await findProbe(this.log);
    if (!executable) return this.update("missing");
    this.log.info(`Using ${executable}`);
    const cli = new Cli(executable, this.log);
    // The client would answer a broken installation with five attempts and a notification for each.
    await cli.output("lsp", "--help").catch((error: Error) => {
      throw new Error(`${executable} cannot start probe's server: ${error.message}`);
    });
    this.found = cli;

    const client = createClient(executable, this.log);
    this.client = client;
    client.onNotification(statusNotification, (status) => {
      if (this.client === client) this.update("running", status);
    });
    client.onNotification(ShowMessageNotification.type, showServerMessage);
    client.onDidChangeState(({ newState }) => {
      if (this.client !== client) return;
      this.update(newState === State.Running ? "running" : newState === State.Starting ? "starting" : "failed");
    });
    await client.start();
  }

  private update(state: ServerState, status = NO_STATUS): void {
    const isRevised = status.revision !== this.status.revision;
    this.state = state;
    this.status = status;
    this.changed.fire();
    if (isRevised) this.revised.fire();
  }
}

function createClient(executable: string, log: vscode.LogOutputChannel): LanguageClient {
  // The client would log each line of stderr as an error.
  const logLines = (input: Readable) => createInterface(input).on("line", (line) => log.info(line));
  return new LanguageClient(
    "probe",
    "probe",
    { command: executable, args: ["lsp"] },
    {
      documentSelector: ["file", "vscode-notebook-cell"].map((scheme) => ({ scheme, language: "python" })),
      initializationOptions: () => vscode.workspace.getConfiguration("probe"),
      synchronize: { configurationSection: "probe" },
      outputChannel: log,
      stdioOptions: { stdout: logLines, stderr: logLines },
      revealOutputChannelOn: RevealOutputChannelOn.Never,
    },
  );
}
