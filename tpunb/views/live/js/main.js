// Finds the static views of one kernel in the page, and lays a live view over each.
//
// A live view is the shadow tree of its static one. So the notebook's own styles and MathJax leave it alone, and the
// static view shows again as soon as the kernel is gone.

import { make } from "./dom.js";
import { Kernel } from "./kernel.js";
import { View } from "./view.js";

/** @typedef {{serial: number, stop: () => void}} Bridge */

/**
 * @param {import("./kernel.js").Model} model
 * @returns {() => void} What ends it.
 */
export function start(model) {
  // After a reload the page may get two bridges to one kernel. The later one stands.
  const page = /** @type {{tpunbBridges?: Map<string, Bridge>}} */ (globalThis);
  page.tpunbBridges ??= new Map();
  const earlier = page.tpunbBridges.get(model.get("kernel_name"));
  if (earlier && earlier.serial > model.get("serial")) return () => {};
  earlier?.stop();
  const finder = new Finder(model);
  const stop = () => finder.stop();
  page.tpunbBridges.set(model.get("kernel_name"), { serial: model.get("serial"), stop });
  model.on("comm_live_update", stop); // the kernel is restarting
  return stop;
}

class Finder {
  /** @type {Map<string, Promise<View>>} */
  #views = new Map();
  /** @type {WeakSet<Element>} */
  #seen = new WeakSet();
  /** @type {Map<string, ShadowRoot>} */
  #covers = new Map();
  #static = document.getElementsByClassName("tpunb-view");
  #observer = new MutationObserver(() => this.#look());
  #styles = new CSSStyleSheet();
  #isStopped = false;
  #keyPattern;
  #kernel;

  /** @param {import("./kernel.js").Model} model */
  constructor(model) {
    this.#keyPattern = new RegExp(`tpunb-key-(${model.get("kernel_name")}-\\d+)`);
    const files = model.get("files");
    const sheets = Object.keys(files).filter((name) => name.endsWith(".css"));
    this.#styles.replaceSync(sheets.sort().reduce((text, name) => text + files[name], ""));
    this.#kernel = new Kernel(model, (key, news) => this.#views.get(key)?.then((view) => view.update(news)));
    this.#observer.observe(document.body, { childList: true, subtree: true });
    this.#look();
  }

  stop() {
    if (this.#isStopped) return;
    this.#isStopped = true;
    this.#observer.disconnect();
    for (const cover of this.#covers.values()) cover.replaceChildren(make("slot"));
  }

  #look() {
    for (const element of this.#static) {
      if (this.#seen.has(element)) continue;
      this.#seen.add(element);
      const key = this.#keyPattern.exec(element.className)?.[1];
      // If the kernel has no such view any more, the static one stays.
      if (key) this.#cover(element, key).catch(() => this.#views.delete(key));
    }
  }

  /**
   * A static view that is redrawn is a new element. The live one moves over to it, and so keeps its state.
   * @param {Element} element
   * @param {string} key
   */
  async #cover(element, key) {
    const ask = this.#kernel.askerFor(key);
    const opening = this.#views.get(key) ?? ask("open").then((record) => new View(record, ask));
    this.#views.set(key, opening);
    const view = await opening;
    if (this.#isStopped) return;
    this.#covers.get(key)?.replaceChildren(make("slot"));
    const cover = element.shadowRoot ?? element.attachShadow({ mode: "open" });
    cover.adoptedStyleSheets = [this.#styles];
    cover.replaceChildren(view.element);
    element.setAttribute("data-lm-suppress-shortcuts", ""); // or JupyterLab would take the keys for its commands
    this.#covers.set(key, cover);
    view.refocus();
  }
}
