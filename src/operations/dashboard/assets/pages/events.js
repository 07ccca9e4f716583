// Events in a list, and one event with its timeline.

import { get } from "../api.js";
import { deliveryActions } from "../delivery-repairs.js";
import { h } from "../dom.js";
import { EVENT_FIELDS, filterForm } from "../filters.js";
import { body, card, chip, chips, code, eventLink, facts, faint, fullFailure, keyLink, link, notes, paged, table, tone, when } from "../parts.js";
import { jobSummary, purgedMailCard } from "./mail.js";

/** @import { Child } from "../dom.js" */
/** @import { ExplainedJob, Delivery, Fields, FullEvent, ListedEvent } from "../types.js" */

/** @param {ListedEvent} event */
function deliveryChips({ deliveries }) {
  if (!deliveries.length) return faint("none");
  return chips(deliveries.map(({ subscriber, state }) => chip(`${subscriber}: ${state}`, tone(state))));
}

/** @param {ListedEvent[]} events */
export const eventTable = (events) => table(events, [
  ["Event", (it) => eventLink(it.id)],
  ["Type", (it) => it.type],
  ["Key", (it) => keyLink(it.key)],
  ["Published", (it) => when(it.publishedAt)],
  ["Deliveries", deliveryChips],
], "No retained event matches.");

/** @param {Fields} fields */
export const eventsForm = (fields) => filterForm("events", EVENT_FIELDS, fields);

/** @param {Fields} fields */
export async function eventsPage(fields) {
  const page = await get("events", fields);
  return [eventsForm(fields), paged("events", fields, page, card("Events, latest first", null, eventTable(page.items)))];
}

/**
 * A step of the timeline. One without a time has not ended, and comes last.
 * @param {string | null} at
 * @param {string} kind
 * @param {Child[]} content
 */
function step(at, kind, ...content) {
  return { order: at ? Date.parse(at) : Number.MAX_SAFE_INTEGER, item: h("li", { class: kind }, content) };
}

/** @param {Delivery} delivery */
function deliverySteps(delivery) {
  const { subscriber, state, finishedAt } = delivery;
  const failures = delivery.failures.map((it) =>
    step(it.at, "bad", h("p", null, h("strong", null, subscriber), " failed ", faint(when(it.at))), fullFailure(it)));
  const standing = chips(
    h("strong", null, subscriber),
    h("span", { "data-delivery": subscriber }, chip(state)),
    delivery.replayed && chip("replayed"),
    faint(finishedAt ? when(finishedAt) : state === "pending" && ["due ", when(delivery.dueAt)]),
    deliveryActions(delivery));
  return [...failures, step(finishedAt, tone(state), standing)];
}

/** @param {ExplainedJob} job */
function mailSteps(job) {
  const earlier = job.audit.slice(0, -1).map((it) =>
    step(it.at, "faint", h("p", null, `Mail ${it.stage}${it.byOperator ? " by an operator" : ""} `, faint(when(it.at))), fullFailure(it.failure)));
  const heading = h("p", null, h("strong", null, "Mail"), ` of ${job.subscriber} `, faint(when(job.finishedAt ?? job.enqueuedAt)));
  return [...earlier, step(job.finishedAt, tone(job.state), heading, jobSummary(job))];
}

/** @param {FullEvent} event */
function timeline(event) {
  const published = step(event.publishedAt, "s0", h("p", null, h("strong", null, "Published"), " ", faint(when(event.publishedAt))));
  const caused = event.caused.items.map((it) =>
    step(it.publishedAt, "s0", h("p", null, "Caused ", link("event", { id: it.id }, it.type), " ", faint(when(it.publishedAt)))));
  const later = [...event.deliveries.flatMap(deliverySteps), ...caused, ...event.mail.flatMap(mailSteps)];
  later.sort((a, b) => a.order - b.order);
  return h("ol", { class: "timeline" }, [published, ...later].map(({ item }) => item));
}

/** @param {Fields} fields */
export async function eventPage({ id }) {
  const event = await get("event", { id });
  // Laid out only if that changes no number and no order.
  const isFaithful = JSON.stringify(event.payload) === event.payloadJson;
  const payload = isFaithful ? JSON.stringify(event.payload, null, 2) : event.payloadJson;
  return [
    h("h1", null, event.type, " ", event.cancelled && chip("cancelled"), event.erased && chip("erased", "warn")),
    h("div", { class: "pair" },
      card("Timeline", event.caused.next && link("events", { causedBy: event.id }, "All that it caused"), body(timeline(event))),
      card("Event", null, body(facts([
        ["Id", code(event.id)],
        ["Key", event.key != null && [keyLink(event.key), faint(` #${event.sequence}`)]],
        ["Tenant", event.tenant != null && link("events", { tenant: event.tenant }, event.tenant)],
        ["Published", event.publishedAt],
        ["Delayed until", event.delayedUntil],
        ["Caused by", event.causationId != null && eventLink(event.causationId)],
        ["Correlation", link("events", { correlation: event.correlationId }, code(event.correlationId))],
        ["Trace", event.traceparent && code(event.traceparent)],
        ["Subjects", event.subjects.length > 0 && event.subjects.join(", ")],
        ...Object.entries(event.headers ?? {}),
        ["Payload", event.sealed ? faint("It is sealed, and this dashboard has not been given the key.") : h("pre", null, payload)],
      ])))),
    purgedMailCard(event.purgedMail),
    notes(event),
  ];
}
