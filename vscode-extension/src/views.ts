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

export function showViews(server: Server): vscode.Disposable {
  const onDidChangeTreeData = server.onDidRevise;
  const findings = vscode.window.createTreeView<Finding | Related>("probe.findings", {
    treeDataProvider: {
      onDidChangeTreeData,
      getChildren: (parent) => (parent ? (parent as Finding).related : server.list(findingsRequest, {})),
      getTreeItem: (node) => ("rule" in node ? findingItem(node, server.run) : relatedItem(node)),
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

function findingItem(finding: Finding, run: Run | null): vscode.TreeItem {
  const when = joined([
    finding.step !== null && `step ${finding.step}`,
    finding.count > 1 && `seen in ${counted(finding.count, "step")}`,
    finding.rank !== null && run !== null && run.processes > 1 && `rank ${finding.rank}`,
    finding.module,
  ]);
  return {
    id: finding.id,
    label: finding.location ? place(finding.location) : finding.rule,
    description: joined([finding.stale && "edited since", finding.title, when]),
    tooltip: joined([joined([finding.rule, when]), finding.message], "\n"),
    iconPath: finding.stale ? new vscode.ThemeIcon("edit") : severityIcon(finding.severity),
    collapsibleState: finding.related.length > 0 ? Collapsed : None,
    command: jumpTo(finding.location),
  };
}

function relatedItem({ message, location }: Related): vscode.TreeItem {
  return { label: place(location), description: message, tooltip: message, command: jumpTo(location) };
}

function moduleItem(module: Module, isRoot: boolean): vscode.TreeItem {
  const facts = [
    module.className !== module.name && module.className,
    module.gradientNorm !== null && `gradient norm ${module.gradientNorm}`,
    module.calls !== null && counted(module.calls, "call"),
  ];
  return {
    id: module.id,
    label: module.name,
    description: joined(facts),
    tooltip: joined([module.name, ...facts], "\n"),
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
