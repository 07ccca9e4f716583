// Resolving, hurrying and cancelling mail.

import { actions, button } from "./actions.js";
import { change, dryRun } from "./api.js";
import { h } from "./dom.js";
import { describeFilter, readFilter, TIME_FIELDS } from "./filters.js";
import { hasPassed, href, plural } from "./format.js";

/** @import { Question } from "./dialog.js" */
/** @import { FilterField } from "./filters.js" */
/** @import { Fact } from "./parts.js" */
/** @import { Job } from "./types.js" */

/** @typedef {"send_again" | "accepted" | "failed" | "run_now" | "cancel"} Repair */

/** @type {Record<Repair, { label: string, deed: (mails: string) => string, consequence: string }>} */
const REPAIRS = {
  send_again: {
    label: "Send again",
    deed: (mails) => `Send ${mails} again`,
    consequence: "It goes to every recipient who is not known to have it. This is final.",
  },
  accepted: {
    label: "It went out",
    deed: (mails) => `Record ${mails} as sent`,
    consequence: "The recipients in doubt will not be sent it again. This is final.",
  },
  failed: {
    label: "It did not go out",
    deed: (mails) => `Record ${mails} as failed`,
    consequence: "Nothing is sent now. A failed mail can be sent again for as long as its data is kept.",
  },
  run_now: {
    label: "Run now",
    deed: (mails) => `Send ${mails} now`,
    consequence: "The wait for a scheduled time or a retry ends, so a reminder would go out early. This is final.",
  },
  cancel: {
    label: "Cancel",
    deed: (mails) => `Cancel ${mails}`,
    consequence: "A cancelled mail is never sent, and its idempotency key stays used. This is final.",
  },
};

/** @type {Record<string, Repair[] | undefined>} */
const REPAIRS_BY_STATE = {
  queued: ["run_now", "cancel"],
  failed: ["send_again", "cancel"],
  delivery_unknown: ["send_again", "accepted", "failed"],
};

/**
 * All that mail can be selected by.
 * @type {FilterField[]}
 */
export const JOB_FIELDS = [
  { name: "state", label: "State", isRequired: true, choices: ["queued", "sending", "delivery_unknown", "failed", "accepted", "cancelled"] },
  { name: "queue", label: "Queue", isRequired: true },
  { name: "tenant", label: "Tenant" },
  { name: "code", label: "Failure code" },
  ...TIME_FIELDS,
];

/** @type {(repair: Repair, state: string) => boolean} */
const isDismissal = (repair, state) => repair === "cancel" && state === "failed";

/** @type {(repair: Repair, state: string) => string} */
const labelOf = (repair, state) => (isDismissal(repair, state) ? "Dismiss" : REPAIRS[repair].label);

/**
 * @param {Repair} repair
 * @param {string} state
 * @param {string} mails
 * @param {Fact[]} subject
 * @returns {Question}
 */
function question(repair, state, mails, subject) {
  if (isDismissal(repair, state)) {
    return { deed: `Dismiss ${mails}`, subject, consequence: "It leaves the failed mail, and can never be sent again. This is final." };
  }
  const { deed, consequence } = REPAIRS[repair];
  const mayRepeat = repair === "send_again" && state === "delivery_unknown";
  return {
    deed: deed(mails),
    subject,
    consequence: mayRepeat ? `It may have gone out already, and would then arrive twice. ${consequence}` : consequence,
    isDangerous: mayRepeat || repair === "accepted" || repair === "cancel",
  };
}

/**
 * @param {Job} job
 * @returns {Fact[]}
 */
function describeJob(job) {
  const addresses = job.recipients.flatMap(({ address }) => address ?? []);
  return [
    ["Subject", job.subject],
    ["Template", job.template],
    ["To", addresses.length > 0 && addresses.join(", ")],
    ["Tenant", job.tenant],
    ["Event id", job.eventId != null && h("code", null, job.eventId)],
    ["Job", h("code", null, job.id)],
  ];
}

/**
 * The buttons of one mail. The server refuses them once the mail is no longer as it is shown.
 * @param {Job} mail
 */
export function jobActions(mail) {
  const { id, revision, state, dueAt, expiresAt, hasData } = mail;
  const isPointless = { run_now: hasPassed(dueAt), send_again: !hasData || (expiresAt != null && hasPassed(expiresAt)) };
  const fitting = REPAIRS_BY_STATE[state]?.filter((repair) => !Reflect.get(isPointless, repair));
  return actions(fitting?.map((repair) =>
    button(labelOf(repair, state), { id, revision }, async (action) => {
      const isRetry = repair === "send_again" && state === "failed";
      if (!isRetry && !(await action.confirm(question(repair, state, "this mail", describeJob(mail))))) return null;
      const job = repair === "cancel" || repair === "run_now"
        ? await change(`mail/${repair}`, { id, revision })
        : await change("mail/resolve", { id, revision, resolution: repair });
      return `The mail is now ${job.state}.`;
    })));
}

/**
 * Each counts, asks, and changes no more than were counted.
 * @param {string} state That of the list on the screen.
 */
export function bulkJobButtons(state) {
  return (REPAIRS_BY_STATE[state] ?? []).map((repair) =>
    button(`${labelOf(repair, state)}…`, { state }, async (action) => {
      const select = readFilter();
      const { changed: count, until } = await dryRun("mail/repair", { action: repair, select });
      await action.show(href("mail", select));
      if (count === 0) return `“${REPAIRS[repair].label}” applies to no mail that matches.`;
      const subject = describeFilter(JOB_FIELDS, select, "tenant");
      if (!(await action.confirm(question(repair, select.state, plural(count, "mail"), subject)))) return null;
      const { changed, skipped } = await change("mail/repair", { action: repair, select: { ...select, until }, atMost: count });
      return `Changed ${plural(changed, "mail")}` + (skipped > 0 ? `, and left ${plural(skipped, "other")} alone.` : ".");
    }));
}
