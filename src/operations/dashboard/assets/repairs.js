// Requeueing, hurrying, burying and cancelling deliveries.

import { actions, button } from "./actions.js";
import { change, dryRun } from "./api.js";
import { describeFilter, readFilter, TIME_FIELDS } from "./filters.js";
import { hasPassed, href, plural } from "./format.js";

/** @import { Action } from "./actions.js" */
/** @import { Question } from "./dialog.js" */
/** @import { FilterField } from "./filters.js" */
/** @import { Changed, Delivery, Fields } from "./types.js" */

const REPAIRS = {
  requeue: {
    label: "Requeue",
    done: "Requeued",
    consequence: "The handler runs again for each, with fresh attempts. What it does cannot be taken back.",
  },
  run_now: {
    label: "Run now",
    done: "Made due",
    consequence: "Each delay, and each wait for a retry, ends now. This is final.",
  },
  bury: {
    label: "Bury",
    done: "Buried",
    consequence: "Each becomes a dead letter, and later events of its key run without it. It can still be requeued, but then runs after them.",
  },
  cancel: {
    label: "Cancel",
    done: "Cancelled",
    consequence: "The handler will not run, and later events of the key go on. A cancelled delivery can be requeued until it is purged; from then on this is final.",
  },
};

/** @typedef {keyof typeof REPAIRS} Repair */

/** @type {Record<string, Repair[] | undefined>} */
const REPAIRS_BY_STATE = {
  pending: ["run_now", "bury", "cancel"],
  running: ["bury"],
  held: ["requeue", "bury", "cancel"],
  dead: ["requeue", "cancel"],
  cancelled: ["requeue"],
};

/**
 * All that deliveries can be selected by.
 * @type {FilterField[]}
 */
export const DELIVERY_FIELDS = [
  { name: "subscriber", label: "Subscriber" },
  { name: "state", label: "State", choices: ["pending", "running", "held", "completed", "cancelled", "dead"] },
  { name: "key", label: "Key" },
  { name: "tenant", label: "Tenant" },
  { name: "event", label: "Event id" },
  { name: "type", label: "Event type" },
  { name: "code", label: "Failure code" },
  ...TIME_FIELDS,
];

/** @param {number} count */
const deliveries = (count) => plural(count, "delivery", "deliveries");

/**
 * @param {Repair} repair
 * @param {number} count
 * @param {Fields} select
 * @returns {Question}
 */
function question(repair, count, select) {
  const { label, consequence } = REPAIRS[repair];
  return {
    deed: repair === "run_now" ? `Run ${deliveries(count)} now` : `${label} ${deliveries(count)}`,
    subject: describeFilter(DELIVERY_FIELDS, select, "subscriber"),
    consequence,
    isDangerous: repair === "bury" || repair === "cancel",
  };
}

/** @param {number} count */
const leftOut = (count) =>
  `Left out: ${deliveries(count)} of a removed subscriber, or of an event that was erased or that its publisher cancelled.`;

/**
 * @param {Repair} repair
 * @param {Changed} result
 * @param {number} expected
 */
function outcome(repair, { changed, busy, skipped }, expected) {
  const sentences = [`${REPAIRS[repair].done} ${deliveries(changed)}.`];
  if (busy > 0) sentences.push(`A worker is busy with ${deliveries(busy)}; try again, or pause the subscriber first.`);
  if (skipped > 0) sentences.push(leftOut(skipped));
  const moved = expected - changed - busy - skipped;
  if (moved > 0) sentences.push(`${deliveries(moved)} had changed already.`);
  return sentences.join(" ");
}

/**
 * Counts, asks, and changes no more than were counted.
 * @param {Action} action
 * @param {Repair} repair
 * @param {Fields} select
 * @param {string} [list] The address of a list to show behind the question.
 */
async function repairMany(action, repair, select, list) {
  const request = { action: repair, select, all: true };
  const { changed, busy, skipped } = await dryRun("repair", request);
  const count = changed + busy;
  if (list) await action.show(list);
  if (count === 0 && skipped > 0) return `Nothing was changed. ${leftOut(skipped)}`;
  if (count === 0) return `No delivery that matches is in a state for “${REPAIRS[repair].label}”.`;
  if (!(await action.confirm(question(repair, count, select)))) return null;
  return outcome(repair, await change("repair", { ...request, atMost: count }), count + skipped);
}

/**
 * @param {Repair} repair
 * @param {Fields} select
 */
export function groupButton(repair, select) {
  return button(`${REPAIRS[repair].label} all`, select, (action) => repairMany(action, repair, select));
}

export function bulkButtons() {
  return /** @type {Repair[]} */ (Object.keys(REPAIRS)).map((repair) =>
    button(`${REPAIRS[repair].label}…`, {}, (action) => {
      const select = readFilter();
      return repairMany(action, repair, select, href("deliveries", select));
    }));
}

/**
 * The buttons of one row. The server refuses them once the delivery is no longer as it is shown.
 * @param {Delivery} delivery
 */
export function deliveryActions({ subscriber, eventId, type, key, state, revision, dueAt }) {
  const select = { subscriber, event: eventId };
  const isDue = hasPassed(dueAt);
  const fitting = REPAIRS_BY_STATE[state]?.filter((repair) => !(repair === "run_now" && isDue));
  return actions(fitting?.map((repair) =>
    button(REPAIRS[repair].label, { ...select, revision }, async (action) => {
      const described = { ...select, type, state, ...(key != null && { key }) };
      if (repair === "cancel" && !(await action.confirm(question(repair, 1, described)))) return null;
      return outcome(repair, await change("repair", { action: repair, select, revision }), 1);
    })));
}
