// The buttons that steer a run.

import { button, div, make } from "./dom.js";

/** @type {Record<string, string>} */
const UNDER_WAY = { Pause: "Pausing…", Resume: "Resuming…", Stop: "Stopping…" };

export class Buttons {
  element = div("group");
  #error = make("span", { className: "warning", role: "alert" });
  /** @type {string[]} */
  #names = [];
  /** @type {string | undefined} The one whose effect has not come yet. */
  #pressed;
  #ask;

  /** @param {import("./kernel.js").Ask} ask */
  constructor(ask) {
    this.#ask = ask;
  }

  /** @param {string[]} names */
  update(names) {
    if (names.join() === this.#names.join()) return;
    this.#names = names;
    this.#show(this.#pressed && names.includes(this.#pressed) ? this.#pressed : undefined);
  }

  /** @param {string} [pressed] */
  #show(pressed, error = "") {
    this.#pressed = pressed;
    this.#error.textContent = error;
    const buttons = this.#names.map((name) =>
      Object.assign(
        button(name === pressed ? UNDER_WAY[name] : name, () => this.#press(name)),
        // A pause may be slow to come, and Stop must work meanwhile.
        { className: name.toLowerCase(), disabled: name === pressed || pressed === "Stop" },
      ),
    );
    this.element.replaceChildren(...buttons, this.#error);
  }

  /** @param {string} name */
  async #press(name) {
    this.#show(name);
    try {
      await this.#ask(name);
      // The run may come to its next breakpoint before any news says that it went on.
      if (name === "Resume" && this.#pressed === name) this.#show();
    } catch (error) {
      this.#show(undefined, /** @type {Error} */ (error).message);
    }
  }
}
