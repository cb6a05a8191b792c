/** What `probe lsp` says beyond the standard protocol. */

import { type Location, NotificationType, RequestType } from "vscode-languageclient/node";

export type Severity = "error" | "warning" | "info";
export type RunState = "reading" | "starting" | "live" | "paused" | "ended" | "died";

export interface Run {
  path: string;
  name: string;
  program: string;
  /** In seconds since the epoch. */
  started: number | null;
  state: RunState;
  step: number | null;
  processes: number;
  errors: number;
  warnings: number;
  notes: number;
  /** What probe could not watch. */
  gaps: string[];
  shown: boolean;
  pinned: boolean;
}

export interface Status {
  run: Run | null;
  /** Changes when the findings, the modules or the list of runs may have. */
  revision: number;
}

export interface Related {
  message: string;
  location: Location;
}

export interface Finding {
  id: string;
  rule: string;
  severity: Severity;
  title: string;
  message: string;
  step: number;
  count: number;
  rank: number;
  module: string | null;
  /** The expression has been edited since the run. */
  stale: boolean;
  location: Location | null;
  related: Related[];
}

export interface Module {
  id: string;
  name: string;
  className: string;
  calls: number | null;
  gradientNorm: string | null;
  severity: Severity | null;
  hasChildren: boolean;
  location: Location | null;
}

export const statusNotification = new NotificationType<Status>("probe/status");
export const runsRequest = new RequestType<object, Run[], void>("probe/runs");
export const findingsRequest = new RequestType<object, Finding[], void>("probe/findings");
export const modulesRequest = new RequestType<{ parent: string | null }, Module[], void>("probe/modules");
