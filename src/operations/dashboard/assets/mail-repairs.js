// Resolving, hurrying and cancelling mail.

import { change, dryRun } from "./api.js";
import { describeFilter, JOB_FIELDS } from "./filters.js";
import { hasPassed, plural } from "./format.js";
import { code } from "./parts.js";
import { bulkActions, questionOf, rowActions } from "./repairs.js";

/** @import { Plan } from "./actions.js" */
/** @import { Fact } from "./parts.js" */
/** @import { Repair } from "./repairs.js" */
/** @import { Fields, Job } from "./types.js" */

/** @type {Repair[]} */
const REPAIRS = [
  {
    name: "send_again", label: "Send again", states: ["failed"], asksOnlyInBulk: true,
    deed: (what) => `Send ${what} again`,
    consequence: "It goes to every recipient who is not known to have it. This is final.",
  },
  {
    name: "send_again", label: "Send again", states: ["delivery_unknown"], isDangerous: true,
    deed: (what) => `Send ${what} again`,
    consequence: "It may have gone out already, and would then arrive twice. It goes to every recipient who is not known to have it. This is final.",
  },
  {
    name: "accepted", label: "It went out", states: ["delivery_unknown"], isDangerous: true,
    deed: (what) => `Record ${what} as sent`,
    consequence: "The recipients in doubt will not be sent it again. This is final.",
  },
  {
    name: "failed", label: "It did not go out", states: ["delivery_unknown"],
    deed: (what) => `Record ${what} as failed`,
    consequence: "Nothing is sent now. A failed mail can be sent again for as long as its data is kept.",
  },
  {
    name: "run_now", label: "Run now", states: ["queued"],
    deed: (what) => `Send ${what} now`,
    consequence: "The wait for a scheduled time or a retry ends, so a reminder would go out early. This is final.",
  },
  {
    name: "cancel", label: "Cancel", states: ["queued"], isDangerous: true,
    deed: (what) => `Cancel ${what}`,
    consequence: "A cancelled mail is never sent, and its idempotency key stays used. This is final.",
  },
  {
    name: "cancel", label: "Dismiss", states: ["failed"],
    deed: (what) => `Dismiss ${what}`,
    consequence: "It leaves the failed mail, and can never be sent again. This is final.",
  },
];

/** @param {string} state */
const repairsIn = (state) => REPAIRS.filter((repair) => repair.states.includes(state));

/** @type {(clicked: Repair, select: Fields) => Promise<Plan>} */
async function planBulk(clicked, select) {
  // The form may name another state than the list does, and the question must warn of what happens in that state.
  const repair = repairsIn(select.state).find(({ name }) => name === clicked.name) ?? clicked;
  const { changed: count, until } = await dryRun("mail/repair", { action: repair.name, select });
  if (count === 0) return { run: () => `“${repair.label}” applies to no mail that matches.` };
  return {
    question: questionOf(repair, plural(count, "mail"), describeFilter(JOB_FIELDS, select, "tenant")),
    async run() {
      const { changed, skipped } = await change("mail/repair", { action: repair.name, select: { ...select, until }, atMost: count });
      return `Changed ${plural(changed, "mail")}` + (skipped > 0 ? `, and left ${plural(skipped, "other")} alone.` : ".");
    },
  };
}

/** @param {string} state That of the list on the screen. */
export const bulkJobActions = (state) => bulkActions("mail", repairsIn(state), planBulk);

/** @type {(job: Job) => Fact[]} */
function describeJob(job) {
  const addresses = job.recipients.flatMap(({ address }) => address ?? []);
  return [
    ["Subject", job.subject],
    ["Template", job.template],
    ["To", addresses.length > 0 && addresses.join(", ")],
    ["Tenant", job.tenant],
    ["Event id", job.eventId != null && code(job.eventId)],
    ["Job", code(job.id)],
  ];
}

/** @param {Job} job */
export function jobActions(job) {
  const { id, revision, state, dueAt, expiresAt, hasData } = job;
  const canBeSent = hasData && (expiresAt == null || !hasPassed(expiresAt));
  const useful = REPAIRS.filter(({ name }) => !(name === "run_now" && hasPassed(dueAt)) && (name !== "send_again" || canBeSent));
  const target = { id, revision };
  return rowActions(useful, { target, state, what: "this mail", subject: describeJob(job) }, async ({ name }) => {
    const repaired = name === "cancel" || name === "run_now"
      ? await change(`mail/${name}`, target)
      : await change("mail/resolve", { ...target, resolution: name });
    return `The mail is now ${repaired.state}.`;
  });
}
