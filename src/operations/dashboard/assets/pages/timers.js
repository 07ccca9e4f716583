// Timers that have not fired, and schedules.

import { actions, button } from "../actions.js";
import { change, get } from "../api.js";
import { h } from "../dom.js";
import { span } from "../format.js";
import { brief, card, chip, faint, keyLink, pager, table, when } from "../parts.js";

/** @import { Fields, Schedule, Timer } from "../types.js" */

/** @param {Timer} timer */
function timerActions({ name, key, type, dueAt }) {
  const which = { name, key, dueAt };
  /** @type {import("../parts.js").Fact[]} */
  const subject = [["Timer", name], ["Key", brief(key)], ["Event", type], ["Due", when(dueAt)]];
  return actions(
    button("Fire", which, async (action) => {
      const consequence = "Its event is published now, whatever the timer waits for. That cannot be undone.";
      if (!(await action.confirm({ deed: "Fire this timer", subject, consequence }))) return null;
      await change("timer/fire", which);
      return `Fired ${name}.`;
    }),
    button("Cancel", which, async (action) => {
      const consequence = "Its event will not be published. That cannot be undone.";
      if (!(await action.confirm({ deed: "Cancel this timer", subject, consequence, isDangerous: true }))) return null;
      const { outcome } = await change("timer/cancel", which);
      return outcome === "cancelled" ? `Cancelled ${name}.` : `${name} had fired, and a subscriber has started its event.`;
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
  return [pager("timers", fields, page), card("Timers", null, timerTable(page.items)), pager("timers", fields, page)];
}

/** @param {Schedule} schedule */
function scheduleActions({ name, type, paused }) {
  return actions(
    button(paused ? "Resume" : "Pause", { name }, async () => {
      await change("schedule", { name, action: paused ? "resume" : "pause" });
      return `${paused ? "Resumed" : "Paused"} ${name}.`;
    }),
    button("Run now", { name }, async (action) => {
      const consequence = "One further tick is published now. The next one comes as planned.";
      const isConfirmed = await action.confirm({ deed: "Run this schedule now", subject: [["Schedule", name], ["Event", type]], consequence });
      if (!isConfirmed) return null;
      await change("schedule", { name, action: "run_now" });
      return `Published a tick of ${name}.`;
    }));
}

/** @param {Fields} fields */
export async function schedulesPage(fields) {
  const page = await get("schedules", fields);
  const schedules = table(page.items, [
    ["Schedule", (it) => it.name],
    ["Ticks", (it) => (it.everySeconds == null ? [h("code", null, it.cron), " ", faint(it.zone)] : `every ${span(it.everySeconds)}`)],
    ["Event", (it) => it.type],
    ["Key", (it) => keyLink(it.key)],
    ["Last tick", (it) => (it.lastTick ? when(it.lastTick) : faint("–"))],
    ["Next tick", (it) => (it.nextTick ? when(it.nextTick) : chip("paused", "warn"))],
    ["", scheduleActions],
  ], "There is no schedule.");
  return [pager("schedules", fields, page), card("Schedules", null, schedules), pager("schedules", fields, page)];
}
