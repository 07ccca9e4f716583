// The latest numbers, and those of the last minutes.

import { get } from "./api.js";
import { counted } from "./format.js";

/** @import { Stats } from "./types.js" */

const HISTORY_MS = 5 * 60_000;

/** @type {Stats} */
export let stats = { subscribers: [], intake: null, timerWaits: [], mail: null, otherMail: [], countLimit: Infinity, readOnly: true };

/** @type {{ at: number, stats: Stats }[]} */
export let history = [];

/** @param {Stats} of */
export const mailQueues = (of = stats) => (of.mail ? [of.mail, ...of.otherMail] : []);

export async function readStats() {
  stats = await get("stats");
  const at = Date.now();
  history = [...history.filter((sample) => at - sample.at <= HISTORY_MS), { at, stats }];
}

/**
 * A count, marked if counting stopped there.
 * @param {number} count
 */
export const capped = (count) => counted(count, count >= stats.countLimit);
