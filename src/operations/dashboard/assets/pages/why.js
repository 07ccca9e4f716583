// What holds up a key.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { intakeNotes } from "../intake.js";
import { body, card, link, obstacle } from "../parts.js";
import { resumeButtons, tenantPauseButton } from "../pauses.js";
import { deliveryTable } from "./deliveries.js";
import { eventTable } from "./events.js";
import { jobSummary } from "./mail.js";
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

/** @param {KeyStanding} standing */
async function subscriberCard(standing) {
  const { id, head, deadLetters } = standing;
  const resumeTenant = head?.tenant && actions(tenantPauseButton({ subscriber: id, tenant: head.tenant, paused: true }));
  const obstacles = await Promise.all(standing.obstacles.map(async (it) =>
    obstacle(it, it.kind === "paused" && (await resumeActions(standing)), it.kind === "tenant_paused" && resumeTenant)));
  return card(id, null, head && body(obstacles), deliveryTable(head ? [head, ...deadLetters] : deadLetters));
}

/** @param {Fields} fields */
export async function whyPage(fields) {
  const { key, subscribers, intake, timers, mail, events } = await get("why", fields);
  const troubled = subscribers.filter((it) => it.head || it.deadLetters.length > 0);
  return [
    h("h1", null, "Key ", h("bdi", null, key)),
    intakeNotes(intake, 0),
    await Promise.all(troubled.map(subscriberCard)),
    !troubled.length && h("p", { class: "faint" }, "No subscriber has anything of this key waiting or dead."),
    timers.length > 0 && card("Its timers", link("timers", { key }, "All"), timerTable(timers)),
    mail.length > 0 && card("Its mail", null, body(mail.map(jobSummary))),
    card("Its latest events", link("events", { key }, "All"), eventTable(events)),
  ];
}
