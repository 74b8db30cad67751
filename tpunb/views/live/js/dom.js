// Small helpers for building elements.

/**
 * Text among the children stays text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function div(className, ...children) {
  return make("div", { className }, ...children);
}

/**
 * @param {string} text
 * @param {() => void} onclick
 * @param {string} label What a screen reader says, if the text is only a sign.
 */
export function button(text, onclick, label = text) {
  return make("button", { type: "button", onclick, ariaLabel: label, title: label === text ? "" : label }, text);
}

/**
 * @param {string} text
 * @param {HTMLElement} control
 */
export function labelled(text, control) {
  control.ariaLabel = text;
  return make("label", {}, make("span", {}, text), control);
}

/**
 * @param {string[]} options
 * @param {() => void} onchange
 */
export function menu(options, onchange) {
  return make("select", { onchange }, ...options.map((text) => make("option", {}, text)));
}

/**
 * Shows HTML that the kernel has escaped. Sections that the user has opened or closed stay so.
 * @param {HTMLElement} element
 * @param {string} html
 */
export function showHtml(element, html) {
  const wereOpen = [...element.querySelectorAll("details")].map((section) => section.open);
  element.innerHTML = html;
  element.querySelectorAll("details").forEach((section, position) => {
    section.open = wereOpen[position] ?? section.open;
  });
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(value, high));
}

/**
 * Follows a drag to its end, also outside the element where it began.
 * @param {(event: PointerEvent) => void} onMove
 * @param {(event: PointerEvent) => void} onEnd
 */
export function followDrag(onMove, onEnd = () => {}) {
  const end = new AbortController();
  window.addEventListener("pointermove", onMove, { signal: end.signal });
  for (const name of /** @type {const} */ (["pointerup", "pointercancel"])) {
    const finish = (/** @type {PointerEvent} */ event) => {
      end.abort();
      onEnd(event);
    };
    window.addEventListener(name, finish, { signal: end.signal });
  }
}

/**
 * Has the wheel zoom an element once it has the focus, or with Ctrl. Otherwise the wheel scrolls the notebook.
 * @param {HTMLElement} element
 * @param {(factor: number, event: WheelEvent) => void} zoom The factor is below 1 for a closer look.
 */
export function onZoomWheel(element, zoom) {
  const onWheel = (/** @type {WheelEvent} */ event) => {
    if (!(event.ctrlKey || event.metaKey || element.matches(":focus-within"))) return;
    event.preventDefault();
    zoom(Math.exp(clamp(event.deltaY * (event.deltaMode ? 40 : 1), -200, 200) / 250), event);
  };
  element.addEventListener("wheel", onWheel, { passive: false });
}

/**
 * @param {HTMLElement} element
 * @param {Record<string, (event: KeyboardEvent) => void>} actions By the key's name.
 */
export function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
  });
}

/** @type {WeakMap<Element, () => void>} */
const redraws = new WeakMap();

/**
 * A canvas keeps its colours when the page changes its theme. The page doesn't keep `element` alive for this.
 * @param {Element} element
 * @param {() => void} redraw
 */
export function onThemeChange(element, redraw) {
  redraws.set(element, redraw);
  watchTheme(new WeakRef(element));
}

/** @param {WeakRef<Element>} reference */
function watchTheme(reference) {
  // JupyterLab names the new theme on the body once it has loaded, but hides the whole page until a little later.
  const observer = new MutationObserver(() => {
    const element = reference.deref();
    if (element) requestAnimationFrame(() => redraws.get(element)?.());
    else observer.disconnect();
  });
  observer.observe(document.body, { attributes: true, childList: true });
}
