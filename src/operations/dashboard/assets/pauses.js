// Pausing and resuming. Each pause has a button of its own, which ends no other.

import { button } from "./actions.js";
import { change } from "./api.js";

/** @import { MailQueue, Subscriber } from "./types.js" */

/**
 * @param {string} label
 * @param {"pause" | "resume" | "mail/pause" | "mail/resume"} route
 * @param {object} request
 * @param {string} outcome
 */
function switchButton(label, route, request, outcome) {
  const run = async () => [outcome, ...((await change(route, request)).notes ?? [])].join(" ");
  return button(label, request, { run });
}

/** @param {Pick<Subscriber, "id" | "paused" | "pausedTypes">} subscriber */
export function resumeButtons({ id, paused, pausedTypes }) {
  return [
    pausedTypes.map((type) =>
      switchButton(`Resume ${type}`, "resume", { subscriber: id, type }, `Ended the pause of ${type} for ${id}.`)),
    paused && switchButton("Resume subscriber", "resume", { subscriber: id, keepTypePauses: true }, `Resumed ${id}.`),
  ];
}

/** @param {Subscriber} subscriber */
export function subscriberPauseButtons(subscriber) {
  const { id, paused } = subscriber;
  return [resumeButtons(subscriber), !paused && switchButton("Pause", "pause", { subscriber: id }, `Paused ${id}.`)];
}

/** @param {{ subscriber: string, tenant: string, paused: boolean }} of */
export function tenantPauseButton({ subscriber, tenant, paused }) {
  return paused
    ? switchButton("Resume tenant", "resume", { subscriber, tenant }, `Ended the pause of ${tenant} for ${subscriber}.`)
    : switchButton("Pause tenant", "pause", { subscriber, tenant }, `Paused ${tenant} for ${subscriber}.`);
}

/**
 * @param {string} queue
 * @param {{ tenant: string | null }} pause
 */
export function mailResumeButton(queue, { tenant }) {
  return tenant == null
    ? switchButton("Resume queue", "mail/resume", { queue }, "Resumed the mail queue.")
    : switchButton(`Resume ${tenant}`, "mail/resume", { queue, tenant }, `Ended the pause of ${tenant}.`);
}

/** @param {MailQueue} mail */
export function mailPauseButtons({ queue, pauses }) {
  const isQueuePaused = pauses.some(({ tenant }) => tenant == null);
  return [
    pauses.map((pause) => mailResumeButton(queue, pause)),
    !isQueuePaused && switchButton("Pause", "mail/pause", { queue }, "Paused the mail queue."),
  ];
}
