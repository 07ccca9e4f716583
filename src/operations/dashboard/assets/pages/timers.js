// Timers that have not fired, and schedules.

import { actions, button } from "../actions.js";
import { change, get } from "../api.js";
import { span } from "../format.js";
import { brief, card, chip, code, faint, keyLink, paged, table, when } from "../parts.js";

/** @import { Fields, Schedule, Timer } from "../types.js" */

/** @param {Timer} timer */
function timerActions({ name, key, type, dueAt }) {
  const which = { name, key, dueAt };
  /** @type {import("../parts.js").Fact[]} */
  const subject = [["Timer", name], ["Key", brief(key)], ["Event", type], ["Due", when(dueAt)]];
  return actions(
    button("Fire", which, {
      question: { deed: "Fire this timer", subject, consequence: "Its event is published now, whatever the timer waits for. That cannot be undone." },
      run: () => change("timer/fire", which).then(() => `Fired ${name}.`),
    }),
    button("Cancel", which, {
      question: { deed: "Cancel this timer", subject, consequence: "Its event will not be published. That cannot be undone.", isDangerous: true },
      async run() {
        const { outcome } = await change("timer/cancel", which);
        return outcome === "cancelled" ? `Cancelled ${name}.` : `${name} had fired, and a subscriber has started its event.`;
      },
    }));
}

/** @param {Timer[]} timers */
export const timerTable = (timers) => table(timers, [
  ["Timer", (it) => it.name],
  ["Key", (it) => keyLink(it.key)],
  ["Event", (it) => it.type],
  ["Due", (it) => when(it.dueAt)],
  ["Waits for", (it) => it.setBy ?? faint("–")],
  ["", timerActions],
], "No timer is set.");

/** @param {Fields} fields */
export async function timersPage(fields) {
  const page = await get("timers", fields);
  return paged("timers", fields, page, card("Timers", null, timerTable(page.items)));
}

/** @param {Schedule} schedule */
function scheduleActions({ name, type, paused }) {
  /** @type {(action: string, done: string) => () => Promise<string>} */
  const send = (action, done) => () => change("schedule", { name, action }).then(() => `${done} ${name}.`);
  const consequence = "One further tick is published now. The next one comes as planned.";
  return actions(
    paused ? button("Resume", { name }, { run: send("resume", "Resumed") }) : button("Pause", { name }, { run: send("pause", "Paused") }),
    button("Run now", { name }, {
      question: { deed: "Run this schedule now", subject: [["Schedule", name], ["Event", type]], consequence },
      run: send("run_now", "Published a tick of"),
    }));
}

/** @param {Fields} fields */
export async function schedulesPage(fields) {
  const page = await get("schedules", fields);
  const schedules = table(page.items, [
    ["Schedule", (it) => it.name],
    ["Ticks", (it) => (it.everySeconds == null ? [code(it.cron), " ", faint(it.zone)] : `every ${span(it.everySeconds)}`)],
    ["Event", (it) => it.type],
    ["Key", (it) => keyLink(it.key)],
    ["Last tick", (it) => (it.lastTick ? when(it.lastTick) : faint("–"))],
    ["Next tick", (it) => (it.nextTick ? when(it.nextTick) : chip("paused", "warn"))],
    ["", scheduleActions],
  ], "There is no schedule.");
  return paged("schedules", fields, page, card("Schedules", null, schedules));
}
