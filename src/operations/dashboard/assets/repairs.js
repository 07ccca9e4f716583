// The buttons that repair deliveries or mail, one row at a time or in bulk.

import { actions, button } from "./actions.js";
import { readFilter } from "./filters.js";
import { href } from "./format.js";
import { faint } from "./parts.js";

/** @import { Plan } from "./actions.js" */
/** @import { Fact } from "./parts.js" */
/** @import { Fields } from "./types.js" */

/**
 * @typedef {object} Repair
 * @property {string} name What the server calls it.
 * @property {string} label
 * @property {string[]} states Those in which a row offers it.
 * @property {(what: string) => string} deed Makes a command of words such as "3 deliveries".
 * @property {string} consequence
 * @property {boolean} [isDangerous]
 * @property {boolean} [asksOnlyInBulk] A single row is repaired without a question.
 */

/** @type {(repair: Repair, what: string, subject: Fact[]) => Plan["question"]} */
export const questionOf = ({ deed, consequence, isDangerous }, what, subject) => ({ deed: deed(what), subject, consequence, isDangerous });

/**
 * The server refuses these buttons once the row no longer has the revision that its `target` names.
 * @template {Repair} R
 * @param {R[]} repairs
 * @param {{ target: object, state: string, what: string, subject: Fact[] }} row
 * @param {(repair: R) => Promise<string>} run
 */
export function rowActions(repairs, { target, state, what, subject }, run) {
  return actions(repairs.filter((repair) => repair.states.includes(state)).map((repair) =>
    button(repair.label, target, {
      question: repair.asksOnlyInBulk ? undefined : questionOf(repair, what, subject),
      run: () => run(repair),
    })));
}

/**
 * Each button takes the filter that is on the screen, and shows that filter's list behind its question.
 * @template {Repair} R
 * @param {string} page
 * @param {R[]} repairs
 * @param {(repair: R, select: Fields) => Promise<Plan>} plan Counts what matches, and plans to change no more than that.
 */
export function bulkActions(page, repairs, plan) {
  return repairs.length > 0 && actions(faint("All that match:"), repairs.map((repair) =>
    button(`${repair.label}…`, repair.states, async () => {
      const select = readFilter();
      return { ...(await plan(repair, select)), address: href(page, select) };
    })));
}
