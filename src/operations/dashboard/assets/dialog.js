// Asking before a change. Each question has a dialog of its own, so one answer confirms one change.

import { h, render } from "./dom.js";
import { facts } from "./parts.js";
import { rearrange } from "./pointer.js";

/** @import { Fact } from "./parts.js" */

/**
 * @typedef {object} Question
 * @property {string} deed What will be done, as a command: "Cancel 3 deliveries". The button says it too.
 * @property {Fact[]} subject What it will be done to.
 * @property {string} consequence What follows, and whether it can be undone.
 * @property {boolean} [isDangerous]
 */

/**
 * @param {Question} question
 * @param {AbortSignal} pageLeft Withdraws the question, which then counts as declined.
 * @returns {Promise<boolean>}
 */
export function ask({ deed, subject, consequence, isDangerous }, pageLeft) {
  if (pageLeft.aborted) return Promise.resolve(false);
  return new Promise((resolve) => {
    const dialog = document.createElement("dialog");
    /** @param {boolean} isConfirmed */
    const answer = (isConfirmed) => {
      rearrange(() => {
        dialog.close();
        dialog.remove();
      });
      resolve(isConfirmed);
    };
    render([
      h("h2", { id: "question" }, `${deed}?`),
      facts(subject),
      h("p", null, consequence),
      h("div", { class: "actions" },
        h("button", { value: "decline", autofocus: true, onClick: () => answer(false) }, "Change nothing"),
        h("button", { value: "confirm", class: isDangerous ? "danger" : "primary", onClick: () => answer(true) }, deed)),
    ], dialog);
    dialog.setAttribute("aria-labelledby", "question");
    dialog.addEventListener("close", () => answer(false));
    pageLeft.addEventListener("abort", () => answer(false));
    rearrange(() => {
      document.body.append(dialog);
      dialog.showModal();
    });
  });
}
