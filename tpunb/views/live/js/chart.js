// One line chart. What all charts have in common, such as the zoom and the cursor, belongs to `charts.js`.

import { thin } from "./curve.js";
import { clamp, div, make } from "./dom.js";
import { linearTicks, logTicks, timeTicks } from "./ticks.js";

/** @typedef {import("./curve.js").Curve} Curve */

/**
 * @typedef {object} Settings
 * @property {import("./curve.js").Along} along
 * @property {number[]} range The least and the greatest x.
 * @property {number} smoothing
 * @property {boolean | undefined} isLog Without it, each chart has the scale that suits it.
 */

const HEIGHT = 150;
const MARGIN = { top: 6, right: 22, bottom: 20 };
const FEW_POINTS = 30; // up to this many, each is marked
const VALUES_LISTED = 8;
const LABELLED_MARKS = 3;
const ALARM = "#e0386a";

/** @param {number} value */
function spell(value) {
  if (Number.isFinite(value)) return String(Number.isInteger(value) ? value : Number(value.toPrecision(7)));
  return Number.isNaN(value) ? "NaN" : `${value > 0 ? "+" : "-"}Inf`;
}

export class Chart {
  /** @type {Curve[]} Those that are switched on. */
  curves = [];
  prefersLog = false;
  isOnScreen = false;
  #canvas = make("canvas");
  #scale = make("span", { className: "soft" });
  #cursor = div("cursor");
  #left = 40;
  /** @type {((y: number) => number) | undefined} */
  #placeY;
  /** @type {number[][]} Where the curves were drawn. */
  #inked = [];
  #settings;

  /**
   * @param {string} title
   * @param {Settings} settings
   */
  constructor(title, settings) {
    this.title = title;
    this.#settings = settings;
    const about = { role: "application", ariaLabel: `A chart of ${title}. Use the arrow keys.`, tabIndex: 0 };
    this.plot = make("div", { className: "plot", ...about }, this.#canvas, this.#cursor);
    this.plot.style.height = `${HEIGHT}px`;
    this.element = div("chart", div("title", make("b", {}, title), this.#scale), this.plot);
  }

  get #width() {
    return this.plot.clientWidth - this.#left - MARGIN.right;
  }

  /** @param {number} x */
  placeX(x) {
    const [low, high] = this.#settings.range;
    return this.#left + (this.#width * (x - low)) / (high - low);
  }

  /** @param {MouseEvent} event */
  xAt(event) {
    const [low, high] = this.#settings.range;
    const share = (event.clientX - this.plot.getBoundingClientRect().left - this.#left) / this.#width;
    return low + clamp(share, 0, 1) * (high - low);
  }

  draw() {
    const { along, range, smoothing } = this.#settings;
    const isLog = this.#settings.isLog ?? this.prefersLog;
    const pen = this.#clear();
    const columnWidth = (range[1] - range[0]) / Math.max(1, this.#width);
    const lineOf = (/** @type {Curve} */ curve, /** @type {Float64Array} */ ys) => {
      const positions = curve.between(along, range[0], range[1]);
      return { curve, ys, ...thin(curve[along], ys, positions, columnWidth, isLog ? 0 : -Infinity) };
    };
    const lines = this.curves.map((curve) => lineOf(curve, curve.smoothed(smoothing)));
    const faint = smoothing > 1 ? this.curves.map((curve) => lineOf(curve, curve.values)) : [];
    const leftOut = lines.some(({ hasLow }) => hasLow) ? ", without values ≤ 0" : "";
    this.#scale.textContent = isLog ? ` log scale${leftOut}` : "";
    if (this.curves.length && this.curves.every((curve) => !curve.length)) return; // its points are on their way
    const placeY = this.#drawAxes(
      pen,
      [...lines, ...faint].flatMap(({ ys, stretches }) => stretches.flat().map((n) => ys[n])),
      isLog,
    );
    pen.beginPath();
    pen.rect(this.#left - 3, 0, this.#width + 6, HEIGHT - MARGIN.bottom);
    pen.clip();
    for (const line of [...faint, ...lines]) {
      const { curve, ys, stretches, bad } = line;
      const across = (/** @type {number} */ n) => this.placeX(curve[along][n]);
      const hasFewPoints = stretches.flat().length <= FEW_POINTS;
      pen.globalAlpha = faint.includes(line) ? 0.2 : 1;
      pen.fillStyle = curve.record.colour;
      for (const stretch of stretches) {
        const points = stretch.map((n) => [across(n), placeY(ys[n])]);
        stroke(pen, points, curve.record.colour, 1.5, curve.record.dashes);
        const radius = hasFewPoints ? 2 : 1; // a stretch that is too short for a line gets dots too
        for (const [x, y] of hasFewPoints || points.length <= 2 ? points : []) {
          pen.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
        }
      }
      pen.fillStyle = ALARM;
      for (const n of bad) pen.fillRect(across(n) - 0.75, HEIGHT - MARGIN.bottom - 4, 1.5, 4);
      if (bad.length) stroke(pen, upright(across(bad[0])), ALARM, 1.2, [4, 3]);
    }
    this.#drawPartings(pen);
    this.#placeY = placeY;
    this.#inked = lines.flatMap(({ curve, ys, stretches }) =>
      stretches.flat().map((n) => [this.placeX(curve[along][n]), placeY(ys[n])]),
    );
  }

  /** @param {CanvasRenderingContext2D} pen */
  #drawPartings(pen) {
    const { along, range } = this.#settings;
    const parted = this.curves.filter((curve) => curve.length && curve.record.partsAt !== null);
    pen.fillStyle = getComputedStyle(this.plot).color;
    parted.forEach((curve, row) => {
      const step = Number(curve.record.partsAt);
      const x = curve[along][curve.nearest("steps", step)];
      if (x < range[0] || x > range[1]) return;
      stroke(pen, upright(this.placeX(x)), curve.record.colour);
      const side = x > (range[0] + range[1]) / 2 ? -1 : 1;
      pen.textAlign = side < 0 ? "right" : "left";
      const label = `parts at ${step.toLocaleString("en-US")}`;
      if (row < LABELLED_MARKS) pen.fillText(label, this.placeX(x) + 4 * side, MARGIN.top + 7 + 13 * row);
    });
  }

  #clear() {
    const density = window.devicePixelRatio;
    Object.assign(this.#canvas, { width: this.plot.clientWidth * density, height: HEIGHT * density });
    const pen = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext("2d"));
    pen.scale(density, density);
    const { color, fontFamily } = getComputedStyle(this.plot);
    return Object.assign(pen, {
      font: `11px ${fontFamily}`,
      fillStyle: color,
      textBaseline: "middle",
      lineJoin: "round",
    });
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {number[]} ys
   * @param {boolean} isLog
   * @returns {(y: number) => number} What gives the height of a value.
   */
  #drawAxes(pen, ys, isLog) {
    let [low, high] = [
      ys.reduce((a, b) => Math.min(a, b), ys[0] ?? 1),
      ys.reduce((a, b) => Math.max(a, b), ys[0] ?? 1),
    ];
    if (low === high) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(low) / 10 || 1)];
    const warp = isLog ? Math.log : (/** @type {number} */ y) => y / 2; // halves can't overflow below
    const bottom = HEIGHT - MARGIN.bottom;
    const perUnit = (bottom - MARGIN.top - 4) / (warp(high) - warp(low));
    const placeY = (/** @type {number} */ y) => bottom - 4 - perUnit * (warp(y) - warp(low));
    const yTicks = ys.length ? (isLog ? logTicks : linearTicks)(low, high, 5) : [];
    this.#left = Math.max(40, ...yTicks.map(([, label]) => pen.measureText(label).width + 8));
    const level = (/** @type {number} */ y) => [0, this.#width].map((x) => [this.#left + x, Math.round(y) + 0.5]);
    pen.textAlign = "right";
    for (const [value, label] of yTicks) {
      stroke(pen, level(placeY(value)), "#8b929b38");
      pen.fillText(label, this.#left - 6, placeY(value));
    }
    stroke(pen, level(bottom), "#8b929b");
    const [first, last] = this.#settings.range;
    const most = Math.max(2, this.#width / (last > 1e5 ? 80 : 55));
    pen.textAlign = "center";
    for (const [value, label] of this.#settings.along === "steps"
      ? linearTicks(first, last, most, 1)
      : timeTicks(first, last, most)) {
      pen.fillRect(this.placeX(value) - 0.5, bottom, 1, 4);
      pen.fillText(
        label,
        Math.min(this.placeX(value), this.plot.clientWidth - pen.measureText(label).width / 2),
        bottom + 12,
      );
    }
    return placeY;
  }

  /**
   * Marks each curve's point that is nearest to x, and lists their values.
   * @param {number | undefined} x
   * @returns {string} The list as text.
   */
  showCursor(x) {
    const { along, range, smoothing } = this.#settings;
    const placeY = this.#placeY;
    this.#cursor.replaceChildren();
    if (x === undefined || !placeY || x < range[0] || x > range[1]) return "";
    const list = div(`values ${this.#freeCorner(x)}`);
    list.style.marginLeft = `${this.#left}px`;
    this.#cursor.append(placed(div("rule"), this.placeX(x), 0), list);
    const curves = this.curves.filter((curve) => curve.length);
    const points = curves.slice(0, VALUES_LISTED).map((curve) => ({ curve, n: curve.nearest(along, x) }));
    const steps = points.map(({ curve, n }) => `step ${curve.steps[n].toLocaleString("en-US")}`);
    const isOneStep = points.length > 1 && new Set(steps).size === 1;
    if (isOneStep) list.append(make("span", { className: "soft" }, steps[0]));
    points.forEach(({ curve, n }, position) => {
      const [dot, swatch, smooth] = [div("dot"), div("swatch"), curve.smoothed(smoothing)[n]];
      dot.style.background = swatch.style.background = curve.record.colour;
      if (Number.isFinite(placeY(smooth))) {
        this.#cursor.append(placed(dot, this.placeX(curve[along][n]), placeY(smooth)));
      }
      const smoothed = smoothing > 1 && `(smoothed ${Number(smooth.toPrecision(4))})`;
      const words = [smoothed, !isOneStep && `at ${steps[position]}`].filter(Boolean).join(" ");
      const [name, value] = [curve.record.pen && `${curve.record.pen}: `, make("b", {}, spell(curve.values[n]))];
      list.append(div("", swatch, name, value, make("span", { className: "soft" }, ` ${words}`)));
    });
    if (curves.length > VALUES_LISTED) list.append(div("soft", `and ${curves.length - VALUES_LISTED} more`));
    return [...list.children].map((row) => row.textContent).join("; ");
  }

  /**
   * Of the two corners that are far from the cursor, the one with less of the curves.
   * @param {number} x
   */
  #freeCorner(x) {
    const middle = this.#left + this.#width / 2;
    const isLeft = this.placeX(x) > middle;
    const heights = this.#inked.filter(([across]) => across < middle === isLeft).map(([, y]) => y);
    const high = heights.filter((y) => y < (HEIGHT - MARGIN.bottom) / 2).length;
    return `${isLeft ? "left" : "right"} ${2 * high > heights.length ? "low" : "high"}`;
  }
}

/**
 * @param {HTMLElement} element
 * @param {number} x
 * @param {number} y
 */
function placed(element, x, y) {
  Object.assign(element.style, { left: `${x}px`, top: `${y}px` });
  return element;
}

/** @param {number} x */
function upright(x) {
  return [0, HEIGHT].map((y) => [x, y]);
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {number[][]} points
 * @param {string} colour
 * @param {number[]} dashes
 */
function stroke(pen, points, colour, weight = 1, dashes = []) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: weight });
  pen.setLineDash(dashes);
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}
