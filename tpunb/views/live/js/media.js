// The texts, images and histograms that a run has reported. A slider goes back through each.

import { div, make, showHtml } from "./dom.js";

/** @typedef {{name: string, count: number, html: string}} Item */

export class Media {
  element = div("media");
  /** @type {Map<string, Reel>} */
  #reels = new Map();
  #ask;

  /**
   * @param {{items: Item[]}} record
   * @param {import("./kernel.js").Ask} ask
   */
  constructor(record, ask) {
    this.#ask = ask;
    this.update(record);
  }

  /** @param {{items: Item[]}} record */
  update({ items }) {
    for (const item of items) {
      const reel = this.#reels.get(item.name) ?? new Reel(item.name, this.#ask);
      if (!this.#reels.has(item.name)) this.element.append(reel.element);
      this.#reels.set(item.name, reel);
      reel.update(item);
    }
  }
}

class Reel {
  #shown = div("");
  #slider = make("input", { type: "range", min: "0", max: "0", value: "0" });

  /**
   * @param {string} name
   * @param {import("./kernel.js").Ask} ask
   */
  constructor(name, ask) {
    this.element = div("reel", div("group", make("b", {}, name), this.#slider), this.#shown);
    this.#slider.ariaLabel = `Earlier reports of ${name}`;
    this.#slider.oninput = async () => {
      const position = this.#slider.valueAsNumber;
      try {
        const { html } = await ask("media", { name, position });
        if (position === this.#slider.valueAsNumber) showHtml(this.#shown, html);
      } catch (error) {
        this.#shown.replaceChildren(div("warning", /** @type {Error} */ (error).message));
      }
    };
  }

  /**
   * It follows the run for as long as the slider is at its end.
   * @param {Item} item
   */
  update({ count, html }) {
    const isAtEnd = this.#slider.value === this.#slider.max;
    Object.assign(this.#slider, { max: String(count - 1), hidden: count < 2 });
    if (!isAtEnd) return;
    this.#slider.value = this.#slider.max;
    showHtml(this.#shown, html);
  }
}
