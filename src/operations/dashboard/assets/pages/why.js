// What holds up a key.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { intakeNotes } from "../intake.js";
import { body, card, link, obstacle } from "../parts.js";
import { resumeButtons, tenantPauseButton } from "../pauses.js";
import { stats } from "../stats.js";
import { deliveryTable } from "./deliveries.js";
import { eventTable } from "./events.js";
import { jobSummary, purgedMailCard } from "./mail.js";
import { timerTable } from "./timers.js";

/** @import { Fields, KeyStanding } from "../types.js" */

/**
 * The buttons for those pauses of a subscriber that stop this key.
 * @param {KeyStanding} standing
 */
async function resumeActions({ id, head }) {
  const [{ paused, pausedTypes }] = (await get("stats", { subscriber: id })).subscribers;
  return actions(resumeButtons({ id, paused, pausedTypes: pausedTypes.filter((type) => type === head?.type) }));
}

/**
 * @param {KeyStanding} standing
 * @param {string} asked The key or the id that was searched for.
 */
async function subscriberCard(standing, asked) {
  const { id, head, deadLetters } = standing;
  const resumeTenant = head?.tenant && actions(tenantPauseButton({ subscriber: id, tenant: head.tenant, paused: true }));
  const obstacles = await Promise.all(standing.obstacles.map(async (it) =>
    obstacle(it, it.kind === "paused" && (await resumeActions(standing)), it.kind === "tenant_paused" && resumeTenant)));
  return card(standing.key === asked ? id : `${id}, key ${standing.key}`, null, head && body(obstacles), deliveryTable(head ? [head, ...deadLetters] : deadLetters));
}

/** @param {Fields} fields */
export async function whyPage(fields) {
  const { key, found, subscribers, intake, timers, mail, purgedMail, events } = await get("why", fields);
  const troubled = subscribers.filter((it) => it.head || it.deadLetters.length > 0);
  if (found == null && !troubled.length) {
    return [
      h("h1", null, "Nothing is known as ", h("bdi", null, key)),
      h("p", null, "No retained event has this key, and no event, correlation or mail has this id. Check its spelling, or it may have been purged."),
    ];
  }
  const all = { key: { key }, correlation: { correlation: key }, event: null, mail: null }[found ?? "key"];
  return [
    h("h1", null, { key: "Key ", correlation: "Correlation ", event: "Event ", mail: "Mail " }[found ?? "key"], h("bdi", null, key)),
    intakeNotes(intake, 0),
    await Promise.all(troubled.map((it) => subscriberCard(it, key))),
    !troubled.length && subscribers.length > 0 && h("p", { class: "faint" }, "No subscriber has anything of this key waiting or dead."),
    timers.length > 0 && card("Its timers", found === "key" && link("timers", { key }, "All"), timerTable(timers)),
    mail.length > 0 && card("Its mail", null, body(mail.map(jobSummary))),
    purgedMailCard(purgedMail),
    stats.mail && mail.length + purgedMail.length === 0 && h("p", { class: "faint" }, "It has no retained mail. Mail that was purged shows only while an audit trail is kept."),
    card("Its latest events", all && link("events", all, "All"), eventTable(events)),
  ];
}
