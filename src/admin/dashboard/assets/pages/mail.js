// The mail queue, its jobs in a list, and one job.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { jobActions } from "../mail-repairs.js";
import { body, brief, card, chip, chips, eventLink, facts, failure, faint, fullFailure, lag, link, obstacle, pager, table, when } from "../parts.js";
import { mailPauseButtons } from "../pauses.js";
import { capped, stats } from "../stats.js";

/** @import { ExplainedJob, Fields, Job, MailQueue } from "../types.js" */

/** @param {Job} job */
const jobLink = (job) => link("job", { id: job.id }, brief(job.id));

/** @param {ExplainedJob} job */
export const jobSummary = (job) => [
  chips(chip(job.state), jobLink(job), job.sealed ? chip("sealed") : job.subject ?? job.template),
  job.obstacles.map((it) => obstacle(it, fullFailure(job.failure), jobActions(job))),
];

/** @type {(state: string, count: number, kind?: string) => HTMLElement} */
const countLink = (state, count, kind) => link("mail", { state }, h("span", { class: count ? kind : "faint" }, capped(count)));

/** @param {MailQueue} mail */
export function queueCard(mail) {
  const pauses = mail.pauses.map(({ tenant }) => chip(tenant == null ? "paused" : `${tenant} paused`, "warn"));
  return card("Mail", null, table([mail], [
    ["Queue", (it) => chips(it.queue, pauses)],
    ["Lag", lag, "number"],
    ["Due", (it) => capped(it.due), "number"],
    ["Delayed", (it) => capped(it.delayed), "number"],
    ["Running", (it) => capped(it.running), "number"],
    ["Accepted", (it) => countLink("accepted", it.accepted), "number"],
    ["Failed", (it) => countLink("failed", it.failed, "bad"), "number"],
    ["Unknown", (it) => countLink("delivery_unknown", it.deliveryUnknown, "warn"), "number"],
    ["", (it) => actions(mailPauseButtons(it))],
  ]));
}

/** @param {Fields} fields */
export async function mailPage({ state = stats.mail?.deliveryUnknown ? "delivery_unknown" : "failed", after }) {
  const page = await get("mail/jobs", { state, after });
  const tabs = ["delivery_unknown", "failed", "accepted"].map((name) =>
    link("mail", { state: name }, chip(name, name === state ? "s0" : "faint")));
  return [
    stats.mail && queueCard(stats.mail),
    card("Jobs", chips(tabs), table(page.items, [
      ["Job", jobLink],
      ["Event", (it) => it.eventId != null && eventLink(it.eventId)],
      ["Ended", (it) => it.finishedAt && when(it.finishedAt)],
      ["Failure", (it) => failure(it.failure)],
      ["", jobActions],
    ], `No job is ${state}.`)),
    pager("mail", { state, after }, page),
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
      ["Stage", (it) => chip(it.stage)],
      ["Attempt", (it) => it.attempt, "number"],
      ["Failure", (it) => failure(it.failure)],
    ], "No audit trail is kept.")),
  ];
}
