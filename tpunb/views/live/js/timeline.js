// One step of all hosts. It zooms and pans, and says what is under the pointer.

import { button, clamp, div, followDrag, make, onKeys, onThemeChange, onZoomWheel } from "./dom.js";
import { linearTicks } from "./ticks.js";

/** @typedef {[start: number, end: number, tag: number]} Block */
/** @typedef {{host: string, name: string, top: number, blocks: Block[]}} Lane */

/**
 * @typedef {object} TimelineRecord
 * @property {number} seconds
 * @property {number} laneHeight
 * @property {Lane[]} lanes
 * @property {{name: string, detail: string, colour: string, mark: string}[]} tags
 */

const AXIS_HEIGHT = 22;
const RIGHT = 26;
const SHORTEST = 1e-8; // seconds that the whole width can show
const INK = "#16191d";
const HINT =
  "Point at a block to read it, or click an operation in a table below to find it here. " +
  "Zoom with Ctrl and the wheel, or double-click a block. Drag to pan.";
const FADED = 0.3; // the opacity of the other blocks while an operation is marked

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
  /** @type {{key: string, about: (Node | string)[]} | undefined} */
  #marked;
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
    onThemeChange(this.#plot, () => this.#draw());
  }

  /**
   * Marks all runs of an operation, and zooms to the longest. Null takes the mark away.
   * @param {string | null} key
   */
  mark(key) {
    const { lanes, tags, seconds } = this.#record;
    const runs = lanes.map(({ blocks }) => blocks.filter(([, , tag]) => tags[tag].mark === key));
    const lane = runs.findIndex((blocks) => blocks.length);
    this.#chosen = undefined;
    if (lane < 0) {
      const about = " doesn't run on these devices in this step, or is too short to be drawn by itself.";
      this.#marked = undefined;
      this.#show(0, seconds);
      this.#say(key === null ? undefined : [make("b", {}, key.slice(key.indexOf("/") + 1)), about]);
    } else {
      const longest = runs[lane].reduce((best, one) => (one[1] - one[0] > best[1] - best[0] ? one : best));
      const among = runs[lane].length > 1 ? ` · the longest of ${runs[lane].length} marked blocks` : "";
      this.#marked = { key: key ?? "", about: [...this.#describe(lanes[lane], longest), among] };
      this.#show(2.5 * longest[0] - 1.5 * longest[1], 4 * (longest[1] - longest[0]));
      this.#say(this.#marked.about);
    }
    if (key !== null) this.element.scrollIntoView({ block: "nearest" });
  }

  /**
   * @param {Lane} lane
   * @param {Block} block
   */
  #describe(lane, [start, end, tag]) {
    const { name, detail } = this.#record.tags[tag];
    const share = (100 * (end - start)) / this.#record.seconds;
    const length = `${spell(end - start)} (${share < 0.1 ? "<0.1" : Number(share.toPrecision(2))}% of the step)`;
    const facts = [`${length}, from ${start ? spell(start) : "0"}`, `${lane.host}, ${lane.name}`, detail];
    return [make("b", {}, name), ` · ${facts.filter(Boolean).join(" · ")}`];
  }

  /** @param {(Node | string)[] | undefined} words */
  #say(words) {
    this.#readout.classList.toggle("soft", !words);
    this.#readout.replaceChildren(...(words ?? [HINT]));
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
    const block = this.#chosenBlock;
    this.#say(chosen && block ? this.#describe(this.#record.lanes[chosen.lane], block) : this.#marked?.about);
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
    this.#left = Math.max(...lanes.map(({ host }) => pen.measureText(host).width)) + 68;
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
      const { name, colour, mark } = tags[tag];
      const isMarked = mark === this.#marked?.key;
      pen.fillStyle = colour;
      pen.globalAlpha = this.#marked && !isMarked ? FADED : 1;
      pen.fillRect(x, top + 1, width > 4 ? width - 1 : Math.max(width, 0.3), laneHeight - 2);
      const isFaded = pen.globalAlpha < 1;
      pen.globalAlpha = 1;
      if (isMarked) pen.strokeRect(x, top + 1.5, width, laneHeight - 3);
      if (width > 48) {
        const letters = Math.floor(width / 6.4);
        pen.fillStyle = isFaded ? pen.strokeStyle : INK;
        pen.fillText(
          name.length > letters ? `${name.slice(0, letters - 1)}…` : name,
          x + width / 2,
          top + laneHeight / 2,
        );
      }
    }
  }
}
