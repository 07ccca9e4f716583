// A line chart of the last minutes.

import { h } from "./dom.js";
import { span } from "./format.js";
import { body, faint } from "./parts.js";

const WIDTH = 600;
const HEIGHT = 170;
const MARGIN = { left: 52, right: 4, top: 8, bottom: 20 };
const MOST_LINES = 6;
const SHORTEST_MS = 20_000;
/** Samples that lie further apart are not joined, since nobody knows what was between them. */
const GAP_MS = 6000;

/**
 * The next round number from `value` on.
 * @param {number} value
 */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}

/**
 * Draws the lines that reach highest.
 * @param {{ at: number, values: Record<string, number> }[]} samples Oldest first, and at least one.
 * @param {(value: number) => string} label
 */
export function chart(samples, label) {
  const latest = samples[samples.length - 1];
  const names = Object.keys(latest.values);
  /** @param {string} name */
  const peak = (name) => Math.max(...samples.map((sample) => sample.values[name] ?? 0));
  const highest = names.toSorted((a, b) => peak(b) - peak(a)).slice(0, MOST_LINES);
  const shown = names.filter((name) => highest.includes(name));
  const top = roundUp(Math.max(1, ...shown.map(peak)));
  const lengthMs = Math.max(SHORTEST_MS, latest.at - samples[0].at);

  /** @param {number} at */
  const x = (at) => WIDTH - MARGIN.right - ((latest.at - at) / lengthMs) * (WIDTH - MARGIN.right - MARGIN.left);
  /** @param {number} value */
  const y = (value) => MARGIN.top + (1 - value / top) * (HEIGHT - MARGIN.bottom - MARGIN.top);

  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: MARGIN.left, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const starts = samples.flatMap(({ at }, index) => (index === 0 || at - samples[index - 1].at > GAP_MS ? index : []));
  const stretches = starts.map((start, index) => samples.slice(start, starts[index + 1]));
  const lines = shown.map((name, colour) => stretches.map((stretch) => {
    const points = stretch.map((sample) => `${x(sample.at)},${y(sample.values[name] ?? 0)}`);
    // The first point is repeated, so that a single one shows as a dot.
    return h("polyline", { class: `s${colour}`, points: [points[0], ...points].join(" ") });
  }));
  const legend = shown.map((name, colour) =>
    h("span", null, h("span", { class: `s${colour}` }, "● "), name, " ", faint(label(latest.values[name]))));
  return body(
    h("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
      grid,
      lines,
      h("text", { x: MARGIN.left, y: HEIGHT - 3 }, `${span(Math.round(lengthMs / 1000))} ago`),
      h("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, "now")),
    h("div", { class: "legend" }, legend));
}
