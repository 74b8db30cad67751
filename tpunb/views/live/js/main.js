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
  return stop;
}

/** @typedef {{view: Promise<View>, host: Element}} Cover */

class Finder {
  /** @type {Map<string, Cover[]>} By key. An output may be on the page more than once. */
  #covers = new Map();
  /** @type {WeakSet<Element>} */
  #seen = new WeakSet();
  #static = document.getElementsByClassName("tpunb-view");
  #observer = new MutationObserver(() => this.#look());
  #styles = new CSSStyleSheet();
  #isStopped = false;
  #name;
  #kernel;

  /** @param {import("./kernel.js").Model} model */
  constructor(model) {
    this.#name = model.get("kernel_name");
    const files = model.get("files");
    const sheets = Object.keys(files).filter((name) => name.endsWith(".css"));
    this.#styles.replaceSync(sheets.sort().reduce((text, name) => text + files[name], ""));
    this.#kernel = new Kernel(
      model,
      (key, news) => {
        for (const cover of this.#covers.get(key) ?? []) cover.view.then((view) => view.update(news));
      },
      () => this.#end(),
    );
    this.#observer.observe(document.body, { childList: true, subtree: true });
    this.#look();
  }

  stop() {
    if (this.#isStopped) return;
    this.#isStopped = true;
    this.#observer.disconnect();
    for (const { host } of [...this.#covers.values()].flat()) uncover(host);
  }

  /** The kernel is gone, and so the hosts' widgets can't reach them either. */
  #end() {
    if (this.#isStopped) return;
    this.stop();
    for (const control of document.getElementsByClassName(`tpunb-control-${this.#name}`)) {
      control.setAttribute("inert", "");
      /** @type {HTMLElement} */ (control).style.opacity = "0.4";
    }
  }

  #look() {
    for (const element of this.#static) {
      if (this.#seen.has(element)) continue;
      this.#seen.add(element);
      const key = new RegExp(`tpunb-key-(${this.#name}-\\d+)`).exec(element.className)?.[1];
      // If the kernel has no such view any more, the static one stays.
      if (key) this.#cover(element, key).catch(() => this.#covers.delete(key));
    }
  }

  /**
   * A static view that is redrawn is a new element. The live one moves over to it, and so keeps its state.
   * @param {Element} element
   * @param {string} key
   */
  async #cover(element, key) {
    const ask = this.#kernel.askerFor(key);
    const covers = this.#covers.get(key) ?? [];
    let cover = covers.find(({ host }) => !host.isConnected);
    if (cover) {
      uncover(cover.host);
      this.#seen.delete(cover.host); // it may only have been scrolled out of the page
      cover.host = element;
    } else {
      cover = { view: ask("open").then((record) => new View(record, ask)), host: element };
      this.#covers.set(key, [...covers, cover]);
    }
    const view = await cover.view;
    if (this.#isStopped || cover.host !== element) return;
    const shadow = element.shadowRoot ?? element.attachShadow({ mode: "open" });
    shadow.adoptedStyleSheets = [this.#styles];
    shadow.replaceChildren(view.element);
    element.setAttribute("data-lm-suppress-shortcuts", ""); // or JupyterLab would take the keys for its commands
    view.refocus();
  }
}

/** @param {Element} host */
function uncover(host) {
  host.shadowRoot?.replaceChildren(make("slot"));
}
