// What waits in the intake, and what has been set aside there.

import { h } from "./dom.js";
import { plural, span } from "./format.js";
import { alarm, code, facts } from "./parts.js";

/** @import { Intake } from "./types.js" */

/**
 * @param {Intake} intake
 * @param {number} patience The seconds of waiting that are not worth a word.
 */
export function intakeNotes({ waiting, held, oldestSeconds, setAside, examples }, patience) {
  return [
    oldestSeconds != null && oldestSeconds >= patience && h("div", { class: "obstacle" },
      h("strong", null, `Waiting in the intake: ${plural(waiting, "document")}, the oldest for ${span(oldestSeconds)}.`),
      h("p", null, held > 0 ? `Of those, ${held} wait behind a document of their key that is set aside.` : "Any running worker adopts them, unless their key is held up.")),
    setAside > 0 && alarm(
      `Set aside in the intake: ${plural(setAside, "document")}.`,
      "Repair each one and run ", code("relaybus intake retry"), ", or run ", code("relaybus intake discard"), ".",
      facts(examples.slice(0, 3).map(({ id, reason }) => [id, reason]))),
  ];
}
