// What holds up a key.

import { actions } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { intakeNotes } from "../intake.js";
import { body, card, chip, link, notes, obstacle, obstacleOf } from "../parts.js";
import { resumeButtons, tenantPauseButton } from "../pauses.js";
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
  const title = standing.key === asked ? id : `${id}, ${standing.key == null ? `event ${(head ?? deadLetters[0]).eventId}` : `key ${standing.key}`}`;
  return card(title, standing.removed && chip("removed", "warn"), head && body(obstacles), deliveryTable(head ? [head, ...deadLetters] : deadLetters));
}

/** @param {Fields} fields */
export async function whyPage(fields) {
  const answer = await get("why", fields);
  const { key, found, hasBus, mailQueue, subscribers, intake, timers, schedules, mail, purgedMail, events } = answer;
  const troubled = subscribers.filter((it) => it.head || it.deadLetters.length > 0);
  if (found == null) {
    return [
      h("h1", null, "Nothing is known as ", h("bdi", null, key)),
      h("p", null,
        hasBus ? "No retained event has this key, this id or this correlation id. " : "There is no bus here. ",
        mailQueue == null ? "This dashboard has no mail to search. " : "No mail has this id or this correlation id. ",
        "Check its spelling, or it may have been purged."),
      notes(answer),
    ];
  }
  const all = { key: { key }, correlation: { correlation: key }, event: null, mail: null }[found];
  return [
    h("h1", null, { key: "Key ", correlation: "Correlation ", event: "Event ", mail: "Mail " }[found], h("bdi", null, key)),
    intakeNotes(intake, 0),
    intake.obstacles.map((it) => obstacleOf("The intake", it)),
    [...timers, ...schedules].map(({ name, obstacles }) => obstacles.map((it) => obstacleOf(name, it))),
    await Promise.all(troubled.map((it) => subscriberCard(it, key))),
    !troubled.length && subscribers.length > 0 && h("p", { class: "faint" }, "No subscriber has anything of it waiting or dead."),
    timers.length > 0 && card("Its timers", found === "key" && link("timers", { key }, "All"), timerTable(timers)),
    schedules.map(({ name }) => h("p", null, "It is the key of the schedule ", link("schedules", {}, name), ".")),
    mail.length > 0 && card("Its mail", null, body(mail.map(jobSummary))),
    purgedMailCard(purgedMail),
    mailQueue != null && mail.length + purgedMail.length === 0 && h("p", { class: "faint" }, "No retained mail was found for it. Mail that was purged shows only while an audit trail is kept."),
    notes(answer),
    hasBus && card("Its latest events", all && link("events", all, "All"), eventTable(events)),
  ];
}
