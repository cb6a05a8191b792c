/** A real VS Code on loopback, with the packaged extension installed and nothing shared with the user's own. */

import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import * as path from "node:path";
import { createInterface } from "node:readline";
import type { Browser, Page } from "@playwright/test";

export const REPOSITORY = path.resolve(__dirname, "../..");

const PREFIX = path.join(REPOSITORY, ".tools/editors");
// The code-server script would take whichever node is on PATH.
const NODE = path.join(PREFIX, "bin/node");
const ENTRY = path.join(PREFIX, "share/code-server/out/node/entry.js");
const SETTINGS = {
  "breadcrumbs.enabled": false,
  "chat.disableAIFeatures": true,
  "editor.minimap.enabled": false,
  "editor.stickyScroll.enabled": false,
  "extensions.autoCheckUpdates": false,
  "files.autoSave": "off",
  "git.enabled": false,
  "remote.autoForwardPorts": false,
  "security.workspace.trust.enabled": false,
  "terminal.integrated.gpuAcceleration": "off",
  "workbench.colorTheme": "Default Dark Modern",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.startupEditor": "none",
  "workbench.view.alwaysShowHeaderActions": true,
};

export class CodeServer {
  private readonly password = randomUUID();
  private child: ChildProcess | undefined;

  constructor(private readonly home: string) {}

  async open(browser: Browser, file: string): Promise<Page> {
    const address = await this.start();
    const page = await browser.newPage({ viewport: { width: 1200, height: 680 } });
    await page.request.post(`http://${address}/login`, { form: { password: this.password } });
    const payload = JSON.stringify([["openFile", `vscode-remote://${address}${file}`]]);
    await page.goto(`http://${address}/?${new URLSearchParams({ folder: path.dirname(file), payload })}`);
    return page;
  }

  async stop(): Promise<void> {
    if (this.child?.pid === undefined || this.child.exitCode !== null) return;
    // The group holds the extension host and the language server too.
    process.kill(-this.child.pid);
    await once(this.child, "exit");
  }

  private async start(): Promise<string> {
    const data = path.join(this.home, "data");
    mkdirSync(path.join(data, "User"), { recursive: true });
    writeFileSync(path.join(data, "User/settings.json"), JSON.stringify(SETTINGS));
    const env = {
      ...process.env,
      EXTENSIONS_GALLERY: "{}",
      PASSWORD: this.password,
      // The extension must find probe in the project.
      PATH: "/usr/bin:/bin",
      XDG_CONFIG_HOME: this.home,
      XDG_DATA_HOME: this.home,
    };
    const common = [ENTRY, "--user-data-dir", data, "--disable-telemetry", "--disable-update-check"];
    execFileSync(NODE, [...common, "--install-extension", path.join(REPOSITORY, "dist/probe.vsix")], { env });
    const child = spawn(NODE, [...common, "--bind-addr", "127.0.0.1:0", "--disable-proxy"], {
      env,
      detached: true,
      stdio: ["ignore", "pipe", "ignore"],
    });
    this.child = child;
    return new Promise((resolve, reject) => {
      child.on("exit", (status) => reject(new Error(`code-server ended with status ${status}`)));
      createInterface(child.stdout).on("line", (line) => {
        const address = /listening on http:\/\/([\d.:]+)/.exec(line)?.[1];
        if (address) resolve(address);
      });
    });
  }
}
