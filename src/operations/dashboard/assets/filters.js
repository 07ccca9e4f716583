// What each list can be filtered by, and the form above it.

import { $, h } from "./dom.js";
import { given, href } from "./format.js";
import { code } from "./parts.js";

/** @import { Fact } from "./parts.js" */
/** @import { Fields } from "./types.js" */

/** @typedef {{ name: string, label: string, hint?: string, choices?: string[], isRequired?: boolean }} FilterField */

/** @type {FilterField[]} */
const TIME_FIELDS = [
  { name: "since", label: "Since", hint: "Since (UTC), or 2h" },
  { name: "until", label: "Until", hint: "Until (UTC)" },
];

/** @type {FilterField[]} */
export const DELIVERY_FIELDS = [
  { name: "subscriber", label: "Subscriber" },
  { name: "state", label: "State", choices: ["pending", "running", "held", "completed", "cancelled", "dead"] },
  { name: "key", label: "Key" },
  { name: "tenant", label: "Tenant" },
  { name: "event", label: "Event id" },
  { name: "type", label: "Event type" },
  { name: "code", label: "Failure code" },
  ...TIME_FIELDS,
];

/** @type {FilterField[]} */
export const EVENT_FIELDS = [
  { name: "key", label: "Key" },
  { name: "tenant", label: "Tenant" },
  { name: "type", label: "Event type" },
  { name: "causedBy", label: "Caused by event" },
  { name: "correlation", label: "Correlation id" },
  ...TIME_FIELDS,
];

/** @type {FilterField[]} */
export const JOB_FIELDS = [
  { name: "state", label: "State", isRequired: true, choices: ["queued", "sending", "delivery_unknown", "failed", "accepted", "cancelled"] },
  { name: "queue", label: "Queue", isRequired: true },
  { name: "tenant", label: "Tenant" },
  { name: "code", label: "Failure code" },
  ...TIME_FIELDS,
];

/**
 * It is given no `value`, which Preact would restore at every drawing, over what was typed or chosen.
 * @param {FilterField} field
 * @param {string} initial
 */
function control({ name, label, hint, choices, isRequired }, initial) {
  const common = { key: name, name, "aria-label": label };
  if (!choices) return h("input", { ...common, defaultValue: withZone(name, initial), placeholder: hint ?? label });
  const options = [...new Set([...(isRequired ? [] : [""]), ...choices, initial])].map((choice) =>
    h("option", { key: choice, value: choice, selected: choice === initial }, choice || `Every ${label.toLowerCase()}`));
  return h("select", common, options);
}

/**
 * Adds the zone that the server takes a time without one to be in.
 * @param {string} name The field's.
 * @param {string} text
 */
function withZone(name, text) {
  const isTime = TIME_FIELDS.some((field) => field.name === name);
  return isTime && /^\s*\d{4}-\d\d-\d\d[ T][\d:.]+\s*$/i.test(text) ? `${text.trim()} UTC` : text;
}

/** The filter that the form on the screen shows at this moment, whether or not it has been applied. */
export function readFilter() {
  const form = $("main form");
  const chosen = [...form.querySelectorAll("select")].map(({ name, value }) => [name, value]);
  const typed = [...form.querySelectorAll("input")].map(({ name, value, defaultValue }) => {
    // An input drops line breaks, which would turn a key that has one into another key.
    const isUntouched = value === defaultValue.replace(/[\r\n]/g, "");
    return [name, isUntouched ? defaultValue : withZone(name, value.trim())];
  });
  return given(Object.fromEntries([...chosen, ...typed]));
}

/**
 * What was typed into it stays until another filter is applied.
 * @param {string} page
 * @param {FilterField[]} fields
 * @param {Fields} values
 */
export function filterForm(page, fields, values) {
  const key = JSON.stringify(values, fields.map(({ name }) => name));
  return h("form", { key, class: "filters", onSubmit: () => (location.hash = href(page, readFilter())) },
    fields.map((field) => control(field, values[field.name] ?? "")),
    h("button", { class: "primary", name: "filter" }, "Filter"));
}

/**
 * A filter in words, for a question.
 * @param {FilterField[]} fields
 * @param {Fields} values
 * @param {string} owner The field that says whose work it is. Leaving that out is worth a mention.
 * @returns {Fact[]}
 */
export function describeFilter(fields, values, owner) {
  return fields.map(({ name, label }) => {
    if (name in values) return [label, code(values[name])];
    return [label, name === owner && h("strong", null, `every ${owner}`)];
  });
}
