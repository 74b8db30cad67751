// Chooses the numbers along an axis of a chart, by the rules of `drawing/ticks.py`.

/** @typedef {[value: number, label: string]} Tick */

/**
 * Up to about `most` round numbers, each with as many digits as tell them apart.
 * @param {number} low
 * @param {number} high
 * @param {number} most
 * @returns {Tick[]}
 */
export function linearTicks(low, high, most, leastStep = 0) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  const atLeast = Math.max(high / most - low / most, leastStep, size * 1e-14, 1e-300);
  const unit = 10 ** Math.floor(Math.log10(atLeast));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= atLeast * 0.999) ?? 10);
  const power = Math.floor(Math.log10(step) + 1e-9);
  const spell = (/** @type {number} */ value) => {
    if (size >= 1e-3 && size < 1e7) {
      const digits = Math.max(0, -power);
      return value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
    }
    return value ? value.toExponential(Math.max(0, Math.floor(Math.log10(size)) - power)) : "0";
  };
  return multiples(low, high, step).map((value) => [value, spell(value)]);
}

/**
 * @param {number} low
 * @param {number} high
 * @param {number} most
 * @returns {Tick[]}
 */
export function logTicks(low, high, most) {
  if (high / low < 10) return linearTicks(low, high, most);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const factors = last - first <= 3 ? [1, 3] : [1];
  return multiples(first, last, Math.max(1, Math.ceil((last - first - 1) / most)))
    .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
    .filter((value) => value >= low && value <= high)
    .map((value) => [value, value >= 1e-3 && value < 1e7 ? value.toLocaleString("en-US") : value.toExponential(0)]);
}

/**
 * Ticks for seconds, in the unit that suits them.
 * @param {number} low
 * @param {number} high
 * @param {number} most
 * @returns {Tick[]}
 */
export function timeTicks(low, high, most) {
  const [unit, seconds] = high - low > 3 * 3600 ? ["h", 3600] : high - low > 300 ? ["min", 60] : ["s", 1];
  return linearTicks(low / seconds, high / seconds, most).map(([value, label]) => [
    value * seconds,
    `${label} ${unit}`,
  ]);
}

/**
 * @param {number} low
 * @param {number} high
 * @param {number} step
 */
function multiples(low, high, step) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step || 0); // never -0
}
