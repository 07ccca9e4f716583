// The form above a list.

import { h } from "./dom.js";
import { given, href } from "./format.js";

/** @import { Fact } from "./parts.js" */
/** @import { Fields } from "./types.js" */

/** @typedef {{ name: string, label: string, hint?: string, choices?: string[], isRequired?: boolean }} FilterField */

/** @type {FilterField[]} */
export const TIME_FIELDS = [
  { name: "since", label: "Since", hint: "Since, say 2h" },
  { name: "until", label: "Until" },
];

/**
 * @param {FilterField} field
 * @param {string} value
 */
function control({ name, label, hint, choices, isRequired }, value) {
  if (!choices) return h("input", { name, value, placeholder: hint ?? label, "aria-label": label });
  const options = [...new Set([...(isRequired ? [] : [""]), ...choices, value])].map((choice) =>
    h("option", { value: choice, selected: choice === value }, choice || `Every ${label.toLowerCase()}`));
  return h("select", { name, "aria-label": label }, options);
}

/**
 * @param {string} page
 * @param {FilterField[]} fields
 * @param {Fields} values
 * @returns {{ form: HTMLFormElement, read: () => Fields }} `read` gives what the form shows at that moment.
 */
export function filterForm(page, fields, values) {
  const controls = fields.map((field) => control(field, values[field.name] ?? ""));
  // An input drops line breaks, which would turn a key that has one into another key.
  const shownAtFirst = controls.map((it) => it.value);
  const read = () => given(Object.fromEntries(
    controls.map(({ name, value }, at) => [name, value === shownAtFirst[at] ? values[name] : value])));

  const form = h("form", { class: "filters" }, controls, h("button", { class: "primary" }, "Filter"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = href(page, read());
  });
  return { form, read };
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
    if (name in values) return [label, h("code", null, values[name])];
    return [label, name === owner && h("strong", null, `every ${owner}`)];
  });
}
