/** Wires the server, the status bar, the side view and the commands together. */

import { existsSync } from "node:fs";
import * as path from "node:path";
import * as vscode from "vscode";
import { controlDaemon, offerDaemon } from "./daemon";
import { INSTALL_HINT, pythonEnvironments } from "./executable";
import { isFirstTime, showFailure } from "./notifications";
import { attach, detach } from "./processes";
import type { Run } from "./protocol";
import { browseTrace, pickRun, runFile } from "./runs";
import { Server } from "./server";
import { showStatus } from "./status";
import { showViews } from "./views";
import { folderPaths } from "./workspace";

let activeServer: Server | undefined;

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const log = vscode.window.createOutputChannel("probe", { log: true });
  const server = new Server(log);
  activeServer = server;
  const restart = () => server.restart();
  context.subscriptions.push(
    log,
    showStatus(server),
    showViews(server),
    registerCommands(server, log),
    server.onDidRevise(() => offerDaemon(server, context).catch(showFailure)),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration("probe.path") && restart()),
  );
  (await pythonEnvironments())?.onDidChangeActiveEnvironmentPath(restart, undefined, context.subscriptions);
  await restart();

  // Any Python file activates the extension, so only a project that has used probe is interrupted.
  const hasTraces = folderPaths().some((folder) => existsSync(path.join(folder, ".probe")));
  if (server.state === "missing" && hasTraces && isFirstTime(context.workspaceState, "gaveInstallHint")) {
    void vscode.window.showInformationMessage(INSTALL_HINT, "Look Again").then((answer) => answer && restart());
  }
}

export async function deactivate(): Promise<void> {
  await activeServer?.stop();
}

function registerCommands(server: Server, log: vscode.LogOutputChannel): vscode.Disposable {
  const commands: Record<string, (argument: never) => Promise<void>> = {
    runFile: (uri?: vscode.Uri) => runFile(server, uri),
    pickRun: (run?: Run) => pickRun(server, run),
    followNewest: () => server.execute("probe.pinRun", null),
    browseTrace: (run?: Run) => browseTrace(server, run),
    deepStep: () => server.execute("probe.request", "deep"),
    perturbStep: () => server.execute("probe.request", "perturb"),
    pause: () => server.execute("probe.request", "pause"),
    resume: () => server.execute("probe.request", "resume"),
    attach: async () => attach(await server.cli()),
    detach: async () => detach(await server.cli()),
    startDaemon: async () => controlDaemon(await server.cli(), "start"),
    stopDaemon: async () => controlDaemon(await server.cli(), "stop"),
    restart: () => server.restart(),
    showLog: async () => log.show(),
  };
  return vscode.Disposable.from(
    ...Object.entries(commands).map(([name, command]) =>
      vscode.commands.registerCommand(`probe.${name}`, (argument) => command(argument as never).catch(showFailure)),
    ),
  );
}
