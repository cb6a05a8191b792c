/** The side view: the shown run's findings and modules, and the list of runs. Tree items take their text as it is. */

import * as path from "node:path";
import * as vscode from "vscode";
import type { Location } from "vscode-languageclient/node";
import {
  type Finding,
  findingsRequest,
  type Module,
  modulesRequest,
  type Related,
  type Run,
  runsRequest,
  type Severity,
} from "./protocol";
import type { Server } from "./server";
import { counted, describeFindings, describeStart, joined, programName, STATE_ICONS } from "./text";

const { Collapsed, Expanded, None } = vscode.TreeItemCollapsibleState;

interface Gap {
  gap: string;
}

export function showViews(server: Server): vscode.Disposable {
  const onDidChangeTreeData = server.onDidRevise;
  const findings = vscode.window.createTreeView<Finding | Related | Gap>("probe.findings", {
    treeDataProvider: {
      onDidChangeTreeData,
      getChildren: (parent) => (parent ? (parent as Finding).related : findingsAndGaps(server)),
      getTreeItem: (node) => ("rule" in node ? findingItem(node) : "gap" in node ? gapItem(node) : relatedItem(node)),
    },
  });
  return vscode.Disposable.from(
    findings,
    vscode.window.registerTreeDataProvider<Module & { isRoot: boolean }>("probe.modules", {
      onDidChangeTreeData,
      getChildren: async (parent) =>
        (await server.list(modulesRequest, { parent: parent?.id ?? null })).map((each) => ({
          ...each,
          isRoot: !parent,
        })),
      getTreeItem: (module) => moduleItem(module, module.isRoot),
    }),
    vscode.window.registerTreeDataProvider<Run>("probe.runs", {
      onDidChangeTreeData,
      getChildren: () => server.list(runsRequest, {}),
      getTreeItem: runItem,
    }),
    server.onDidRevise(() => {
      const { run } = server;
      findings.badge = run ? { value: run.errors + run.warnings, tooltip: describeFindings(run) } : undefined;
    }),
  );
}

async function findingsAndGaps(server: Server): Promise<(Finding | Gap)[]> {
  const findings = await server.list(findingsRequest, {});
  return [...findings, ...(server.run?.gaps ?? []).map((gap) => ({ gap }))];
}

function findingItem(finding: Finding): vscode.TreeItem {
  return {
    id: finding.id,
    label: finding.location ? place(finding.location) : finding.rule,
    description: joined([finding.stale && "edited since", finding.title]),
    tooltip: `${finding.rule}\n${finding.message}`,
    iconPath: finding.stale ? new vscode.ThemeIcon("edit") : severityIcon(finding.severity),
    collapsibleState: finding.related.length > 0 ? Collapsed : None,
    command: jumpTo(finding.location),
  };
}

function gapItem({ gap }: Gap): vscode.TreeItem {
  return { label: "Not watched", description: gap, tooltip: gap, iconPath: new vscode.ThemeIcon("eye-closed") };
}

function relatedItem({ message, location }: Related): vscode.TreeItem {
  return { label: place(location), description: message, tooltip: message, command: jumpTo(location) };
}

function moduleItem(module: Module, isRoot: boolean): vscode.TreeItem {
  const className = module.className !== module.name && module.className;
  const calls = module.calls !== null && `${counted(module.calls, "call")} a step`;
  const norm = module.gradientNorm;
  return {
    id: module.id,
    label: module.name,
    description: joined([className, norm && `grad ${norm}`, calls]),
    tooltip: joined([module.name, className, norm && `gradient norm ${norm}`, calls], "\n"),
    iconPath: module.severity ? severityIcon(module.severity) : new vscode.ThemeIcon("package"),
    collapsibleState: !module.hasChildren ? None : isRoot ? Expanded : Collapsed,
    command: jumpTo(module.location),
  };
}

function runItem(run: Run): vscode.TreeItem {
  const worst = run.errors > 0 ? "error" : run.warnings > 0 ? "warning" : null;
  return {
    id: run.path,
    label: programName(run),
    description: joined([run.pinned ? "pinned" : run.shown && "shown", describeStart(run), describeFindings(run)]),
    tooltip: joined([run.program, joined([run.state, describeFindings(run)]), run.path], "\n"),
    iconPath: new vscode.ThemeIcon(STATE_ICONS[run.state], worst ? severityColor(worst) : undefined),
    command: { title: "Show This Run", command: "probe.pickRun", arguments: [run] },
  };
}

function severityIcon(severity: Severity): vscode.ThemeIcon {
  return new vscode.ThemeIcon(severity, severityColor(severity));
}

function severityColor(severity: Severity): vscode.ThemeColor {
  const name = { error: "Error", warning: "Warning", info: "Info" }[severity];
  return new vscode.ThemeColor(`problems${name}Icon.foreground`);
}

function place({ uri, range }: Location): string {
  return `${path.posix.basename(vscode.Uri.parse(uri).path)}:${range.start.line + 1}`;
}

function jumpTo(location: Location | null): vscode.Command | undefined {
  if (!location) return undefined;
  const { start, end } = location.range;
  const selection = new vscode.Range(start.line, start.character, end.line, end.character);
  return { title: "Go to Source", command: "vscode.open", arguments: [vscode.Uri.parse(location.uri), { selection }] };
}
