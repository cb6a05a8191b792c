/** One sitting in a real editor, from a faulty run to a clean one. Starting the editor is slow, so the tests share it. */

import { type ChildProcess, execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import * as os from "node:os";
import * as path from "node:path";
import { expect, test } from "@playwright/test";
import which from "which";
import { CodeServer, REPOSITORY } from "./code-server";
import { Workbench } from "./workbench";

const PROBE = which.sync("probe");
const PYTHON = path.join(path.dirname(PROBE), "python");
const ENDLESS = "100000";

const children: ChildProcess[] = [];
let home: string;
let project: string;
let editor: CodeServer;
let window: Workbench;
let training: ChildProcess;

function start(program: string, ...args: string[]): ChildProcess {
  const child = spawn(program, args, { cwd: project, stdio: "ignore" });
  children.push(child);
  return child;
}

function newestRun(): string {
  const dumps = path.join(project, ".probe");
  const names = fs.readdirSync(dumps).filter((name) => /^\d/.test(name));
  return path.join(dumps, `${names.sort().at(-1)}`);
}

function ask(...args: string[]) {
  return JSON.parse(execFileSync(PROBE, [...args, "--format", "json"], { encoding: "utf8" }));
}

async function interrupt(child: ChildProcess): Promise<void> {
  child.kill("SIGINT");
  await once(child, "exit");
}

test.describe.configure({ mode: "serial" });

test.beforeAll(async ({ browser }) => {
  home = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), "probe-editor-")));
  project = path.join(home, "load forecast");
  fs.mkdirSync(path.join(project, ".venv/bin"), { recursive: true });
  fs.copyFileSync(path.join(REPOSITORY, "tests/editor/train.py"), path.join(project, "train.py"));
  editor = new CodeServer(home);
  window = new Workbench(await editor.open(browser, path.join(project, "train.py")));
});

test.afterEach(() => window.screenshot(test.info().title.replace(/\W+/g, "-")));

test.afterAll(async () => {
  for (const child of children) child.kill("SIGKILL");
  spawnSync(PROBE, ["daemon", "stop", project]);
  await editor.stop();
  fs.rmSync(home, { recursive: true, maxRetries: 5 });
});

test("a missing probe gets an install hint, and is then found in .venv", async () => {
  await window.page.getByRole("tab", { name: "probe" }).click();
  await expect(window.page.getByText('run "pip install ."')).toBeVisible();
  fs.symlinkSync(PROBE, path.join(project, ".venv/bin/probe"));
  await window.page.getByRole("button", { name: "Look Again" }).click();
  await expect(window.page.getByText("No runs yet")).toBeVisible();
});

test("the first run brings an offer of the daemon, which starts and stops", async () => {
  training = start(PROBE, "run", "train.py", ENDLESS);
  const isRunning = () => ask("daemon", "status", project).running;
  await window.page.getByRole("button", { name: "Start the Daemon" }).click();
  await expect.poll(isRunning).toBe(true);
  await window.command("probe: Stop the Daemon");
  await expect.poll(isRunning).toBe(false);
});

test("a fault is marked while the run goes on", async () => {
  await expect(window.statusItem).toHaveText(/train\.py.* live at step \d+ · 1 error/);
  await window.row("Findings", "train.py:20").click();
  await expect(window.page.locator('[id="status.editor.selection"]')).toHaveText("Ln 20, Col 35 (17 selected)");
  await expect(window.squiggles).toHaveCount(1);
  await expect(window.line("scaled = readings")).toContainText("float32[32, 10]");
  await expect(window.page.locator(".codelens-decoration").first()).toContainText("1 call");
  await expect(window.row("Modules", "encoder")).toContainText("Sequential");

  await window.expectHover(window.squiggles, /log made 1 NaN of 320.*norm.*gradient/s);
});

test("the live run can be steered", async () => {
  await window.page.getByRole("button", { name: "Pause the Run" }).click();
  await expect(window.statusItem).toContainText("paused");
  await window.page.getByRole("button", { name: "Take a Deep Step" }).click();
  await expect(window.notification("asked for 1 deep step")).toBeVisible();
  await window.page.getByRole("button", { name: "Perturb the Next Step" }).click();
  await expect(window.notification("asked for 1 perturbed step")).toBeVisible();
  await window.page.getByRole("button", { name: "Resume the Run" }).click();
  await expect(window.statusItem).toContainText("live");
  await interrupt(training);
  await expect(window.statusItem).toContainText("ended");
});

test("the quick fix fades the finding, and a rerun clears it", async () => {
  await window.row("Findings", "train.py:20").click();
  await window.command("Quick Fix...");
  await window.action("Clamp the argument of log");
  await expect(window.line("levels =")).toContainText("clamp_min");
  await expect(window.squiggles).toHaveCount(0);
  await expect(window.row("Findings", "train.py:20")).toContainText("edited since");

  await window.command("probe: Run with probe");
  await expect(window.statusItem).toContainText("ended at step 29 · no findings");
  await expect(window.page.getByText("No findings in this run")).toBeVisible();
  await expect(window.page.locator(".squiggly-hint")).toHaveCount(0);
});

test("an older run can be pinned", async () => {
  await window.row("Runs", "1 error").click();
  await expect(window.statusItem).toContainText("1 error");
  await expect(window.row("Runs", "1 error")).toContainText("pinned");
  await window.command("probe: Pick a Run...");
  await window.choice("Follow the newest run").click();
  await expect(window.statusItem).toContainText("no findings");
});

test("the trace browser is started on the shown run", async () => {
  await window.command("probe: Open the Trace Browser");
  await expect(window.terminal).toContainText(new RegExp(`${path.basename(newestRun())}\\s+1 Overview`));
  await window.command("Terminal: Kill All Terminals");
});

test("a changed setting takes effect at once", async () => {
  await expect(window.line("scaled = readings")).toContainText("float32");
  fs.mkdirSync(path.join(project, ".vscode"));
  fs.writeFileSync(path.join(project, ".vscode/settings.json"), JSON.stringify({ "probe.inlayHints": false }));
  await expect(window.line("scaled = readings")).not.toContainText("float32");
});

test("a running process is attached to, and markup in its name stays text", async () => {
  const name = "$(bug) [a](command:b).py";
  // The name as it is drawn: `literal` puts an invisible character before each parenthesis.
  const drawn = /\$\u2060?\(bug\) \[a\]\u2060?\(command:b\)\.py/;
  fs.copyFileSync(path.join(project, "train.py"), path.join(project, name));
  const job = start(PYTHON, name, ENDLESS);
  await expect.poll(() => ask("ps").map((each: { pid: number }) => each.pid)).toContain(job.pid);

  // Other processes of this user are listed too, and must be left alone.
  const entry = window.picker.getByRole("option").filter({ hasText: project }).filter({ hasText: drawn });
  await window.command("probe: Attach to Process...");
  await entry.click();
  await expect(window.statusItem).toContainText(drawn);
  await expect(window.statusItem).toContainText("live");
  await expect(window.row("Runs", name)).toBeVisible();

  await window.command("probe: Detach from Process...");
  await entry.click();
  await expect(window.statusItem).toContainText("ended");
  expect(job.exitCode).toBeNull();
  await interrupt(job);
});

test("a fault in a notebook is marked in its cell", async () => {
  const source = "import torch\nw = torch.ones(3, requires_grad=True)\n(w - 2).sqrt().sum().backward()\n";
  const cells = [{ cell_type: "code", metadata: {}, source, outputs: [], execution_count: null }];
  const notebook = { cells, metadata: { language_info: { name: "python" } }, nbformat: 4, nbformat_minor: 4 };
  fs.writeFileSync(path.join(project, "study.ipynb"), JSON.stringify(notebook));
  const kernel = once(start(PROBE, "run", path.join(REPOSITORY, "tests/editor/kernel.py"), "study.ipynb"), "exit");

  await window.page.getByRole("tab", { name: "Explorer" }).click();
  await window.page.getByRole("treeitem", { name: "study.ipynb" }).click();
  await expect(window.page.locator(".notebookOverlay .squiggly-error")).toHaveCount(1);
  await window.page.getByRole("tab", { name: /^probe/ }).click();
  await window.row("Findings", "study.ipynb:3").click();
  await expect(window.page.locator(".notebookOverlay .selected-text").first()).toBeVisible();
  await kernel;
});

test("a damaged trace is said to be incomplete", async () => {
  const [segment] = fs
    .readdirSync(newestRun(), { recursive: true, encoding: "utf8" })
    .filter((file) => /0\.msgpack$/.test(file));
  const bytes = fs.readFileSync(path.join(newestRun(), `${segment}`));
  const later = newestRun().replace(/\d{6}-\d{6}-\w{4}$/, "235959-999999-abcd");
  const copy = path.join(later, `${segment}`);
  fs.mkdirSync(path.dirname(copy), { recursive: true });
  fs.writeFileSync(copy, bytes.fill(0, bytes.length >> 1, (bytes.length >> 1) + 16));
  await expect(window.notification("damaged")).toHaveCount(1);
  await expect(window.row("Findings", "Not watched")).toContainText("damaged");
});
