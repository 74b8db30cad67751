// The points of one curve, which arrive in pieces. All of them are here, so pointing and zooming need no kernel.

/** @typedef {"steps" | "seconds"} Along */
/**
 * @typedef {object} CurveRecord
 * @property {string} id
 * @property {string} pen
 * @property {string} colour
 * @property {number[]} dashes
 * @property {number} count
 * @property {number} revision
 * @property {number | null} partsAt The step at which it parts from the first curve.
 */

export class Curve {
  length = 0;
  steps = new Float64Array(0);
  values = new Float64Array(0);
  seconds = new Float64Array(0);
  #smoothed = new Float64Array(0);
  #smoothing = { span: 1, length: 0, mean: 0, weight: 0 };
  #isSorted = { steps: true, seconds: true };
  #isLoading = false;

  /** @param {CurveRecord} record */
  constructor(record) {
    this.record = record;
  }

  /** @param {CurveRecord} record */
  update(record) {
    if (record.revision !== this.record.revision) {
      this.length = 0; // a retry has replaced some of the points
      this.#smoothing = { span: 1, length: 0, mean: 0, weight: 0 };
      this.#isSorted = { steps: true, seconds: true };
    }
    this.record = record;
  }

  /**
   * Asks for the points that are missing.
   * @param {import("./kernel.js").Ask} ask
   * @param {() => void} onMore
   */
  async load(ask, onMore) {
    if (this.#isLoading) return;
    this.#isLoading = true;
    try {
      while (this.length < this.record.count) {
        const { id, revision } = this.record;
        const piece = await ask("points", { id, from: this.length });
        if (revision !== this.record.revision) continue; // news has overtaken the answer, and no more may come
        if (piece.revision !== revision || !piece.points.length) break; // the next news will say more
        this.add(piece);
        onMore();
      }
    } finally {
      this.#isLoading = false;
    }
  }

  /** @param {{from: number, points: Float64Array}} piece All its steps, then its values, then its seconds. */
  add({ from, points }) {
    const count = points.length / 3;
    const end = from + count;
    if (from > this.length || end <= this.length) return;
    /** @type {const} */ (["steps", "values", "seconds"]).forEach((name, row) => {
      this[name] = withRoom(this[name], Math.max(end, this.record.count));
      this[name].set(points.subarray(row * count, (row + 1) * count), from);
    });
    for (let n = Math.max(1, this.length); n < end; n++) {
      if (this.steps[n] < this.steps[n - 1]) this.#isSorted.steps = false;
      if (this.seconds[n] < this.seconds[n - 1]) this.#isSorted.seconds = false;
    }
    this.length = end;
  }

  /**
   * An exponential moving average over about `span` points, without the bias of its start.
   * @param {number} span
   */
  smoothed(span) {
    if (span <= 1) return this.values;
    let { length, mean, weight } = this.#smoothing.span === span ? this.#smoothing : { length: 0, mean: 0, weight: 0 };
    this.#smoothed = withRoom(this.#smoothed, this.length);
    const [values, smoothed, kept] = [this.values, this.#smoothed, 1 - 1 / span];
    for (; length < this.length; length++) {
      const value = values[length];
      if (Number.isFinite(value)) {
        weight = weight * kept + 1;
        mean += 2 * ((value / 2 - mean / 2) / weight); // a constant stays exactly itself, and halves can't overflow
      }
      smoothed[length] = Number.isFinite(value) ? mean : value;
    }
    this.#smoothing = { span, length, mean, weight };
    return smoothed;
  }

  /**
   * The least and the greatest x.
   * @param {Along} along
   */
  extent(along) {
    const xs = this[along].subarray(0, this.length);
    if (this.#isSorted[along] && xs.length) return [xs[0], xs[xs.length - 1]];
    return [xs.reduce((a, b) => Math.min(a, b), Infinity), xs.reduce((a, b) => Math.max(a, b), -Infinity)];
  }

  /**
   * The positions of the points from `low` to `high`, with one more at each end. The last is not included.
   * @param {Along} along
   * @param {number} low
   * @param {number} high
   */
  between(along, low, high) {
    if (!this.#isSorted[along]) return [0, this.length];
    return [Math.max(0, this.#firstFrom(along, low) - 1), Math.min(this.length, this.#firstFrom(along, high) + 1)];
  }

  /**
   * The position of the point that is nearest to x.
   * @param {Along} along
   * @param {number} x
   */
  nearest(along, x) {
    const [xs, [first, end]] = [this[along], this.between(along, x, x)];
    let best = first;
    for (let n = first; n < end; n++) if (Math.abs(xs[n] - x) <= Math.abs(xs[best] - x)) best = n;
    return best;
  }

  /**
   * @param {Along} along
   * @param {number} x
   */
  #firstFrom(along, x) {
    let [low, high] = [0, this.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this[along][middle] < x) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}

/**
 * @param {Float64Array<ArrayBuffer>} array
 * @param {number} length
 */
function withRoom(array, length) {
  if (array.length >= length) return array;
  const larger = new Float64Array(Math.ceil(length * 1.25));
  larger.set(array);
  return larger;
}

/**
 * Keeps the least and the greatest point of each column of pixels, in order, so that no spike is lost.
 * @param {Float64Array} xs
 * @param {Float64Array} ys
 * @param {number[]} positions The first point, and the one after the last.
 * @param {number} columnWidth
 * @param {number} floor Values up to this one can't be drawn.
 * @returns {{stretches: number[][], bad: number[], hasLow: boolean}} The positions of those points, in stretches that
 *   no undrawable value interrupts; of each column's first value that is not finite; and whether any is too low.
 */
export function thin(xs, ys, [first, end], columnWidth, floor) {
  /** @type {number[][]} */
  const stretches = [];
  const bad = [];
  const perWidth = 1 / columnWidth;
  let [column, badColumn, least, most, isBroken, hasLow] = [Number.NaN, Number.NaN, -1, -1, true, false];
  const keepColumn = () => {
    if (least >= 0) stretches.at(-1)?.push(...new Set([Math.min(least, most), Math.max(least, most)]));
  };
  for (let n = first; n < end; n++) {
    const y = ys[n];
    const its = Math.floor(xs[n] * perWidth);
    if (!(y > floor && y < Infinity)) {
      isBroken = true;
      if (Number.isFinite(y)) hasLow = true;
      else if (its !== badColumn) {
        bad.push(n);
        badColumn = its;
      }
      continue;
    }
    if (its !== column) {
      keepColumn();
      if (isBroken) stretches.push([]);
      column = its;
      least = most = n;
    } else if (y < ys[least]) least = n;
    else if (y > ys[most]) most = n;
    isBroken = false;
  }
  keepColumn();
  return { stretches, bad, hasLow };
}
