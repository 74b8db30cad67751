// A chart for each metric, with one zoom, one cursor and one set of controls for all.

import { Chart } from "./chart.js";
import { Curve } from "./curve.js";
import { button, clamp, div, followDrag, labelled, make, menu, onKeys, onThemeChange, onZoomWheel } from "./dom.js";

/**
 * @typedef {object} ChartsRecord
 * @property {{name: string, colour: string, dashes: number[]}[]} pens
 * @property {{title: string, isLog: boolean, curves: import("./curve.js").CurveRecord[]}[]} charts
 * @property {Record<string, {from: number, points: Float64Array}>} fresh The new points, by the ids of their curves.
 */

const PENS_ON_AT_FIRST = 16;

export class Charts {
  /** @type {Map<string, Chart>} */
  #charts = new Map();
  /** @type {Map<string, Curve>} */
  #curves = new Map();
  /** @type {Map<string, boolean>} Whether each run or host is switched on. */
  #pens = new Map();
  /** @type {import("./chart.js").Settings} */
  #settings = { along: "steps", range: [0, 1], smoothing: 1, isLog: undefined };
  /** @type {number[] | undefined} Without a zoom, the x axis follows the data. */
  #zoom;
  /** @type {number | undefined} */
  #cursor;
  /** @type {(() => number) | undefined} The x under the pointer, which changes with the axis. */
  #underPointer;
  #frame = 0;
  #grid = div("charts");
  #legend = div("tools legend");
  #filter = make("input", { type: "search", placeholder: "Filter metrics", ariaLabel: "Filter metrics" });
  #reset = button("Reset zoom", () => this.#zoomTo());
  #spoken = make("div", { className: "spoken", role: "status" });
  #warning = div("warning");
  // Only the charts that are near the screen get their points, as a run may have thousands of metrics.
  #watcher = new IntersectionObserver((changes) => this.#onScroll(changes), { rootMargin: "300px" });
  #record;
  #ask;

  /**
   * @param {ChartsRecord} record
   * @param {import("./kernel.js").Ask} ask
   */
  constructor(record, ask) {
    this.#ask = ask;
    this.#record = record;
    this.element = div("", this.#makeTools(), this.#legend, this.#warning, this.#grid, this.#spoken);
    new ResizeObserver(() => this.#redraw()).observe(this.#grid);
    onThemeChange(this.element, () => this.#redraw());
    this.update(record);
  }

  /** @param {ChartsRecord} record */
  update(record) {
    this.#record = record;
    this.element.hidden = !record.charts.length;
    this.#filter.hidden = record.charts.length <= 6;
    const curves = new Map();
    for (const its of record.charts.flatMap((chart) => chart.curves)) {
      const curve = this.#curves.get(its.id) ?? new Curve(its);
      curve.update(its);
      if (Object.hasOwn(record.fresh, its.id)) curve.add(record.fresh[its.id]);
      curves.set(its.id, curve);
    }
    this.#curves = curves;
    for (const pen of record.pens) if (!this.#pens.has(pen.name)) this.#legend.append(this.#makeSwitch(pen));
    const charts = record.charts.map(({ title }) => this.#charts.get(title) ?? this.#makeChart(title));
    this.#charts = new Map(charts.map((chart) => [chart.title, chart]));
    const elements = charts.map((chart) => chart.element);
    const isSame =
      this.#grid.children.length === elements.length && elements.every((e, n) => this.#grid.children[n] === e);
    if (!isSame) this.#grid.replaceChildren(...elements);
    this.#redraw();
  }

  #makeTools() {
    const span = make("span", { className: "soft span" }, "off");
    const smoothing = make("input", { type: "range", min: "0", max: "4", step: "0.1", value: "0" });
    smoothing.oninput = () => {
      this.#settings.smoothing = Math.round(10 ** smoothing.valueAsNumber);
      span.textContent =
        this.#settings.smoothing > 1 ? `${this.#settings.smoothing.toLocaleString("en-US")} points` : "off";
      this.#redraw();
    };
    const scale = menu(["auto", "linear", "log"], () => {
      this.#settings.isLog = scale.value === "auto" ? undefined : scale.value === "log";
      this.#redraw();
    });
    const along = menu(["steps", "time"], () => {
      this.#settings.along = along.value === "steps" ? "steps" : "seconds";
      this.#zoomTo();
    });
    this.#filter.oninput = () => this.#redraw();
    const controls = [
      labelled("X axis", along),
      labelled("Scale", scale),
      div("group", labelled("Smoothing", smoothing), span),
    ];
    return div("tools", ...controls, this.#filter, this.#reset);
  }

  /** @param {ChartsRecord["pens"][number]} pen */
  #makeSwitch({ name, colour, dashes }) {
    const isOn = this.#pens.size < PENS_ON_AT_FIRST;
    this.#pens.set(name, isOn);
    const toggle = button(name, () => {
      this.#pens.set(name, !this.#pens.get(name));
      toggle.ariaPressed = String(this.#pens.get(name));
      this.#redraw();
    });
    toggle.ariaPressed = String(isOn);
    const line = `<path d="M0 4h26" stroke="${colour}" stroke-width="2.5" stroke-dasharray="${dashes.join(" ")}"/>`;
    toggle.insertAdjacentHTML("afterbegin", `<svg width="26" height="8">${line}</svg>`);
    return toggle;
  }

  /** @param {string} title */
  #makeChart(title) {
    const chart = new Chart(title, this.#settings);
    const { plot } = chart;
    plot.onpointermove = (event) => this.#follow(() => chart.xAt(event));
    plot.onpointerleave = plot.onblur = () => this.#follow();
    plot.onpointerdown = (event) => this.#select(chart, event);
    plot.ondblclick = () => this.#zoomTo();
    onZoomWheel(plot, (factor, event) => this.#zoomBy(factor, chart.xAt(event)));
    onKeys(plot, {
      ArrowLeft: (event) => this.#step(chart, -1, event.shiftKey),
      ArrowRight: (event) => this.#step(chart, 1, event.shiftKey),
      "+": () => this.#zoomBy(0.5),
      "=": () => this.#zoomBy(0.5),
      "-": () => this.#zoomBy(2),
      0: () => this.#zoomTo(),
    });
    this.#watcher.observe(chart.element);
    return chart;
  }

  /** @param {IntersectionObserverEntry[]} changes */
  #onScroll(changes) {
    const isNear = new Map(changes.map((change) => [change.target, change.isIntersecting]));
    for (const chart of this.#charts.values()) chart.isOnScreen = isNear.get(chart.element) ?? chart.isOnScreen;
    this.#redraw();
  }

  #redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
    });
  }

  #draw() {
    const wanted = this.#filter.value.trim().toLowerCase();
    for (const { title, isLog, curves } of this.#record.charts) {
      const chart = /** @type {Chart} */ (this.#charts.get(title));
      chart.element.hidden = !title.toLowerCase().includes(wanted);
      chart.prefersLog = isLog;
      chart.curves = curves.flatMap(({ id, pen }) =>
        this.#pens.get(pen) === false ? [] : (this.#curves.get(id) ?? []),
      );
    }
    this.#settings.range = this.#zoom ?? this.#extent();
    this.#reset.hidden = !this.#zoom;
    for (const chart of this.#shown()) {
      for (const curve of chart.curves) {
        curve.load(this.#ask, () => this.#redraw()).catch((error) => this.#warning.replaceChildren(error.message));
      }
      chart.draw();
    }
    this.#point(this.#underPointer?.() ?? this.#cursor);
  }

  #shown() {
    return [...this.#charts.values()].filter((chart) => chart.isOnScreen && !chart.element.hidden);
  }

  #extent() {
    const ends = [...this.#charts.values()].flatMap(({ curves }) =>
      curves.map((curve) => curve.extent(this.#settings.along)),
    );
    const low = ends.reduce((least, [x]) => Math.min(least, x), Infinity);
    const high = ends.reduce((most, [, x]) => Math.max(most, x), -Infinity);
    return Number.isFinite(low) ? [low, high > low ? high : low + 1] : [0, 1];
  }

  /** @param {() => number} [underPointer] */
  #follow(underPointer) {
    this.#underPointer = underPointer;
    this.#point(underPointer?.());
  }

  /** @param {number} [x] */
  #point(x) {
    this.#cursor = x;
    for (const chart of this.#shown()) chart.showCursor(x);
  }

  /**
   * An arrow key moves to the next point, and with Shift a twentieth of the way.
   * @param {Chart} chart
   * @param {number} direction
   * @param {boolean} isLong
   */
  #step(chart, direction, isLong) {
    const { along, range } = this.#settings;
    const curve = chart.curves.find(({ length }) => length);
    if (!curve) return;
    const from = this.#cursor ?? range[direction > 0 ? 0 : 1];
    const jump = isLong ? (direction * (range[1] - range[0])) / 20 : 0;
    const position = curve.nearest(along, from + jump) + (this.#cursor === undefined || isLong ? 0 : direction);
    const x = curve[along][clamp(position, 0, curve.length - 1)];
    const beyond = x - clamp(x, range[0], range[1]);
    if (beyond) this.#zoomTo([range[0] + beyond, range[1] + beyond]);
    this.#underPointer = undefined;
    this.#point(x);
    this.#spoken.textContent = chart.showCursor(x);
  }

  /**
   * A drag selects the range to zoom to.
   * @param {Chart} chart
   * @param {PointerEvent} event
   */
  #select(chart, event) {
    if (event.button) return;
    const band = div("band");
    const rangeTo = (/** @type {PointerEvent} */ now) => [chart.xAt(event), chart.xAt(now)].sort((a, b) => a - b);
    const onMove = (/** @type {PointerEvent} */ now) => {
      const [left, right] = rangeTo(now).map((x) => chart.placeX(x));
      Object.assign(band.style, { left: `${left}px`, width: `${right - left}px` });
      chart.plot.append(band);
    };
    followDrag(onMove, (last) => {
      band.remove();
      if (Math.abs(last.clientX - event.clientX) > 5) this.#zoomTo(rangeTo(last));
    });
  }

  /**
   * @param {number} factor
   * @param {number} [around]
   */
  #zoomBy(factor, around = this.#cursor) {
    const [low, high] = this.#zoom ?? this.#extent();
    const still = around ?? (low + high) / 2;
    this.#zoomTo([still + (low - still) * factor, still + (high - still) * factor]);
  }

  /** @param {number[]} [range] Without it, all is shown. */
  #zoomTo(range) {
    const [first, last] = this.#extent();
    const length = range ? Math.max(range[1] - range[0], this.#settings.along === "steps" ? 2 : 0.01) : Infinity;
    const low = clamp(range?.[0] ?? first, first, last - length);
    this.#zoom = length < last - first ? [low, low + length] : undefined;
    this.#redraw();
  }
}
