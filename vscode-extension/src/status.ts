/** The status bar item, and the context keys that decide which buttons and commands show. */

import * as vscode from "vscode";
import type { Run } from "./protocol";
import type { Server } from "./server";
import { counted, describeFindings, describeStart, joined, literal, programName, STATE_ICONS } from "./text";

const PROGRAM_WIDTH = 30;

export function showStatus(server: Server): vscode.Disposable {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Left);
  item.name = "probe";
  item.command = "probe.findings.focus";
  const listener = server.onDidChange(() => {
    const { run, state } = server;
    for (const [key, value] of Object.entries({ server: state, run: run?.state, pinned: run?.pinned })) {
      void vscode.commands.executeCommand("setContext", `probe.${key}`, value);
    }
    item.text = run ? summary(run) : "$(warning) probe";
    item.tooltip = run ? details(run) : "probe's server stopped";
    if (run || state === "failed") item.show();
    else item.hide();
  });
  return vscode.Disposable.from(item, listener);
}

function summary(run: Run): string {
  const name = programName(run);
  const program = name.length > PROGRAM_WIDTH ? `${name.slice(0, PROGRAM_WIDTH - 1)}…` : name;
  return joined([
    `$(${STATE_ICONS[run.state]}) ${literal(program)}${run.pinned ? " $(pinned)" : ""}`,
    run.step === null ? run.state : `${run.state} at step ${run.step}`,
    describeFindings(run),
  ]);
}

function details(run: Run): string {
  const start = describeStart(run);
  const facts = [start && `started ${start}`, counted(run.processes, "process", "processes"), run.pinned && "pinned"];
  return joined(
    [`probe: ${run.program}`, joined(facts, ", "), run.path, ...run.gaps.map((gap) => `not watched: ${gap}`)],
    "\n",
  );
}
