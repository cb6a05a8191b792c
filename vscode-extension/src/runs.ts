/** Commands that start a run, choose one, or open it in the trace browser. */

import * as path from "node:path";
import * as vscode from "vscode";
import { type Run, runsRequest } from "./protocol";
import type { Server } from "./server";
import { describeFindings, describeStart, joined, literal, programName, STATE_ICONS } from "./text";

export async function runFile(server: Server, uri?: vscode.Uri): Promise<void> {
  const cli = await server.cli();
  const document = uri ? await vscode.workspace.openTextDocument(uri) : vscode.window.activeTextEditor?.document;
  if (document?.languageId !== "python" || document.uri.scheme !== "file") {
    throw new Error("Open a saved Python script to run it with probe.");
  }
  if (document.isDirty && !(await document.save())) return;
  const folder = vscode.workspace.getWorkspaceFolder(document.uri)?.uri.fsPath ?? path.dirname(document.fileName);
  await cli.inTerminal("run", document.fileName, folder);
}

export async function pickRun(server: Server, run?: Run): Promise<void> {
  const choice = run ?? (await vscode.window.showQuickPick(runChoices(server), { placeHolder: "The run to show" }));
  if (choice) await server.execute("probe.pinRun", choice.path);
}

export async function browseTrace(server: Server, run = server.run): Promise<void> {
  const cli = await server.cli();
  if (!run) throw new Error("There is no run to open yet.");
  await cli.inTerminal("view", run.path, path.dirname(run.path));
}

async function runChoices(server: Server): Promise<(vscode.QuickPickItem & { path: string | null })[]> {
  const runs = await server.list(runsRequest, {});
  return [
    { label: "Follow the newest run", iconPath: new vscode.ThemeIcon("sync"), path: null },
    ...runs.map((run) => ({
      label: literal(programName(run)),
      iconPath: new vscode.ThemeIcon(run.pinned ? "pinned" : STATE_ICONS[run.state]),
      description: joined([describeStart(run), run.state, describeFindings(run)]),
      detail: literal(vscode.workspace.asRelativePath(run.path)),
      path: run.path,
    })),
  ];
}
