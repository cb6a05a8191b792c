/** What a user sees and does in a VS Code window. */

import { expect, type Locator, type Page, test } from "@playwright/test";

export class Workbench {
  readonly statusItem: Locator;
  readonly squiggles: Locator;
  readonly picker: Locator;
  readonly terminal: Locator;

  constructor(readonly page: Page) {
    this.statusItem = page.locator('[id="probe.probe.status"]');
    this.squiggles = page.locator(".squiggly-error");
    this.picker = page.locator(".quick-input-widget");
    this.terminal = page.locator(".xterm-rows:visible");
  }

  /** A line of the editor, with its inlay hint. Spaces are drawn as no-break spaces, which the match allows for. */
  line(text: string): Locator {
    return this.page.locator(".view-line", { hasText: text });
  }

  row(view: "Findings" | "Modules" | "Runs", text: string): Locator {
    const pane = this.page.locator(".pane", { has: this.page.getByRole("heading", { name: view }) });
    return pane.getByRole("treeitem").filter({ hasText: text });
  }

  notification(text: string | RegExp): Locator {
    return this.page.locator(".notification-toast", { hasText: text });
  }

  choice(text: string): Locator {
    return this.picker.getByRole("option").filter({ hasText: text }).first();
  }

  async command(title: string): Promise<void> {
    // The palette lists what was available when it opened.
    await expect(async () => {
      await this.page.keyboard.press("Escape");
      await this.page.keyboard.press("F1");
      await this.picker.locator("input[type=text]").fill(`>${title}`, { timeout: 2000 });
      await this.choice(title).click({ timeout: 2000 });
    }).toPass();
  }

  /** Chooses from the open quick-fix menu, which ignores clicks until the mouse has moved over it. */
  async action(title: string): Promise<void> {
    const row = this.page.locator(".action-widget .monaco-list-row", { hasText: title });
    await this.pointAt(row);
    await row.click();
  }

  /** New hints move the text and close a hover, so this tries again. */
  async expectHover(target: Locator, text: RegExp): Promise<void> {
    await expect(async () => {
      await this.page.mouse.move(0, 0);
      await this.pointAt(target);
      await expect(this.page.locator(".monaco-hover:visible")).toContainText(text, { timeout: 3000 });
    }).toPass();
  }

  /** The mouse goes by position, since the editor's layers cover one another. */
  private async pointAt(target: Locator): Promise<void> {
    const box = await target.boundingBox();
    if (!box) throw new Error(`${target} is not on the screen`);
    await this.page.mouse.move(box.x + box.width / 2, box.y + box.height / 2, { steps: 3 });
  }

  async screenshot(name: string): Promise<void> {
    await this.page.screenshot({ path: `${test.info().project.outputDir}/${name}.png` });
  }
}
