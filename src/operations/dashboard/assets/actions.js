// Buttons that change something. One action runs at a time, from its click until the page shows
// what came of it. Leaving the page ends an action that has not been confirmed yet.

import { messageOf, OutcomeUnknown, Refusal } from "./api.js";
import { ask } from "./dialog.js";
import { $, h } from "./dom.js";
import { stats } from "./stats.js";

/** @import { Question } from "./dialog.js" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Action
 * @property {(question: Question) => Promise<boolean>} confirm
 * @property {(address: string) => Promise<void>} show Goes to another address, and keeps the action alive.
 */

/** @typedef {(action: Action) => Promise<string | null>} Work Gives its outcome, or null if it was declined. */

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

/** @param {string} outcome */
function tell(outcome) {
  clearTimeout(toastTimer);
  $("#toast").replaceChildren(outcome);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), TOAST_MS);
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
  clearTimeout(toastTimer);
  const dismiss = h("button", { click: () => $("#toast").replaceChildren() }, "Dismiss");
  $("#toast").replaceChildren(h("span", null, text), dismiss);
}

/**
 * @param {string} label
 * @param {Work} work
 */
async function act(label, work) {
  if (running) return;
  const action = new AbortController();
  setRunning(action);
  try {
    const outcome = await work({
      confirm: (question) => ask(question, action.signal),
      async show(address) {
        if (action.signal.aborted || address === location.hash) return;
        history.pushState(null, "", address);
        await redraw();
      },
    });
    if (outcome != null) {
      tell(outcome);
      await redraw();
    }
  } catch (error) {
    tellFailure(label, error);
    await redraw();
  } finally {
    if (running === action) setRunning(null);
  }
}

/**
 * @param {string} label
 * @param {object} target What it acts on.
 * @param {Work} work
 */
export function button(label, target, work) {
  return h("button", { value: JSON.stringify([label, target]), click: () => act(label, work) }, label);
}

/** @param {Child[]} buttons */
export const actions = (...buttons) => !stats.readOnly && h("div", { class: "actions" }, buttons);
