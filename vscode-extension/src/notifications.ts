/** Messages in the window's corner. Their text may come from a trace or a process, so it is always made literal. */

import * as vscode from "vscode";
import { MessageType, type ShowMessageParams } from "vscode-languageclient/node";
import { literal } from "./text";

export function inform(message: string): void {
  void vscode.window.showInformationMessage(literal(message));
}

export function showFailure(error: unknown): void {
  // Without a button, a notification is cut off after one line.
  void vscode.window
    .showErrorMessage(literal(error instanceof Error ? error.message : String(error)), "Show the Log")
    .then((answer) => answer && vscode.commands.executeCommand("probe.showLog"));
}

export function showServerMessage({ type, message }: ShowMessageParams): void {
  if (type === MessageType.Error) showFailure(message);
  else if (type === MessageType.Warning) void vscode.window.showWarningMessage(literal(message));
  else inform(message);
}

/** True only on the first call with this key, so that a hint is given once. */
export function isFirstTime(memory: vscode.Memento, key: string): boolean {
  if (memory.get(key)) return false;
  void memory.update(key, true);
  return true;
}
