// The live picture of a mesh, a sharding or an array's values, with its controls.

import { Board } from "./board.js";
import { button, div, labelled, make, menu, onKeys } from "./dom.js";
import { Grid } from "./grid.js";

/**
 * @typedef {object} Control
 * @property {string} name
 * @property {string} label
 * @property {any} value
 * @property {[string, any][]} [options]
 * @property {string} [hint]
 * @property {boolean} [isOff]
 * @property {any[]} [offOptions] The values of the options that can't be chosen.
 */

/**
 * @typedef {object} Extras
 * @property {Control[]} controls
 * @property {string} hint
 * @property {string} key
 * @property {{label: string, index: string}[]} [links] Places in the array that a click goes to.
 * @property {import("./grid.js").GridRecord} [grid]
 * @property {string} [refusal] Why the picture can't be zoomed any more.
 */
/** @typedef {import("./board.js").BoardRecord & Extras} ExplorerRecord */

const PATIENCE_MS = 400;

export class Explorer {
  #readout = make("div", { className: "readout", role: "status" });
  #warning = make("div", { className: "warning refusal", role: "alert" });
  #panels = div("panels");
  #key = div("soft");
  #table = div("");
  #zoomButtons = [
    button("+", () => this.#grid?.zoom(0.5), "Zoom in"),
    button("−", () => this.#grid?.zoom(2), "Zoom out"),
  ];
  /** @type {HTMLButtonElement[]} The buttons that go to a part of the array. */
  #jumps;
  /** @type {Map<string, {get: () => any, set: (value: any) => void, element: HTMLInputElement | HTMLSelectElement}>} */
  #controls = new Map();
  /** @type {Grid | undefined} */
  #grid;
  /** @type {object | undefined} What to ask for once the kernel has answered the present question. */
  #next;
  #isAsking = false;
  #shown;
  #ask;

  /**
   * @param {ExplorerRecord} record
   * @param {import("./kernel.js").Ask} ask
   */
  constructor(record, ask) {
    this.#ask = ask;
    this.#shown = record;
    const tools = div("tools", ...record.controls.map((control) => this.#makeControl(control)));
    const showAll = button("All", () => this.#goTo(""), "Show all");
    if (record.grid) tools.append(div("group", ...this.#zoomButtons, showAll));
    const links = (record.links ?? []).map(({ label, index }) => button(label, () => this.#goTo(index)));
    const goTo = links.length ? div("tools links", make("span", { className: "soft" }, "Go to"), ...links) : "";
    this.#jumps = [showAll, ...links];
    this.element = div("explorer", tools, goTo, this.#warning, this.#panels, this.#readout, this.#key, this.#table);
    this.#show(record);
  }

  /** @param {Control} control */
  #makeControl({ name, label, options, hint }) {
    const onchange = () => this.#draw({ changed: name });
    if (options) {
      const select = menu(
        options.map(([text]) => text),
        onchange,
      );
      const set = (/** @type {any} */ value) => {
        select.selectedIndex = options.findIndex((option) => option[1] === value);
      };
      this.#controls.set(name, { get: () => options[select.selectedIndex][1], set, element: select });
      return labelled(label, select);
    }
    const input = make("input", { type: "text", placeholder: hint, spellcheck: false });
    let isEdited = false; // an answer to an earlier question must not undo what the user is typing
    const submit = () => {
      isEdited = false;
      onchange();
    };
    input.oninput = () => {
      isEdited = true;
    };
    input.onblur = () => isEdited && submit();
    onKeys(input, { Enter: submit });
    const set = (/** @type {string} */ value) => isEdited || Object.assign(input, { value });
    this.#controls.set(name, { get: () => input.value, set, element: input });
    return labelled(label, input);
  }

  /** @param {string} index */
  #goTo(index) {
    this.#controls.get("index")?.set(index);
    const isHistogram = this.#controls.get("mode")?.get() === "histogram";
    this.#draw(isHistogram && index ? { mode: "largest" } : {});
  }

  /**
   * Asks for a new picture. While one question is open, only the latest of those that follow is kept.
   * @param {object} more
   */
  async #draw(more) {
    const values = Object.fromEntries([...this.#controls].map(([name, control]) => [name, control.get()]));
    this.#next = { ...values, ...more };
    if (this.#isAsking) return;
    this.#isAsking = true;
    const waiting = setTimeout(() => this.#say("Waiting for the kernel and the hosts…", "soft"), PATIENCE_MS);
    while (this.#next) {
      const asked = this.#next;
      this.#next = undefined;
      try {
        const record = await this.#ask("draw", asked);
        if (!this.#next) this.#show(record);
      } catch (error) {
        this.#grid?.forgetMove();
        if (!this.#next) this.#show(this.#shown); // so that the controls say what the picture shows
        this.#warning.textContent = /** @type {Error} */ (error).message;
      }
    }
    clearTimeout(waiting);
    this.#isAsking = false;
  }

  /**
   * @param {string} text
   * @param {string} tone
   */
  #say(text, tone = "") {
    this.#readout.replaceChildren(make("span", { className: tone }, text));
  }

  /** @param {Control} control */
  #showControl({ name, value, options, isOff = false, offOptions = [] }) {
    const shown = this.#controls.get(name);
    if (!shown) return;
    shown.set(value);
    shown.element.disabled = isOff;
    shown.element.querySelectorAll("option").forEach((option, position) => {
      option.disabled = offOptions.includes(options?.[position][1]);
    });
  }

  /** @param {ExplorerRecord} record */
  #show(record) {
    if (this.#grid?.isMoving) return; // the end of the move will ask again
    this.#shown = record;
    this.#warning.textContent = record.refusal ?? "";
    for (const control of record.controls) this.#showControl(control);
    const board = new Board(record, (text) => (text ? this.#say(text) : this.#say(record.hint, "soft")));
    const [first, ...others] = board.panels;
    const goTo = record.refusal ? undefined : (/** @type {string} */ index) => this.#goTo(index);
    this.#grid = record.grid && new Grid(record.grid, first, board, goTo);
    for (const zoom of this.#zoomButtons) zoom.disabled = !(this.#grid && goTo); // a histogram has no grid
    for (const jump of this.#jumps) jump.disabled = !goTo;
    for (const panel of this.#grid ? others : board.panels) board.attach(panel);
    const focused = [...this.#panels.children].findIndex((panel) => panel.matches(":focus"));
    this.#panels.replaceChildren(...board.panels.map((panel) => panel.element));
    board.panels[focused]?.element.focus({ preventScroll: true });
    this.#key.textContent = record.key;
    if (board.table) board.table.open = Boolean(this.#table.querySelector("details")?.open);
    this.#table.replaceChildren(board.table ?? "");
  }
}
