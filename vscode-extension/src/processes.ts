/** Attaching to training that is already running, and detaching from it. */

import * as path from "node:path";
import * as vscode from "vscode";
import type { Cli } from "./cli";
import { inform } from "./notifications";
import { literal } from "./text";
import { folderPaths } from "./workspace";

interface Process {
  pid: number;
  command: string;
  directory: string;
  watched: boolean;
}

export async function attach(cli: Cli): Promise<void> {
  const chosen = await pickProcess(cli, false);
  if (!chosen) return;
  // By default the trace goes beside the process, where this window would not see it.
  const [folder] = folderPaths();
  const destination = folder && !isInWorkspace(chosen) ? ["--dir", path.join(folder, ".probe")] : [];
  await report(`Attaching to process ${chosen.pid}`, cli.output("attach", String(chosen.pid), ...destination));
}

export async function detach(cli: Cli): Promise<void> {
  const chosen = await pickProcess(cli, true);
  if (chosen) await report(`Detaching from process ${chosen.pid}`, cli.output("detach", String(chosen.pid)));
}

async function pickProcess(cli: Cli, watched: boolean): Promise<Process | undefined> {
  const all: Process[] = JSON.parse(await cli.output("ps", "--format", "json"));
  const choices = all
    .filter((each) => each.watched === watched)
    .sort((a, b) => Number(isInWorkspace(b)) - Number(isInWorkspace(a)))
    .map((each) => ({
      ...each,
      // The interpreter's folder would push the script out of sight.
      label: literal(each.command.replace(/^\S*\//, "")),
      detail: literal(`process ${each.pid} in ${each.directory}`),
    }));
  if (choices.length === 0) {
    inform(watched ? "probe is watching no process." : "There is no PyTorch process of yours left to attach to.");
    return undefined;
  }
  return vscode.window.showQuickPick(choices, {
    placeHolder: watched ? "The process to stop watching" : "The process to watch",
    matchOnDetail: true,
  });
}

function isInWorkspace({ directory }: Process): boolean {
  return vscode.workspace.getWorkspaceFolder(vscode.Uri.file(directory)) !== undefined;
}

async function report(title: string, output: Promise<string>): Promise<void> {
  inform(await vscode.window.withProgress({ title, location: vscode.ProgressLocation.Notification }, () => output));
}
