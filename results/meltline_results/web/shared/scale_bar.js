/** @file Choose the length and label of a scale bar. */

import { formatNumber } from "./formatting.js";

const ROUNDING_TOLERANCE = 1.0001;

/**
 * Round a positive `value` down to 1, 2 or 5 times a power of ten.
 * @param {number} value
 * @returns {number}
 */
export function floorToNiceNumber(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  const mantissa = [5, 2].find((candidate) => candidate * magnitude <= value * ROUNDING_TOLERANCE) ?? 1;
  return magnitude * mantissa;
}

/**
 * Return the longest scale bar of a round length that fits in `maxLengthPx` image pixels.
 * @param {number} maxLengthPx
 * @param {number | null | undefined} umPerPx
 * @returns {{length: number, lengthPx: number, label: string}} `length` is in µm, or in pixels without `umPerPx`.
 */
export function computeScaleBar(maxLengthPx, umPerPx) {
  const unitsPerPx = umPerPx ?? 1;
  const length = floorToNiceNumber(maxLengthPx * unitsPerPx);
  return { length, lengthPx: length / unitsPerPx, label: `${formatNumber(length)} ${umPerPx ? "µm" : "px"}` };
}
