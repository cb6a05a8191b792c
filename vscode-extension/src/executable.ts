/** Finding the `probe` program. */

import * as os from "node:os";
import * as path from "node:path";
import { PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";
import which from "which";
import { folderPaths } from "./workspace";

const SCRIPTS = process.platform === "win32" ? "Scripts" : "bin";

export const INSTALL_HINT =
  "probe was not found. With your training's Python environment active, run \"pip install .\" in probe's source folder.";

/** The Python extension's environments, or undefined without that extension. */
export function pythonEnvironments(): Promise<PythonExtension["environments"] | undefined> {
  return PythonExtension.api().then(
    (python) => python.environments,
    () => undefined,
  );
}

/** The path of `probe`, or null if it is not installed. A `probe.path` that leads nowhere is an error. */
export async function findProbe(log: vscode.LogOutputChannel): Promise<string | null> {
  const setting = vscode.workspace.getConfiguration("probe").get("path", "");
  if (setting) return configuredProbe(setting);
  for (const candidate of await candidates()) {
    const found = await which(candidate, { nothrow: true });
    if (found) return found;
    log.info(`Not found: ${candidate}`);
  }
  return null;
}

async function configuredProbe(setting: string): Promise<string> {
  const wanted = path.resolve(folderPaths()[0] ?? os.homedir(), setting.replace(/^~(?=[/\\])/, os.homedir));
  const found = await which(wanted, { nothrow: true });
  if (!found) throw new Error(`The setting probe.path names ${wanted}, which is not a program.`);
  return found;
}

async function candidates(): Promise<string[]> {
  const directories = [
    ...(await selectedScriptDirectories()),
    ...folderPaths().map((folder) => path.join(folder, ".venv", SCRIPTS)),
  ];
  return [...directories.map((directory) => path.join(directory, "probe")), "probe"];
}

async function selectedScriptDirectories(): Promise<string[]> {
  const environments = await pythonEnvironments();
  if (!environments) return [];
  const resolved = await Promise.all(
    (vscode.workspace.workspaceFolders ?? [undefined]).map((folder) =>
      environments.resolveEnvironment(environments.getActiveEnvironmentPath(folder)),
    ),
  );
  return resolved.flatMap((environment) => (environment ? [path.join(environment.executable.sysPrefix, SCRIPTS)] : []));
}
