// The mail queue, its jobs in a list, and one job.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { filterForm, JOB_FIELDS } from "../filters.js";
import { fromNow, given, plural } from "../format.js";
import { bulkJobActions, jobActions } from "../mail-repairs.js";
import { alarm, body, brief, card, chip, chips, code, countLink, eventLink, facts, failure, faint, fullFailure, keyLink, lag, link, obstacle, obstacleOf, paged, table, when, workersChip } from "../parts.js";
import { mailPauseButtons, mailResumeButton } from "../pauses.js";
import { capped, mailQueues, stats } from "../stats.js";

/** @import { Child } from "../dom.js" */
/** @import { AuditEntry, ExplainedJob, Fields, Job, MailQueue, PurgedJob } from "../types.js" */

/** @param {Job} job */
const jobLink = (job) => link("job", { id: job.id }, brief(job.id));

/**
 * Its state, with what "accepted" alone would hide.
 * @param {Job & { audit?: AuditEntry[] }} job
 */
function stateChips({ state, recipients, provider, audit }) {
  const rejected = state === "accepted" ? recipients.filter((it) => it.state === "rejected").length : 0;
  const isDecided = audit?.at(-1)?.byOperator || (state === "accepted" && provider == null);
  return [
    rejected > 0 ? chip(`accepted, but ${rejected} of ${recipients.length} rejected`, "warn") : chip(state),
    isDecided && chip("decided by an operator", "warn"),
  ];
}

/** @param {Job} job */
function gist({ sealed, subject, template, recipients }) {
  const first = recipients[0]?.address;
  if (first == null) return faint(sealed ? "sealed" : "content dropped");
  return h("span", null, subject ?? template, faint(" to ", first, recipients.length > 1 && ` and ${recipients.length - 1} more`));
}

/** @param {ExplainedJob} job */
export const jobSummary = (job) => [
  chips(stateChips(job), jobLink(job), gist(job)),
  job.obstacles.map((it) => obstacle(it, it.pause && actions(mailResumeButton(job.queue, it.pause)))),
  job.obstacles.every((it) => !it.detail) && fullFailure(job.failure),
  jobActions(job),
];

/** @param {AuditEntry[]} entries */
const trailTable = (entries) => table(entries, [
  ["When", (it) => it.at],
  ["Stage", (it) => chips(chip(it.stage), it.byOperator && "decided by an operator")],
  ["Attempt", (it) => it.attempt, "number"],
  ["Failure", (it) => failure(it.failure)],
], "No audit trail is kept.");

/** @param {PurgedJob[]} jobs */
export const purgedMailCard = (jobs) => jobs.length > 0 && card("Purged mail", faint("as its audit trail tells it"),
  jobs.map(({ id, audit }) => [body(brief(id)), trailTable(audit)]));

/** @type {(of: MailQueue, state: string, count: number, kind?: string) => Child} */
const stateLink = ({ queue }, state, count, kind) => countLink("mail", { state, queue: stats.otherMail.length > 0 ? queue : null }, count, kind);

/** @param {MailQueue} mail */
export function mailAlarms({ queue, outages, transportDown, waits, workers, due }) {
  const owner = `Mail queue ${queue}`;
  const down = outages.map(({ transport, since, failure: cause }) => alarm(
    [`${owner}: `, outages.length === 1 && transportDown ? "The mail transport" : `Mail transport ${transport + 1}`, " went down ", when(since), "."],
    chip(cause.code, "bad"), " ", code(cause.message), h("br", null),
    transportDown ? "Mail waits with no attempt spent, and goes out by itself once this is fixed." : "Mail still goes out another way."));
  return [
    down,
    workers === 0 && due > 0 && alarm(`${owner}: no worker runs, with ${plural(due, "mail")} due.`, "Start a mail worker for this queue."),
    waits.filter((it) => !(transportDown && it.kind === "mail_transport_down")).map((it) => obstacleOf(owner, it)),
  ];
}

/** @param {MailQueue} mail */
function queueChips({ queue, workers, transportDown, pauses }) {
  return chips(
    queue,
    workersChip(workers),
    transportDown && chip("transport down", "bad"),
    pauses.map(({ tenant, since }) => chip([tenant, "paused", since && fromNow(since)].filter(Boolean).join(" "), "warn")));
}

export function queuesCard() {
  return stats.mail && card("Mail", null, table(mailQueues().map((it) => ({ ...it, id: it.queue })), [
    ["Queue", queueChips],
    ["Lag", lag, "number"],
    ["Due", (it) => stateLink(it, "queued", it.due), "number"],
    ["Delayed", (it) => stateLink(it, "queued", it.delayed), "number"],
    ["Running", (it) => capped(it.running), "number"],
    ["Accepted", (it) => stateLink(it, "accepted", it.accepted), "number"],
    ["Failed", (it) => stateLink(it, "failed", it.failed, "bad"), "number"],
    ["Unknown", (it) => stateLink(it, "delivery_unknown", it.deliveryUnknown, "warn"), "number"],
    ["", (it) => actions(mailPauseButtons(it))],
  ]));
}

/**
 * Without a filter the list is of the mail that most needs a person.
 * @param {Fields} fields
 * @returns {Fields}
 */
function withDefaults(fields) {
  const queues = mailQueues().filter((it) => !fields.queue || it.queue === fields.queue);
  const first = queues.find((it) => it.deliveryUnknown > 0) ?? queues.find((it) => it.failed > 0) ?? queues.at(0);
  const queue = stats.otherMail.length > 0 ? first?.queue : null;
  return { ...given({ state: first?.deliveryUnknown ? "delivery_unknown" : "failed", queue }), ...fields };
}

/** @param {Fields} fields */
export function mailForm(fields) {
  const filter = withDefaults(fields);
  const choices = mailQueues().map((it) => it.queue);
  const shown = JOB_FIELDS.flatMap((it) => (it.name !== "queue" ? it : filter.queue ? { ...it, choices } : []));
  return filterForm("mail", shown, filter);
}

/** @param {Fields} fields */
export async function mailPage(fields) {
  const filter = withDefaults(fields);
  const { state } = filter;
  const page = await get("mail/jobs", filter);
  const list = card("Jobs", page.items.length > 0 && bulkJobActions(state), table(page.items, [
    ["Mail", (it) => [gist(it), h("br", null), jobLink(it)]],
    ["State", (it) => chips(stateChips(it))],
    ["Key or event", (it) => (it.key != null ? keyLink(it.key) : it.eventId != null && eventLink(it.eventId))],
    ["Tenant", (it) => it.tenant],
    [["queued", "sending"].includes(state) ? "Due" : "Ended", (it) => when(it.finishedAt ?? it.dueAt)],
    ["Failure", (it) => failure(it.failure)],
    ["", jobActions],
  ], `No ${state} job matches.`));
  return [mailQueues().map(mailAlarms), queuesCard(), mailForm(filter), paged("mail", filter, page, list)];
}

/** @param {Fields} fields */
export async function jobPage({ id }) {
  const job = await get("mail/job", { id });
  const recipients = job.recipients.map(({ address, state }) =>
    h("p", null, address ?? faint(job.sealed ? "sealed" : "address dropped"), " ", chip(state)));
  return [
    card("Mail", null, body(jobSummary(job), facts([
      ["Event", job.eventId != null && [eventLink(job.eventId), faint(` through ${job.subscriber}`)]],
      ["Queue", job.queue],
      ["Tenant", job.tenant],
      ["Recipients", recipients],
      ["Enqueued", job.enqueuedAt],
      ["Attempts", job.attempts],
      ["Provider", job.provider && [job.provider, " ", job.providerId]],
    ]))),
    card("Audit trail", null, trailTable(job.audit)),
  ];
}
