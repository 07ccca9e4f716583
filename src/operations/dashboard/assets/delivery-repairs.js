// Requeueing, hurrying, burying and cancelling deliveries.

import { actions, button } from "./actions.js";
import { change, dryRun } from "./api.js";
import { DELIVERY_FIELDS, describeFilter } from "./filters.js";
import { given, hasPassed, plural } from "./format.js";
import { bulkActions, questionOf, rowActions } from "./repairs.js";

/** @import { Plan } from "./actions.js" */
/** @import { Changed, Delivery, Fields } from "./types.js" */

/** @typedef {import("./repairs.js").Repair & { done: string }} DeliveryRepair */

/** @type {DeliveryRepair[]} */
const REPAIRS = [
  {
    name: "requeue", label: "Requeue", done: "Requeued", states: ["held", "dead", "cancelled"], asksOnlyInBulk: true,
    deed: (what) => `Requeue ${what}`,
    consequence: "The handler runs again for each, with fresh attempts. What it does cannot be taken back.",
  },
  {
    name: "run_now", label: "Run now", done: "Made due", states: ["pending"], asksOnlyInBulk: true,
    deed: (what) => `Run ${what} now`,
    consequence: "Each delay, and each wait for a retry, ends now. This is final.",
  },
  {
    name: "bury", label: "Bury", done: "Buried", states: ["pending", "running", "held"], isDangerous: true, asksOnlyInBulk: true,
    deed: (what) => `Bury ${what}`,
    consequence: "Each becomes a dead letter, and later events of its key run without it. It can still be requeued, but then runs after them.",
  },
  {
    name: "cancel", label: "Cancel", done: "Cancelled", states: ["pending", "held", "dead"], isDangerous: true,
    deed: (what) => `Cancel ${what}`,
    consequence: "The handler will not run, and later events of the key go on. A cancelled delivery can be requeued until it is purged; from then on this is final.",
  },
];

/** @param {number} count */
const deliveries = (count) => plural(count, "delivery", "deliveries");

/** @param {Fields} select */
const describe = (select) => describeFilter(DELIVERY_FIELDS, select, "subscriber");

/** @param {number} count */
const leftOut = (count) =>
  `Left out: ${deliveries(count)} of a removed subscriber, or of an event that was erased or that its publisher cancelled.`;

/** @type {(repair: DeliveryRepair, result: Changed, expected: number) => string} */
function outcome({ done }, { changed, busy, skipped }, expected) {
  const sentences = [`${done} ${deliveries(changed)}.`];
  if (busy > 0) sentences.push(`A worker is busy with ${deliveries(busy)}; try again, or pause the subscriber first.`);
  if (skipped > 0) sentences.push(leftOut(skipped));
  const moved = expected - changed - busy - skipped;
  if (moved > 0) sentences.push(`${deliveries(moved)} had changed already.`);
  return sentences.join(" ");
}

/** @type {(repair: DeliveryRepair, select: Fields) => Promise<Plan>} */
async function planBulk(repair, select) {
  const request = { action: repair.name, select, all: true };
  const { changed, busy, skipped } = await dryRun("repair", request);
  const count = changed + busy;
  if (count === 0 && skipped > 0) return { run: () => `Nothing was changed. ${leftOut(skipped)}` };
  if (count === 0) return { run: () => `No delivery that matches is in a state for “${repair.label}”.` };
  return {
    question: questionOf(repair, deliveries(count), describe(select)),
    run: async () => outcome(repair, await change("repair", { ...request, atMost: count }), count + skipped),
  };
}

export const bulkDeliveryActions = () => bulkActions("deliveries", REPAIRS, planBulk);

/** @param {Fields} select A group of dead letters. */
export function deadLetterActions(select) {
  const fitting = REPAIRS.filter((repair) => repair.states.includes("dead"));
  return actions(fitting.map((repair) => button(`${repair.label} all`, select, () => planBulk(repair, select))));
}

/** @param {Delivery} delivery */
export function deliveryActions({ subscriber, eventId, type, key, state, revision, dueAt }) {
  const select = { subscriber, event: eventId };
  const useful = REPAIRS.filter(({ name }) => !(name === "run_now" && hasPassed(dueAt)));
  const row = { target: { ...select, revision }, state, what: deliveries(1), subject: describe(given({ ...select, type, state, key })) };
  return rowActions(useful, row, async (repair) => outcome(repair, await change("repair", { action: repair.name, select, revision }), 1));
}
