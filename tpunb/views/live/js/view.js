// A live view: a heading, and parts that each have a module of their own.

import { Buttons } from "./buttons.js";
import { Charts } from "./charts.js";
import { div, make, showHtml } from "./dom.js";
import { Explorer } from "./explorer.js";
import { Media } from "./media.js";
import { Timeline } from "./timeline.js";
import { Tree } from "./tree.js";

/** @typedef {{element: HTMLElement, update?: (record: any) => void, mark?: (key: string | null) => void}} Part */

/**
 * @typedef {object} ViewRecord
 * @property {string} heading
 * @property {({kind: string} & Record<string, any> | null)[]} parts In news, null stands for a part that is unchanged.
 * @property {string[]} [buttons] The names of those that steer its run.
 * @property {boolean} [isMoving] Whether more news will come.
 */

const SILENCE_MS = 10_000;

export class View {
  element = div("view");
  #heading = make("span");
  #warning = make("div", { className: "warning", role: "alert" });
  #buttons;
  /** @type {Map<number, {kind: string, part: Part}>} */
  #parts = new Map();
  /** @type {HTMLElement | undefined} */
  #focused;
  #silence = 0;
  #ask;

  /**
   * @param {ViewRecord} record
   * @param {import("./kernel.js").Ask} ask
   */
  constructor(record, ask) {
    this.#ask = ask;
    this.#buttons = new Buttons(ask);
    this.element.append(div("heading", this.#heading, this.#buttons.element), this.#warning);
    this.element.addEventListener("focusin", (event) => {
      this.#focused = /** @type {HTMLElement} */ (event.target);
    });
    this.element.addEventListener("focusout", () => {
      // The focus also leaves when this view is taken out of the page, to be put back at once.
      queueMicrotask(() => {
        if (this.element.isConnected && !this.element.matches(":focus-within")) this.#focused = undefined;
      });
    });
    this.update(record);
  }

  /** @param {ViewRecord} record */
  update(record) {
    showHtml(this.#heading, record.heading);
    this.#buttons.update(record.buttons ?? []);
    record.parts.forEach((part, position) => {
      if (part) this.#updatePart(position, part);
    });
    this.#warning.textContent = "";
    clearTimeout(this.#silence);
    if (record.isMoving) {
      const text = `The kernel has sent no news since ${new Date().toLocaleTimeString()}, so this may be out of date.`;
      this.#silence = setTimeout(() => this.#warning.replaceChildren(text), SILENCE_MS);
    }
  }

  /** Gives the focus back to the control that had it before the view was moved. */
  refocus() {
    if (!document.activeElement?.matches("input, textarea, [contenteditable]")) {
      this.#focused?.focus({ preventScroll: true });
    }
  }

  /**
   * @param {number} position
   * @param {any} record
   */
  #updatePart(position, record) {
    const old = this.#parts.get(position);
    if (old?.kind === record.kind && old?.part.update) return old.part.update(record);
    const part = this.#makePart(record);
    this.#parts.set(position, { kind: record.kind, part });
    if (old) old.part.element.replaceWith(part.element);
    else this.element.append(part.element);
  }

  /**
   * @param {any} record
   * @returns {Part}
   */
  #makePart(record) {
    if (record.kind === "explorer") return new Explorer(record, this.#ask);
    if (record.kind === "charts") return new Charts(record, this.#ask);
    if (record.kind === "media") return new Media(record, this.#ask);
    if (record.kind === "timeline") return new Timeline(record);
    if (record.kind === "tree") {
      return new Tree(record, { ask: this.#ask, open: (leaf) => this.#openLeaf(leaf), mark: (key) => this.#mark(key) });
    }
    const element = make("div", { innerHTML: record.html });
    return { element, update: ({ html }) => showHtml(element, html) };
  }

  /** @param {string | null} key */
  #mark(key) {
    for (const { part } of this.#parts.values()) part.mark?.(key);
  }

  /** @param {string} leaf */
  async #openLeaf(leaf) {
    /** @type {import("./kernel.js").Ask} */
    const ask = (question, values) => this.#ask(question, { ...values, leaf });
    return new View(await ask("open"), ask).element;
  }
}
