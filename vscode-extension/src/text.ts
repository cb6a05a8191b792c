/** Wording that several parts of the window share. */

import * as path from "node:path";
import type { Run, RunState } from "./protocol";

const WORD_JOINER = "\u2060";

export const STATE_ICONS: Record<RunState, string> = {
  reading: "loading~spin",
  starting: "watch",
  live: "pulse",
  paused: "debug-pause",
  ended: "history",
  died: "debug-disconnect",
};

/**
 * Keeps foreign text from being read as markup: `$(icon)` in the status bar and pickers, and `[link](command:...)` in
 * notifications. Those have no escape for a link, so an invisible character breaks up both patterns.
 */
export function literal(text: string): string {
  return text.replace(/[$\]](?=\()/g, `$&${WORD_JOINER}`).replace(/\p{Cc}+/gu, " ");
}

export function counted(count: number, noun: string, plural = `${noun}s`): string {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

/** Joins the parts that are present. */
export function joined(parts: (string | false | null)[], separator = " · "): string {
  return parts.filter(Boolean).join(separator);
}

/** The trace may come from any system, and Windows paths take both kinds of slash. */
export function programName(run: Run): string {
  return path.win32.basename(run.program) || run.name;
}

export function describeFindings(run: Run): string {
  const counts = [
    run.errors > 0 && counted(run.errors, "error"),
    run.warnings > 0 && counted(run.warnings, "warning"),
    run.notes > 0 && counted(run.notes, "note"),
  ];
  return joined(counts, ", ") || "no findings";
}

export function describeStart(run: Run): string | null {
  if (run.started === null) return null;
  const start = new Date(run.started * 1000);
  const day = start.toDateString() === new Date().toDateString() ? {} : ({ month: "short", day: "numeric" } as const);
  return start.toLocaleString(undefined, { ...day, hour: "numeric", minute: "2-digit" });
}
