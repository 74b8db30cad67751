// Reads the cell of a heat map that is under the pointer, and zooms and pans the map.
//
// A move shows at once, by stretching the picture that is here. When it has ended, the hosts send the new cells.

import { clamp, div, followDrag, onKeys, onZoomWheel } from "./dom.js";

/** @typedef {[start: number, stop: number]} Span */

/**
 * Pairs are for the rows and the columns. Each grid of numbers has one for each cell, row by row.
 * @typedef {object} GridRecord
 * @property {import("./board.js").Rectangle} box Where the cells are in the picture.
 * @property {[number, number]} shape
 * @property {[number, number]} steps How many of the array's rows and columns a cell covers.
 * @property {(number | null)[]} plane The dimensions that are drawn.
 * @property {Span[]} spans What is shown of each dimension.
 * @property {Span[]} limits What can be shown.
 * @property {number} digits
 * @property {string} whySeveral What to say of an element that has more than one value.
 * @property {Float64Array} mean
 * @property {Float64Array} min
 * @property {Float64Array} max
 * @property {Record<string, Float64Array>} counts Of each kind of value that is not finite.
 */

const FEWEST_SHOWN = 4;
const SETTLE_MS = 120;

/** @param {Span[]} spans */
function indexText(spans) {
  return `[${spans.map(([start, stop]) => (stop === start + 1 ? start : `${start}:${stop}`)).join(", ")}]`;
}

/**
 * A large integer has been rounded on its way here, so it is not written as if all its digits were known.
 * @param {number} value
 * @param {number} digits
 */
function spell(value, digits) {
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) > Number.MAX_SAFE_INTEGER ? rounded.toExponential() : String(rounded);
}

export class Grid {
  isMoving = false;
  #preview = div("preview");
  #timer = 0;
  #cursor = [0, 0];
  /** @type {Span[]} The rows and the columns that the user has moved to, which need not be whole numbers. */
  #wanted;
  #record;
  #panel;
  #board;
  #goTo;

  /**
   * @param {GridRecord} record
   * @param {import("./board.js").Panel} panel
   * @param {import("./board.js").Board} board
   * @param {((index: string) => void) | undefined} goTo Without it, the map can only be read.
   */
  constructor(record, panel, board, goTo) {
    this.#record = record;
    this.#panel = panel;
    this.#board = board;
    this.#goTo = goTo;
    this.#wanted = this.#alongPlane(record.spans);
    const { element } = panel;
    element.classList.add("grid");
    element.onpointermove = (event) => this.#point(this.#sharesAt(event));
    element.onpointerleave = element.onblur = () => board.point();
    onKeys(element, {
      ArrowLeft: (event) => this.#onArrow(0, -1, event.shiftKey),
      ArrowRight: (event) => this.#onArrow(0, 1, event.shiftKey),
      ArrowUp: (event) => this.#onArrow(-1, 0, event.shiftKey),
      ArrowDown: (event) => this.#onArrow(1, 0, event.shiftKey),
    });
    if (!goTo) return;
    element.onpointerdown = (event) => this.#drag(event);
    element.ondblclick = (event) => this.zoom(0.25, this.#sharesAt(event));
    onZoomWheel(element, (factor, event) => this.zoom(factor, this.#sharesAt(event)));
    onKeys(element, {
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => goTo(""),
    });
  }

  /**
   * @param {number} factor
   * @param {number[]} around The place that stays still, as shares of the height and the width.
   */
  zoom(factor, around = [0.5, 0.5]) {
    const limits = this.#alongPlane(this.#record.limits);
    this.#move(([start, stop], side) => {
      const most = limits[side][1] - limits[side][0];
      const length = clamp((stop - start) * factor, Math.min(FEWEST_SHOWN, stop - start), most);
      const first = start + clamp(around[side], 0, 1) * (stop - start - length);
      return [first, first + length];
    });
    this.#settle();
  }

  forgetMove() {
    this.#wanted = this.#alongPlane(this.#record.spans);
    this.#preview.remove();
  }

  /**
   * @param {Span[]} spans
   * @returns {Span[]}
   */
  #alongPlane(spans) {
    return this.#record.plane.map((dim) => (dim === null ? [0, 1] : spans[dim]));
  }

  /**
   * The shown spans of all dimensions, with these for the rows and the columns.
   * @param {Span[]} pair
   */
  #withPlane(pair) {
    return this.#record.spans.map((span, dim) => pair[this.#record.plane.indexOf(dim)] ?? span);
  }

  /** @param {MouseEvent} event */
  #sharesAt(event) {
    const [x, y] = this.#panel.locate(event);
    const [left, top, width, height] = this.#record.box;
    return [(y - top) / height, (x - left) / width];
  }

  /** @param {number[]} shares */
  #point(shares) {
    if (this.#preview.isConnected || shares.some((share) => share < 0 || share >= 1)) return this.#board.point();
    const { box, shape } = this.#record;
    const [row, column] = shares.map((share, side) => Math.floor(share * shape[side]));
    const [height, width] = [box[3] / shape[0], box[2] / shape[1]];
    const target = this.#panel.targetAt([box[0] + (column + 0.5) * width, box[1] + (row + 0.5) * height]);
    const label = this.#describe(row, column) + (target ? ` · ${target[2]}` : "");
    this.#board.point({ devices: target?.[1] ?? [], label });
    this.#cursor = [row, column];
    this.#panel.ring([box[0] + column * width, box[1] + row * height, width, height]);
  }

  /**
   * @param {number} row
   * @param {number} column
   */
  #describe(row, column) {
    const { shape, steps, digits, whySeveral, mean, min, max, counts } = this.#record;
    const cell = row * shape[1] + column;
    const spans = this.#withPlane(
      this.#alongPlane(this.#record.spans).map(([start, stop], side) => {
        const first = start + [row, column][side] * steps[side];
        return [first, Math.min(first + steps[side], stop)];
      }),
    );
    const others = Object.entries(counts).filter(([, grid]) => grid[cell]);
    if (spans.every(([start, stop]) => stop === start + 1)) {
      const ends = Number.isNaN(min[cell]) ? [] : [...new Set([min[cell], max[cell]])].map((end) => spell(end, digits));
      const values = [ends.join(" to "), ...others.map(([kind]) => kind)].filter(Boolean).join(" or ");
      return `${indexText(spans)} = ${values}${ends.length + others.length > 1 ? `, ${whySeveral}` : ""}`;
    }
    const finite = Number.isNaN(min[cell]) ? [] : Object.entries({ mean, min, max });
    const words = [
      ...finite.map(([name, grid]) => `${name} ${spell(grid[cell], 6)}`),
      ...others.map(([kind, grid]) => `${grid[cell].toLocaleString("en-US")} ${kind}`),
    ];
    return `${indexText(spans)}: ${words.join(", ")}`;
  }

  /**
   * An arrow key moves from cell to cell, and with Shift it pans.
   * @param {number} down
   * @param {number} right
   * @param {boolean} pans
   */
  #onArrow(down, right, pans) {
    if (pans && this.#goTo) {
      this.#pan([down / 3, right / 3]);
      return this.#settle();
    }
    const { shape } = this.#record;
    this.#point(
      [down, right].map((by, side) => (clamp(this.#cursor[side] + by, 0, shape[side] - 1) + 0.5) / shape[side]),
    );
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    let last = this.#sharesAt(event);
    if (event.button || last.some((share) => share < 0 || share >= 1)) return;
    const onMove = (/** @type {PointerEvent} */ moved) => {
      const now = this.#sharesAt(moved);
      this.#pan([last[0] - now[0], last[1] - now[1]]);
      last = now;
    };
    followDrag(onMove, () => this.isMoving && this.#settle());
  }

  /** @param {number[]} shares */
  #pan(shares) {
    this.#move(([start, stop], side) => [start + shares[side] * (stop - start), stop + shares[side] * (stop - start)]);
  }

  /** @param {(span: Span, side: number) => Span} change */
  #move(change) {
    clearTimeout(this.#timer);
    this.isMoving = true;
    const limits = this.#alongPlane(this.#record.limits);
    this.#wanted = this.#wanted.map(change).map(([start, stop], side) => {
      const first = clamp(start, limits[side][0], limits[side][1] - (stop - start));
      return [first, first + stop - start];
    });
    const [[top, height], [left, width]] = this.#alongPlane(this.#record.spans).map(([start], side) => {
      const [first, last] = this.#wanted[side];
      return [start - first, this.#record.steps[side] * this.#record.shape[side]].map((n) => n / (last - first));
    });
    const image = new Image();
    image.src = this.#panel.element.querySelector("image")?.getAttribute("href") ?? "";
    image.style.cssText = `left:${100 * left}%;top:${100 * top}%;width:${100 * width}%;height:${100 * height}%`;
    this.#preview.replaceChildren(image);
    this.#panel.overlay(this.#preview, this.#record.box);
  }

  #settle() {
    this.#timer = setTimeout(() => {
      this.isMoving = false;
      const whole = this.#wanted.map(([start, stop]) => {
        const first = Math.round(start);
        return /** @type {Span} */ ([first, first + Math.max(1, Math.round(stop - start))]);
      });
      this.#goTo?.(indexText(this.#withPlane(whole)));
    }, SETTLE_MS);
  }
}
