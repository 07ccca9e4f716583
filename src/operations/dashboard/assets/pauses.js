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
  return button(label, request, async () => {
    await change(route, request);
    return outcome;
  });
}

/** @param {Pick<Subscriber, "id" | "paused" | "pausedTypes">} subscriber */
export function resumeButtons({ id, paused, pausedTypes }) {
  const remaining = pausedTypes.length > 0 ? ` Still paused: ${pausedTypes.join(", ")}.` : "";
  return [
    pausedTypes.map((type) =>
      switchButton(`Resume ${type}`, "resume", { subscriber: id, type }, `Ended the pause of ${type} for ${id}.`)),
    paused && switchButton("Resume subscriber", "resume", { subscriber: id, keepTypePauses: true }, `Resumed ${id}.${remaining}`),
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

/** @param {{ tenant: string | null }} pause */
export function mailResumeButton({ tenant }) {
  return tenant == null
    ? switchButton("Resume queue", "mail/resume", {}, "Resumed the mail queue.")
    : switchButton(`Resume ${tenant}`, "mail/resume", { tenant }, `Ended the pause of ${tenant}.`);
}

/** @param {MailQueue} mail */
export function mailPauseButtons({ pauses }) {
  const isQueuePaused = pauses.some(({ tenant }) => tenant == null);
  return [pauses.map(mailResumeButton), !isQueuePaused && switchButton("Pause", "mail/pause", {}, "Paused the mail queue.")];
}
