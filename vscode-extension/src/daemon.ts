/** Starting and stopping the project's daemon, and the one offer to start it. */

import * as vscode from "vscode";
import type { Cli } from "./cli";
import { inform, isFirstTime } from "./notifications";
import type { Server } from "./server";
import { chooseFolder } from "./workspace";

const START = "Start the Daemon";
const NEVER = "Never Ask";

export async function controlDaemon(cli: Cli, action: "start" | "stop", folder?: string): Promise<void> {
  const project = folder ?? (await chooseFolder());
  if (project) inform(await cli.output("daemon", action, project));
}

/** Asks once a workspace, and only when a run shows that the project uses probe. */
export async function offerDaemon(server: Server, context: vscode.ExtensionContext): Promise<void> {
  const folder = server.run && vscode.workspace.getWorkspaceFolder(vscode.Uri.file(server.run.path))?.uri.fsPath;
  if (!folder || context.globalState.get("neverOfferDaemon")) return;
  if (!isFirstTime(context.workspaceState, "offeredDaemon")) return;
  const cli = await server.cli();
  // Nobody asked for this check, so its failure goes only to the log.
  const status = await cli.output("daemon", "status", "--format", "json", folder).catch(() => null);
  if (status === null || JSON.parse(status).running) return;
  const answer = await vscode.window.showInformationMessage(
    "probe's daemon can watch this project's training however you start it, and keep its traces within a size limit.",
    START,
    NEVER,
  );
  if (answer === START) await controlDaemon(cli, "start", folder);
  if (answer === NEVER) await context.globalState.update("neverOfferDaemon", true);
}
