// Deciding about mail.

import { actions, button } from "./actions.js";
import { change } from "./api.js";
import { h } from "./dom.js";

/** @import { Fact } from "./parts.js" */
/** @import { Job } from "./types.js" */

const RESOLUTIONS = {
  send_again: {
    label: "Send again",
    deed: "Send this mail again",
    consequence: "It may have gone out already, and would then arrive twice. This is final.",
  },
  accepted: {
    label: "It went out",
    deed: "Record this mail as sent",
    consequence: "The recipients in doubt will not be sent it again. This is final.",
  },
  failed: {
    label: "It did not go out",
    deed: "Record this mail as failed",
    consequence: "Nothing is sent now. A failed mail can be sent again for as long as its data is kept.",
  },
};

/** @type {Record<string, (keyof typeof RESOLUTIONS)[] | undefined>} */
const RESOLUTIONS_BY_STATE = { failed: ["send_again"], delivery_unknown: ["send_again", "accepted", "failed"] };

/**
 * @param {Job} job
 * @returns {Fact[]}
 */
function describe(job) {
  const addresses = job.recipients.flatMap(({ address }) => address ?? []);
  return [
    ["Subject", job.subject],
    ["Template", job.template],
    ["To", addresses.length > 0 && addresses.join(", ")],
    ["Tenant", job.tenant],
    ["Event id", job.eventId != null && h("code", null, job.eventId)],
    ["Job", h("code", null, job.id)],
  ];
}

/**
 * The buttons of one mail. The server refuses them once the mail is no longer as it is shown.
 * @param {Job} job
 */
export function jobActions(job) {
  const seen = { id: job.id, revision: job.revision };
  return actions(RESOLUTIONS_BY_STATE[job.state]?.map((resolution) => {
    const { label, deed, consequence } = RESOLUTIONS[resolution];
    return button(label, seen, async (action) => {
      const question = { deed, subject: describe(job), consequence, isDangerous: resolution !== "failed" };
      if (job.state === "delivery_unknown" && !(await action.confirm(question))) return null;
      const { state } = await change("mail/resolve", { ...seen, resolution });
      return `The mail is now ${state}.`;
    });
  }));
}
