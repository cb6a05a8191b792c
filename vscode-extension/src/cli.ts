/** Starting `probe` commands. No shell is involved, so every argument stays one argument. */

import { execFile } from "node:child_process";
import * as path from "node:path";
import * as vscode from "vscode";
import { literal } from "./text";

export class Cli {
  constructor(
    readonly executable: string,
    private readonly log: vscode.LogOutputChannel,
  ) {}

  /** The command's output. Its complaint becomes the error's message. */
  output(...args: string[]): Promise<string> {
    this.log.info(`probe ${args.join(" ")}`);
    return new Promise((resolve, reject) => {
      execFile(this.executable, args, (error, stdout, stderr) => {
        if (stderr) this.log.info(stderr.trimEnd());
        if (error) reject(new Error(stderr.trim().split("\n").at(-1) || error.message));
        else resolve(stdout);
      });
    });
  }

  /** Runs `probe COMMAND TARGET` in a terminal, as a task, so that its output stays when it ends. */
  async inTerminal(command: "run" | "view", target: string, cwd: string): Promise<void> {
    // A task has no way to quote its variables, and ${command:...} would run a command of the editor's.
    const withVariable = [this.executable, target, cwd].find((text) => /\$\{.*\}/s.test(text));
    if (withVariable) {
      throw new Error(
        `VS Code would read part of ${withVariable} as a variable. Use "probe ${command}" in a terminal.`,
      );
    }
    const task = new vscode.Task(
      { type: "probe", command, target },
      vscode.TaskScope.Workspace,
      `probe ${command} ${literal(path.basename(target))}`,
      "probe",
      new vscode.ProcessExecution(this.executable, [command, target], { cwd }),
      [],
    );
    task.presentationOptions = { clear: true, focus: command === "view", showReuseMessage: false };
    await vscode.tasks.executeTask(task);
  }
}
