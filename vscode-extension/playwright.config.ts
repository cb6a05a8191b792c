import { defineConfig } from "@playwright/test";
import which from "which";

// In milliseconds. Only a failure waits this long.
const PATIENCE = 45_000;

export default defineConfig({
  testDir: "test",
  outputDir: "../build/editor-test",
  reporter: "list",
  workers: 1,
  timeout: 120_000,
  expect: { timeout: PATIENCE, toPass: { timeout: PATIENCE } },
  use: {
    actionTimeout: PATIENCE,
    launchOptions: {
      executablePath: process.env.CHROMIUM ?? which.sync("chromium"),
      args: ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    },
  },
});
