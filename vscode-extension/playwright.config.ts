import { defineConfig } from "@playwright/test";
import which from "which";

export default defineConfig({
  testDir: "test",
  outputDir: "../build/editor-test",
  reporter: "list",
  workers: 1,
  timeout: 120_000,
  expect: { timeout: 45_000 },
  use: {
    actionTimeout: 45_000,
    launchOptions: {
      executablePath: process.env.CHROMIUM ?? which.sync("chromium"),
      args: ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    },
  },
});
