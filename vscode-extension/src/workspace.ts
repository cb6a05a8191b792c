/** The window's folders. */

import * as vscode from "vscode";

export function folderPaths(): string[] {
  return (vscode.workspace.workspaceFolders ?? []).map((folder) => folder.uri.fsPath);
}

/** The folder that a command should act on, or undefined if the user cancels the choice. */
export async function chooseFolder(): Promise<string | undefined> {
  const folders = folderPaths();
  if (folders.length === 0) throw new Error("Open the project's folder first.");
  return folders.length === 1 ? folders[0] : (await vscode.window.showWorkspaceFolderPick())?.uri.fsPath;
}
