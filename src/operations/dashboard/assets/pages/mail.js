// The mail queue, its jobs in a list, and one job.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { filterForm } from "../filters.js";
import { plural } from "../format.js";
import { bulkJobButtons, JOB_FIELDS, jobActions } from "../mail-repairs.js";
import { alarm, body, brief, card, chip, chips, eventLink, facts, failure, faint, fullFailure, lag, link, obstacle, pager, table, when } from "../parts.js";
import { mailPauseButtons } from "../pauses.js";
import { capped, stats } from "../stats.js";

/** @import { ExplainedJob, Fields, Job, MailQueue } from "../types.js" */

/** @param {Job} job */
const jobLink = (job) => link("job", { id: job.id }, brief(job.id));

/** @param {ExplainedJob} job */
export const jobSummary = (job) => [
  chips(chip(job.state), jobLink(job), job.sealed ? chip("sealed") : job.subject ?? job.template),
  job.obstacles.map((it) => obstacle(it)),
  job.obstacles.every((it) => !it.detail) && fullFailure(job.failure),
  jobActions(job),
];

/** @type {(state: string, count: number, kind?: string) => HTMLElement} */
const countLink = (state, count, kind) => link("mail", { state }, h("span", { class: count ? kind : "faint" }, capped(count)));

/** @param {MailQueue} mail */
export function mailAlarms({ outages, transportDown }) {
  return outages.map(({ transport, since, failure: cause }) => alarm(
    [outages.length === 1 && transportDown ? "The mail transport" : `Mail transport ${transport + 1}`, " went down ", when(since), "."],
    chip(cause.code, "bad"), " ", h("code", null, cause.message), h("br", null),
    transportDown ? "Mail waits with no attempt spent, and goes out by itself once this is fixed." : "Mail still goes out another way."));
}

/** @param {MailQueue} mail */
export function queueCard(mail) {
  const workers = mail.workers > 0 ? chip(plural(mail.workers, "worker"), "good") : chip("no worker", "bad");
  const pauses = mail.pauses.map(({ tenant }) => chip(tenant == null ? "paused" : `${tenant} paused`, "warn"));
  return card("Mail", null, table([mail], [
    ["Queue", (it) => chips(it.queue, workers, it.transportDown && chip("transport down", "bad"), pauses)],
    ["Lag", lag, "number"],
    ["Due", (it) => countLink("queued", it.due), "number"],
    ["Delayed", (it) => countLink("queued", it.delayed), "number"],
    ["Running", (it) => capped(it.running), "number"],
    ["Accepted", (it) => countLink("accepted", it.accepted), "number"],
    ["Failed", (it) => countLink("failed", it.failed, "bad"), "number"],
    ["Unknown", (it) => countLink("delivery_unknown", it.deliveryUnknown, "warn"), "number"],
    ["", (it) => actions(mailPauseButtons(it))],
  ]));
}

/** @param {Fields} fields */
export async function mailPage(fields) {
  const state = fields.state ?? (stats.mail?.deliveryUnknown ? "delivery_unknown" : "failed");
  const filter = { ...fields, state };
  const page = await get("mail/jobs", filter);
  const { form, read } = filterForm("mail", JOB_FIELDS, filter);
  const bulk = page.items.length > 0 ? bulkJobButtons(state, read) : [];
  return [
    stats.mail && [mailAlarms(stats.mail), queueCard(stats.mail)],
    form,
    card("Jobs", bulk.length > 0 && actions(faint("All that match:"), bulk), table(page.items, [
      ["Job", jobLink],
      ["Event", (it) => it.eventId != null && eventLink(it.eventId)],
      ["Tenant", (it) => it.tenant],
      [["queued", "sending"].includes(state) ? "Due" : "Ended", (it) => when(it.finishedAt ?? it.dueAt)],
      ["Failure", (it) => failure(it.failure)],
      ["", jobActions],
    ], `No ${state} job matches.`)),
    pager("mail", filter, page),
  ];
}

/** @param {Fields} fields */
export async function jobPage({ id }) {
  const job = await get("mail/job", { id });
  const recipients = job.recipients.map(({ address, state }) =>
    h("p", null, address ?? faint(job.sealed ? "sealed" : "address dropped"), " ", chip(state)));
  return [
    card("Mail", null, body(jobSummary(job), facts([
      ["Event", job.eventId != null && [eventLink(job.eventId), faint(` through ${job.subscriber}`)]],
      ["Tenant", job.tenant],
      ["Recipients", recipients],
      ["Enqueued", job.enqueuedAt],
      ["Attempts", job.attempts],
      ["Provider", job.provider && [job.provider, " ", job.providerId]],
    ]))),
    card("Audit trail", null, table(job.audit, [
      ["When", (it) => it.at],
      ["Stage", (it) => chips(chip(it.stage), it.byOperator && "decided by an operator")],
      ["Attempt", (it) => it.attempt, "number"],
      ["Failure", (it) => failure(it.failure)],
    ], "No audit trail is kept.")),
  ];
}
