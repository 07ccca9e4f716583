// What waits in the intake, and what has been set aside there.

import { h } from "./dom.js";
import { plural, span } from "./format.js";
import { alarm, facts } from "./parts.js";

/** @import { Intake } from "./types.js" */

/**
 * @param {Intake} intake
 * @param {number} patience The seconds of waiting that are not worth a word.
 */
export function intakeNotes({ waiting, oldestSeconds, setAside, examples }, patience) {
  return [
    oldestSeconds != null && oldestSeconds >= patience && h("div", { class: "obstacle" },
      h("strong", null, `Waiting in the intake: ${plural(waiting, "document")}, the oldest for ${span(oldestSeconds)}.`),
      h("p", null, "Any running worker adopts them.")),
    setAside > 0 && alarm(
      `Set aside in the intake: ${plural(setAside, "document")}.`,
      "Repair each one and unset its ", h("code", null, "setAside"), ", or delete it.",
      facts(examples.slice(0, 3).map(({ id, reason }) => [id, reason]))),
  ];
}
