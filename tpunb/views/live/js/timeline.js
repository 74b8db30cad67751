// One step of all hosts. It zooms and pans, and says what is under the pointer.

import { button, clamp, div, followDrag, make, onKeys, onZoomWheel } from "./dom.js";
import { linearTicks } from "./ticks.js";

/** @typedef {[start: number, end: number, tag: number]} Block */
/** @typedef {{host: string, name: string, top: number, blocks: Block[]}} Lane */

/**
 * @typedef {object} TimelineRecord
 * @property {number} seconds
 * @property {number} laneHeight
 * @property {Lane[]} lanes
 * @property {{name: string, detail: string, colour: string}[]} tags
 */

const AXIS_HEIGHT = 22;
const RIGHT = 26;
const SHORTEST = 1e-8; // seconds that the whole width can show
const INK = "#16191d";
const HINT = "Point at a block to read it. Zoom with Ctrl and the wheel, or double-click a block. Drag to pan.";

/**
 * @param {number} seconds
 * @returns {[size: number, symbol: string]}
 */
function unitFor(seconds) {
  if (seconds >= 1e-3) return seconds >= 1 ? [1, "s"] : [1e-3, "ms"];
  return seconds >= 1e-6 ? [1e-6, "µs"] : [1e-9, "ns"];
}

/** @param {number} seconds */
function spell(seconds) {
  const [size, symbol] = unitFor(seconds);
  return `${Number((seconds / size).toPrecision(3))} ${symbol}`;
}

export class Timeline {
  #canvas = make("canvas");
  #readout = make("div", { className: "readout soft", ariaLive: "polite" }, HINT);
  #shown = make("span", { className: "soft" });
  /** @type {{lane: number, block: number} | undefined} */
  #chosen;
  #left = 100;
  #range;
  #record;
  #plot;

  /** @param {TimelineRecord} record */
  constructor(record) {
    this.#record = record;
    this.#range = [0, record.seconds];
    const label = "A timeline of one step. The arrow keys choose a block, Enter zooms to it, and Escape zooms out.";
    this.#plot = make("div", { className: "plot", role: "application", ariaLabel: label, tabIndex: 0 }, this.#canvas);
    this.#plot.style.height = `${this.#lanesHeight + AXIS_HEIGHT}px`;
    const whole = () => this.#show(0, record.seconds);
    const [closer, further] = [() => this.#zoom(0.5), () => this.#zoom(2)];
    const buttons = [button("+", closer, "Zoom in"), button("−", further, "Zoom out"), button("Whole step", whole)];
    this.element = div("timeline", div("tools", div("group", ...buttons), this.#shown), this.#plot, this.#readout);

    this.#plot.onpointermove = (event) => this.#pointAt(event);
    this.#plot.onpointerleave = () => this.#choose(undefined);
    this.#plot.onpointerdown = (event) => this.#drag(event);
    this.#plot.ondblclick = () => this.#zoomToChosen();
    onZoomWheel(this.#plot, (factor, event) => this.#zoom(factor, this.#timeAt(event)));
    onKeys(this.#plot, {
      ArrowLeft: () => this.#move(0, -1),
      ArrowRight: () => this.#move(0, 1),
      ArrowUp: () => this.#move(-1, 0),
      ArrowDown: () => this.#move(1, 0),
      Enter: () => this.#zoomToChosen(),
      Escape: whole,
      "+": closer,
      "-": further,
    });
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  get #lanesHeight() {
    return (this.#record.lanes.at(-1)?.top ?? 0) + this.#record.laneHeight + 2;
  }

  /** Pixels per second. */
  get #scale() {
    return Math.max(1, this.#plot.clientWidth - this.#left - RIGHT) / (this.#range[1] - this.#range[0]);
  }

  /** @param {number} time */
  #placeX(time) {
    return this.#left + (time - this.#range[0]) * this.#scale;
  }

  /** @param {MouseEvent} event */
  #timeAt(event) {
    return this.#range[0] + (event.clientX - this.#plot.getBoundingClientRect().left - this.#left) / this.#scale;
  }

  get #chosenBlock() {
    return this.#chosen && this.#record.lanes[this.#chosen.lane].blocks[this.#chosen.block];
  }

  /**
   * @param {number} start
   * @param {number} length
   */
  #show(start, length) {
    const kept = Math.min(Math.max(length, SHORTEST), this.#record.seconds);
    const from = clamp(start, 0, this.#record.seconds - kept);
    this.#range = [from, from + kept];
    this.#draw();
  }

  /**
   * @param {number} factor
   * @param {number} centre The time that stays where it is.
   */
  #zoom(factor, centre = (this.#range[0] + this.#range[1]) / 2) {
    const [start, end] = this.#range;
    this.#show(centre - (centre - start) * factor, (end - start) * factor);
  }

  #zoomToChosen() {
    const [start, end] = this.#chosenBlock ?? this.#range;
    this.#show(start - (end - start) / 2, (end - start) * 2);
  }

  /** @param {PointerEvent} down */
  #drag(down) {
    const [start, end] = this.#range;
    followDrag((event) => this.#show(start - (event.clientX - down.clientX) / this.#scale, end - start));
  }

  /**
   * The position of the block that is nearest to a time, and how far off it is.
   * @param {number} lane
   * @param {number} time
   */
  #nearest(lane, time) {
    const gaps = this.#record.lanes[lane].blocks.map(([start, end]) => Math.max(0, start - time, time - end));
    const gap = Math.min(...gaps);
    return { block: gaps.lastIndexOf(gap), gap };
  }

  /** @param {PointerEvent} event */
  #pointAt(event) {
    const y = event.clientY - this.#plot.getBoundingClientRect().top;
    const lane = this.#record.lanes.findIndex(({ top }) => y >= top && y < top + this.#record.laneHeight);
    const found = lane < 0 ? undefined : this.#nearest(lane, this.#timeAt(event));
    this.#choose(found && found.gap * this.#scale < 3 ? { lane, block: found.block } : undefined);
  }

  /**
   * @param {number} down
   * @param {number} right
   */
  #move(down, right) {
    const { lanes } = this.#record;
    const [start, end] = this.#chosenBlock ?? [this.#range[0], this.#range[0]];
    const lane = this.#chosen ? clamp(this.#chosen.lane + down, 0, lanes.length - 1) : 0;
    const block = this.#chosen && !down ? this.#chosen.block + right : this.#nearest(lane, (start + end) / 2).block;
    this.#choose({ lane, block: clamp(block, 0, lanes[lane].blocks.length - 1) });
    const [from, to] = this.#chosenBlock ?? this.#range;
    const length = this.#range[1] - this.#range[0];
    if (to < this.#range[0] || from > this.#range[1]) this.#show(from - length / 2, length);
  }

  /** @param {{lane: number, block: number} | undefined} chosen */
  #choose(chosen) {
    if (chosen?.lane === this.#chosen?.lane && chosen?.block === this.#chosen?.block) return;
    this.#chosen = chosen;
    this.#readout.classList.toggle("soft", !chosen);
    if (chosen && this.#chosenBlock) {
      const [start, end, tag] = this.#chosenBlock;
      const { name, detail } = this.#record.tags[tag];
      const lane = this.#record.lanes[chosen.lane];
      const facts = [`${spell(end - start)}, from ${start ? spell(start) : "0"}`, `${lane.host}, ${lane.name}`, detail];
      this.#readout.replaceChildren(make("b", {}, name), ` · ${facts.filter(Boolean).join(" · ")}`);
    } else {
      this.#readout.replaceChildren(HINT);
    }
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#plot;
    const density = window.devicePixelRatio;
    Object.assign(this.#canvas, { width: width * density, height: height * density });
    const pen = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext("2d"));
    const { color, fontFamily } = getComputedStyle(this.#plot);
    pen.scale(density, density);
    Object.assign(pen, { textBaseline: "middle", fillStyle: color, strokeStyle: color });
    this.#drawNames(pen, fontFamily);
    this.#drawAxis(pen);
    pen.beginPath();
    pen.rect(this.#left, 0, width - this.#left - RIGHT, height);
    pen.clip();
    for (const lane of this.#record.lanes) this.#drawBlocks(pen, lane, width - RIGHT);
    if (this.#chosen && this.#chosenBlock) {
      const [x, right] = this.#edges(this.#chosenBlock, width - RIGHT);
      pen.lineWidth = 2;
      pen.strokeRect(x, this.#record.lanes[this.#chosen.lane].top + 1, right - x, this.#record.laneHeight - 2);
    }
    const length = this.#range[1] - this.#range[0];
    this.#shown.textContent = length < this.#record.seconds ? `${spell(length)} of ${spell(this.#record.seconds)}` : "";
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {string} family
   */
  #drawNames(pen, family) {
    const { lanes, laneHeight } = this.#record;
    pen.font = `bold 11px ${family}`;
    this.#left = Math.max(...lanes.map(({ host }) => pen.measureText(host).width)) + 64;
    lanes.forEach(({ host, top }, n) => {
      if (lanes[n - 1]?.host !== host) pen.fillText(host, 0, top + laneHeight / 2);
    });
    Object.assign(pen, { font: `11px ${family}`, textAlign: "right" });
    for (const { name, top } of lanes) pen.fillText(name, this.#left - 6, top + laneHeight / 2);
    pen.textAlign = "center";
  }

  /** @param {CanvasRenderingContext2D} pen */
  #drawAxis(pen) {
    const [size, symbol] = unitFor(this.#range[1]);
    const most = Math.max(2, this.#plot.clientWidth / 130);
    for (const [value, label] of linearTicks(this.#range[0] / size, this.#range[1] / size, most)) {
      const x = this.#placeX(value * size);
      pen.fillText(`${label} ${symbol}`, x, this.#lanesHeight + AXIS_HEIGHT / 2);
      pen.globalAlpha = 0.25;
      pen.fillRect(x - 0.5, 0, 1, this.#lanesHeight);
      pen.globalAlpha = 1;
    }
  }

  /**
   * A block's two sides in pixels, cut to what is on screen.
   * @param {Block} block
   * @param {number} limit
   */
  #edges([start, end], limit) {
    return [start, end].map((time) => clamp(this.#placeX(time), this.#left - 2, limit + 2));
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {Lane} lane
   * @param {number} limit
   */
  #drawBlocks(pen, { top, blocks }, limit) {
    const { laneHeight, tags } = this.#record;
    const [from, to] = this.#range;
    const [left, scale] = [this.#left, this.#scale];
    for (const [start, end, tag] of blocks) {
      if (end < from || start > to) continue;
      const x = Math.max(left, left + (start - from) * scale);
      const width = Math.min(limit, left + (end - from) * scale) - x;
      const { name, colour } = tags[tag];
      pen.fillStyle = colour;
      pen.fillRect(x, top + 1, width > 4 ? width - 1 : Math.max(width, 0.3), laneHeight - 2);
      if (width > 36) {
        const letters = Math.floor(width / 6.2);
        pen.fillStyle = INK;
        pen.fillText(
          name.length > letters ? `${name.slice(0, letters - 1)}…` : name,
          x + width / 2,
          top + laneHeight / 2,
        );
      }
    }
  }
}
