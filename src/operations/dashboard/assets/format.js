// Numbers, spans and links as text.

/** @import { Fields } from "./types.js" */

/** @typedef {Record<string, string | null | undefined>} LooseFields */

/**
 * The fields that have a value.
 * @param {LooseFields} fields
 */
export function given(fields) {
  return /** @type {Fields} */ (Object.fromEntries(Object.entries(fields).filter(([, value]) => value)));
}

/** @param {LooseFields} fields */
export function queryOf(fields) {
  const query = new URLSearchParams(given(fields)).toString();
  return query && `?${query}`;
}

/**
 * @param {string} page
 * @param {LooseFields} fields
 */
export function href(page, fields = {}) {
  return `#/${page}${queryOf(fields)}`;
}

/** @type {(count: number, isPartial: boolean) => string} */
export const counted = (count, isPartial) => count.toLocaleString("en") + (isPartial ? "+" : "");

/**
 * @param {number} count
 * @param {string} one
 */
export function plural(count, one, many = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}

/** @param {number} value */
export function rounded(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/** @param {number} seconds */
export function span(seconds) {
  for (const [unit, size] of Object.entries({ d: 86400, h: 3600, min: 60 })) {
    if (seconds >= 2 * size) return `${rounded(seconds / size)} ${unit}`;
  }
  return `${rounded(seconds)} s`;
}

/** How far the server's clock is ahead of the browser's. */
let skewMs = 0;

/** @param {string} time */
export function setServerTime(time) {
  skewMs = Date.parse(time) - Date.now();
}

/** @param {string} time */
export const hasPassed = (time) => Date.parse(time) <= Date.now() + skewMs;

/** @param {string} time */
export function fromNow(time) {
  const seconds = Math.round((Date.now() + skewMs - Date.parse(time)) / 1000);
  if (Math.abs(seconds) < 2) return "now";
  return seconds > 0 ? `${span(seconds)} ago` : `in ${span(-seconds)}`;
}
