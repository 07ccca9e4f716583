// Says in plain view when the server or its database does not answer, and how old the page is.

import { askTime, messageOf, Refusal } from "./api.js";
import { $ } from "./dom.js";
import { span } from "./format.js";

const INTERVAL_MS = 1000;

let outage = "";
let problem = "";
let drawnAt = performance.now();

function drawBanner() {
  const age = span(Math.round((performance.now() - drawnAt) / 1000));
  const text = outage ? `No connection: ${outage}. What you see is not live, and this page keeps trying.` : problem;
  // A screen reader repeats an alert whenever it is set.
  if ($("#problem").textContent !== text) $("#problem").textContent = text;
  document.body.classList.toggle("stale", outage !== "");
  $("#age span").textContent = `Read ${age} ago.`;
}

/** @param {string} text Why the page could not be drawn, or nothing if it has been. */
export function noteDrawing(text) {
  problem = text;
  if (!text) drawnAt = performance.now();
  drawBanner();
}

/** @param {() => void} onReturn Called when answers come again. */
export async function watchConnection(onReturn) {
  const wasOut = outage !== "";
  try {
    // A tab that nobody looks at costs the database nothing.
    if (!document.hidden) await askTime();
    outage = "";
  } catch (error) {
    outage = error instanceof Refusal ? "" : messageOf(error);
  }
  drawBanner();
  if (wasOut && !outage) onReturn();
  setTimeout(watchConnection, INTERVAL_MS, onReturn);
}
