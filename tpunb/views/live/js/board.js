// Pictures and a table that light each other up. The kernel has drawn them, and has said which devices each place is
// about, so pointing needs no kernel.

import { div, make, onKeys } from "./dom.js";

/** @typedef {[x: number, y: number, width: number, height: number]} Rectangle */
/** @typedef {[place: Rectangle, devices: number[], label: string, isHost: boolean]} Target */
/** @typedef {{svg: string, width: number, height: number, description: string, targets: Target[]}} PanelRecord */
/** @typedef {{devices: number[], label: string}} Choice */
/** @typedef {{title: string, header: string[], numeric: number[], rows: [string[], number[]][]}} TableRecord */

/**
 * @typedef {object} BoardRecord
 * @property {PanelRecord[]} panels
 * @property {Record<number, string>} about What to say of each device.
 * @property {number[][]} groups
 * @property {Choice} chosen
 * @property {TableRecord | null} table
 */

const MANY_TARGETS = 100;

/**
 * Lists things by each of their devices.
 * @template Thing
 * @param {Thing[]} things
 * @param {(thing: Thing) => number[]} devicesOf
 * @returns {(devices: number[]) => Set<Thing>} What finds the things of some devices.
 */
function byDevice(things, devicesOf) {
  /** @type {Map<number, Thing[]>} */
  const index = new Map();
  for (const thing of things) {
    for (const device of devicesOf(thing)) {
      if (!index.get(device)?.push(thing)) index.set(device, [thing]);
    }
  }
  return (devices) => new Set(devices.flatMap((device) => index.get(device) ?? []));
}

/** @param {Target[]} targets */
function places(targets) {
  return targets.map(([place]) => place);
}

/**
 * @param {string} className
 * @param {number[][]} boxes
 */
function outlines(className, boxes) {
  const path = boxes.map(([x, y, w, h]) => `M${x} ${y}h${w}v${h}h${-w}z`).join("");
  return path && `<path class="${className}" d="${path}"/>`;
}

export class Panel {
  /** @type {Target | undefined} The target that the arrow keys have reached. */
  #cursor;
  #lights = div("lights");
  #record;
  #targetsOf;

  /** @param {PanelRecord} record */
  constructor(record) {
    this.#record = record;
    this.#targetsOf = byDevice(record.targets, ([, devices]) => devices);
    const about = { role: "application", ariaLabel: `${record.description}. Use the arrow keys.`, tabIndex: 0 };
    this.element = make("div", { className: "panel", innerHTML: record.svg, ...about }, this.#lights);
    this.element.style.width = `${record.width}px`;
  }

  /**
   * Where the pointer is, in the picture's own units.
   * @param {MouseEvent} event
   */
  locate(event) {
    const { left, top, width } = this.element.getBoundingClientRect();
    const scale = this.#record.width / width;
    return [(event.clientX - left) * scale, (event.clientY - top) * scale];
  }

  /**
   * Lays an element over a part of the picture.
   * @param {HTMLElement} element
   * @param {Rectangle} place
   */
  overlay(element, [x, y, w, h]) {
    const [across, down] = [100 / this.#record.width, 100 / this.#record.height];
    element.style.cssText = `left:${x * across}%;top:${y * down}%;width:${w * across}%;height:${h * down}%`;
    this.element.append(element);
  }

  /**
   * Marks a small place, until something else is lit.
   * @param {Rectangle} place
   */
  ring([x, y, w, h]) {
    const ring = `<rect class="ring" x="${x - 1}" y="${y - 1}" width="${w + 2}" height="${h + 2}"/>`;
    this.#lights.firstElementChild?.insertAdjacentHTML("beforeend", ring);
  }

  /** @param {number[]} point */
  targetAt([x, y]) {
    return this.#record.targets.findLast(([[left, top, w, h]]) => x >= left && x < left + w && y >= top && y < top + h);
  }

  /**
   * Moves the cursor to the nearest target in a direction.
   * @param {number} right
   * @param {number} down
   */
  step(right, down) {
    const targets = this.#record.targets.filter(([, , , isHost]) => !isHost);
    const from = this.#cursor?.[0];
    let best = Infinity;
    for (const target of from ? targets : []) {
      const [dx, dy] = [0, 1].map((side) => target[0][side] - (from?.[side] ?? 0));
      const ahead = dx * right + dy * down;
      const cost = ahead + 4 * Math.abs(dx * down + dy * right);
      if (ahead > 0.01 && cost < best) [best, this.#cursor] = [cost, target];
    }
    this.#cursor ??= targets[0];
    return this.#cursor;
  }

  /**
   * @param {number[]} devices
   * @param {number[]} partners The other devices of their groups.
   * @param {Target} [pointed]
   */
  light(devices, partners, pointed) {
    const lit = this.#targetsOf(devices);
    if (pointed && this.#record.targets.includes(pointed)) lit.add(pointed);
    const [hosts, others] = [true, false].map((isHost) => [...lit].filter((target) => target[3] === isHost));
    const inGroup = [...this.#targetsOf(partners)].filter((target) => !target[3] && !lit.has(target));
    const { width, height, targets } = this.#record;
    // Among many small shapes an outline is lost, so all the others are dimmed.
    const veil =
      targets.length > MANY_TARGETS && devices.length
        ? [[0, 0, width, height], ...places([...others, ...inGroup])]
        : [];
    const layers = { veil, host: places(hosts), partner: places(inGroup), lit: places(others) };
    const paths = Object.entries(layers).map(([name, boxes]) => outlines(name, boxes));
    this.#lights.innerHTML = `<svg viewBox="0 0 ${width} ${height}">${paths.join("")}</svg>`;
  }
}

export class Board {
  /** @type {Set<HTMLElement>} */
  #litRows = new Set();
  /** @type {(devices: number[]) => Set<HTMLElement>} */
  #rowsOf = () => new Set();
  /** @type {Choice | undefined} */
  #pointed;
  #chosen;
  #record;
  #say;
  #groupsOf;

  /**
   * @param {BoardRecord} record
   * @param {(text: string) => void} say
   */
  constructor(record, say) {
    this.#record = record;
    this.#say = say;
    this.#chosen = record.chosen;
    this.#groupsOf = byDevice(record.groups, (group) => group);
    this.panels = record.panels.map((panel) => new Panel(panel));
    this.table = record.table && this.#makeTable(record.table);
    this.point();
  }

  /**
   * Has a panel answer the pointer and the keys. A click, or Enter, keeps what is pointed at lit.
   * @param {Panel} panel
   */
  attach(panel) {
    const { element } = panel;
    element.onpointermove = (event) => this.pointAt(panel.targetAt(panel.locate(event)));
    element.onpointerleave = element.onblur = () => this.point();
    element.onclick = () => this.#choose(this.#pointed);
    onKeys(element, {
      ArrowLeft: () => this.pointAt(panel.step(-1, 0)),
      ArrowRight: () => this.pointAt(panel.step(1, 0)),
      ArrowUp: () => this.pointAt(panel.step(0, -1)),
      ArrowDown: () => this.pointAt(panel.step(0, 1)),
      Enter: () => this.#choose(this.#pointed),
      Escape: () => this.#choose(),
    });
  }

  /** @param {Target} [target] */
  pointAt(target) {
    this.point(target && { devices: target[1], label: target[2] }, target);
  }

  /**
   * @param {Choice} [choice] Without it, what was chosen is lit.
   * @param {Target} [target]
   */
  point(choice, target) {
    this.#pointed = choice;
    const { devices, label } = choice ?? this.#chosen;
    const groups = [...this.#groupsOf(devices)];
    for (const panel of this.panels) panel.light(devices, groups.flat(), target);
    for (const row of this.#litRows) row.classList.remove("lit");
    this.#litRows = this.#rowsOf(devices);
    for (const row of this.#litRows) row.classList.add("lit");
    const group = groups.length === 1 && groups[0].length <= 16 ? ` · its group is ${groups[0].join(", ")}` : "";
    this.#say((label || this.#record.about[devices[0]] || "") + group);
  }

  /** @param {Choice} [choice] */
  #choose(choice) {
    const isSame = String(choice?.devices) === String(this.#chosen.devices);
    this.#chosen = choice && !isSame ? choice : { devices: [], label: "" };
    this.point(choice);
  }

  /**
   * Its rows are made when it is first opened, as there may be thousands.
   * @param {TableRecord} record
   */
  #makeTable({ title, header, numeric, rows }) {
    const scroller = div("scroller");
    const section = make("details", {}, make("summary", {}, title), scroller);
    const kindOf = (/** @type {number} */ column) => (numeric.includes(column) ? "number" : "");
    section.ontoggle = () => {
      if (scroller.firstChild) return;
      const made = rows.map(([cells, devices]) => {
        const row = make("tr", {}, ...cells.map((innerHTML, n) => make("td", { innerHTML, className: kindOf(n) })));
        const label = devices.length > 1 ? [...row.cells].map((cell) => cell.textContent).join(" · ") : "";
        row.onpointerenter = () => this.point({ devices, label });
        row.onpointerleave = () => this.point();
        row.onclick = () => this.#choose({ devices, label });
        return { row, devices };
      });
      const find = byDevice(made, ({ devices }) => devices);
      this.#rowsOf = (devices) => new Set([...find(devices)].map(({ row }) => row));
      const heads = make("tr", {}, ...header.map((text, n) => make("th", { className: kindOf(n) }, text)));
      scroller.append(make("table", {}, make("thead", {}, heads), make("tbody", {}, ...made.map(({ row }) => row))));
      this.point();
    };
    return section;
  }
}
