// Buttons that change something. One action runs at a time, from its click until the page shows
// what came of it. Leaving the page ends an action that has not been confirmed yet.

import { messageOf, OutcomeUnknown, Refusal } from "./api.js";
import { ask } from "./dialog.js";
import { $, h, render } from "./dom.js";
import { stats } from "./stats.js";

/** @import { Question } from "./dialog.js" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Plan What a click on a button does, in this order.
 * @property {string} [address] A page to show first.
 * @property {Question} [question] If it is declined, nothing runs.
 * @property {() => string | Promise<string>} run Makes the change, and gives its outcome in words.
 */

const TOAST_MS = 8000;

/** @type {AbortController | null} */
let running = null;
/** @type {ReturnType<typeof setTimeout> | undefined} */
let toastTimer;
let redraw = async () => {};

/** @param {() => Promise<void>} draw Shows the current address anew. */
export function redrawWith(draw) {
  redraw = draw;
}

/** @param {AbortController | null} action */
function setRunning(action) {
  running = action;
  document.body.classList.toggle("acting", action != null);
}

for (const name of ["hashchange", "pagehide"]) {
  addEventListener(name, () => {
    running?.abort();
    setRunning(null);
  });
}

/** @param {Child} content */
function setToast(content) {
  clearTimeout(toastTimer);
  // It is emptied first, so that a screen reader also announces an outcome that equals the last one.
  render(null, $("#toast"));
  render(content, $("#toast"));
}

/**
 * It stays until it is dismissed.
 * @param {string} label
 * @param {unknown} error
 */
function tellFailure(label, error) {
  const cause = messageOf(error);
  let text = `“${label}” could not begin, and nothing was changed: ${cause}.`;
  if (error instanceof Refusal) text = `“${label}” was refused: ${cause}.`;
  if (error instanceof OutcomeUnknown) {
    text = `The outcome of “${label}” is unknown (${cause}). It may have run, in whole or in part. Look before you repeat it.`;
  }
  setToast([h("span", null, text), h("button", { onClick: () => setToast(null) }, "Dismiss")]);
}

/**
 * @param {string} label
 * @param {object} target What it acts on. A button whose label or target changes is a new button, so it does not
 *   inherit the focus, or a click that is under way.
 * @param {Plan | (() => Promise<Plan>)} plan A function is called at the click.
 */
export function button(label, target, plan) {
  async function act() {
    if (running) return;
    const action = new AbortController();
    setRunning(action);
    try {
      const { address, question, run } = typeof plan === "function" ? await plan() : plan;
      if (address && address !== location.hash && !action.signal.aborted) {
        // Setting `location.hash` would count as leaving the page.
        history.pushState(null, "", address);
        await redraw();
      }
      if (question && !(await ask(question, action.signal))) return;
      setToast(await run());
      toastTimer = setTimeout(() => setToast(null), TOAST_MS);
      await redraw();
    } catch (error) {
      tellFailure(label, error);
      await redraw();
    } finally {
      if (running === action) setRunning(null);
    }
  }
  const identity = JSON.stringify([label, target]);
  return h("button", { key: identity, value: identity, onClick: act }, label);
}

/** @param {Child[]} buttons */
export const actions = (...buttons) => !stats.readOnly && h("div", { class: "actions" }, buttons);
