// The first page: what needs a person, then throughput, lag, subscribers and mail.

import { actions } from "../actions.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { counted, fromNow, href, rounded, span } from "../format.js";
import { intakeNotes } from "../intake.js";
import { alarm, brief, card, chip, chips, countLink, faint, lag, link, obstacleOf, table, workersChip } from "../parts.js";
import { subscriberPauseButtons, tenantPauseButton } from "../pauses.js";
import { capped, history, mailQueues, stats } from "../stats.js";
import { mailAlarms, queuesCard } from "./mail.js";

/** @import { Child } from "../dom.js" */
/** @import { Stats, Subscriber } from "../types.js" */

/** @typedef {"pending" | "running" | "held" | "dead" | "completed"} Count */

/** @param {Subscriber} subscriber */
function alarms({ id, held, programs, waits }) {
  return [
    held > 0 && alarm(
      `${id}: ${held === 1 ? "1 dead letter holds its key" : `${capped(held)} dead letters hold their keys`}.`,
      "Later events of a held key wait. Fix the cause and requeue the dead letter, or bury it to let the key go on without it. ",
      link("deliveries", { subscriber: id, state: "held" }, "Show what is held")),
    programs.length > 1 && alarm(
      `${id}: ${programs.length} programs run this subscriber: ${programs.join(", ")}.`,
      "Each gets only a part of its events. If they are different services, give each a subscriber id of its own."),
    waits.filter((it) => it.kind !== "held").map((it) => obstacleOf(id, it)),
  ];
}

/** @param {Subscriber} it */
function status(it) {
  if (it.removed) return chip("removed, with dead letters", "warn");
  return chips(
    workersChip(it.workers),
    it.workers > 0
      ? it.unknownTypes.map((name) => chip(`no handler for ${name}`, "bad"))
      : it.servedAt && faint(`last served ${fromNow(it.servedAt)}`),
    it.retrying > 0 && link("deliveries", { subscriber: it.id, state: "pending" }, chip(`${capped(it.retrying)} retrying`, "bad")),
    it.held > 0 && chip("keys held", "bad"),
    it.programs.length > 1 && chip(`${it.programs.length} programs`, "bad"),
    it.paused && chip("paused", "warn"),
    it.pausedTypes.map((name) => chip(`${name} paused`, "warn")),
    it.rateLimit && chip(`limit ${it.rateLimit}`),
    it.tenantRateLimit && chip(`${it.tenantRateLimit} for each tenant`),
    it.awaitsReplay && chip("awaits replay", "warn"));
}

/** @type {(state: Count, kind?: string) => (it: Subscriber) => Child} */
const stateLink = (state, kind) => (it) => countLink("deliveries", { subscriber: it.id, state }, it[state], kind);

function subscribersCard() {
  return card("Subscribers", null, table(stats.subscribers, [
    ["Subscriber", (it) => link("deliveries", { subscriber: it.id }, it.id)],
    ["Status", status],
    ["Lag", lag, "number"],
    ["Pending", stateLink("pending"), "number"],
    ["Running", stateLink("running"), "number"],
    ["Held", stateLink("held", "bad"), "number"],
    ["Dead", stateLink("dead", "bad"), "number"],
    ["Completed", stateLink("completed"), "number"],
    ["", (it) => actions(subscriberPauseButtons(it))],
  ], "No subscriber has registered."));
}

function tenantsCard() {
  const tenants = stats.subscribers.flatMap(({ id, tenants }) => tenants.map((it) => ({ ...it, subscriber: id })));
  return tenants.length > 0 && card("Tenants", faint("the largest backlogs, pauses and own limits"), table(tenants, [
    ["Subscriber", (it) => it.subscriber],
    ["Tenant", ({ subscriber, tenant }) => link("deliveries", { subscriber, tenant, state: "pending" }, brief(tenant))],
    ["Status", (it) => chips(
      it.paused && chip(it.pausedUntil ? `paused, ends ${fromNow(it.pausedUntil)}` : "paused", "warn"),
      it.rateLimit && chip(`limit ${it.rateLimit}`))],
    ["Pending", (it) => counted(it.pending, it.partial), "number"],
    ["", (it) => actions(tenantPauseButton(it))],
  ]));
}

/** @param {Stats} sample */
const ratesOf = ({ subscribers }) => Object.fromEntries(subscribers.map((it) => [it.id, it.completedPerSecond]));

/** @param {Stats} sample */
function lagsOf(sample) {
  const queues = mailQueues(sample).map((it) => ({ ...it, id: sample.otherMail.length > 0 ? `mail queue ${it.queue}` : "mail queue" }));
  return Object.fromEntries([...sample.subscribers, ...queues].map((it) => [it.id, it.oldestDueSeconds ?? 0]));
}

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** @param {Count[]} states */
function total(...states) {
  const counts = stats.subscribers.flatMap((it) => states.map((state) => it[state]));
  return counted(sum(counts), counts.some((count) => count >= stats.countLimit));
}

/** @type {(name: string, value: string, address: string, kind?: string | false) => Child} */
const tile = (name, value, address, kind) =>
  h("a", { key: name, class: "card tile", href: address }, faint(name), h("strong", { class: kind || undefined }, value));

function tiles() {
  const { subscribers, intake, mail } = stats;
  const pending = href("deliveries", { state: "pending" });
  const troubledMail = sum(mailQueues().map((it) => it.failed + it.deliveryUnknown));
  return h("div", { class: "tiles" },
    intake && tile("Completed a second", rounded(sum(Object.values(ratesOf(stats)))), href("events")),
    intake && tile("Pending", total("pending"), pending),
    tile("Longest lag", span(Math.max(0, ...Object.values(lagsOf(stats)))), intake ? pending : href("mail", { state: "queued" })),
    intake && tile("Dead letters", total("dead", "held"), href("dead"), subscribers.some((it) => it.dead + it.held > 0) && "bad"),
    mail && tile("Mail to look at", capped(troubledMail), href("mail"), troubledMail > 0 && "warn"));
}

export function overviewPage() {
  // Every bus has an intake.
  const hasBus = stats.intake != null;
  if (!hasBus && !stats.mail) {
    return alarm("This database holds no bus and no mail yet.",
      "They show here as soon as they are set up. If they should be there already, check the database and the prefix.");
  }
  /** @param {typeof ratesOf} valuesOf */
  const series = (valuesOf) => history.map((sample) => ({ at: sample.at, values: valuesOf(sample.stats) }));
  return [
    mailQueues().map(mailAlarms),
    stats.subscribers.map(alarms),
    stats.timerWaits.map((it) => obstacleOf("Timers", it)),
    stats.intake && intakeNotes(stats.intake, 5),
    tiles(),
    h("div", { class: "pair" },
      hasBus && card("Throughput", faint("deliveries completed a second"), chart(series(ratesOf), rounded)),
      card("Lag", faint("age of the oldest due work"), chart(series(lagsOf), span))),
    hasBus ? subscribersCard() : h("p", { class: "faint" }, "This database holds mail, and no bus yet."),
    tenantsCard(),
    queuesCard(),
  ];
}
