// Small parts that every page is made of.

import { h } from "./dom.js";
import { fromNow, href, plural, span } from "./format.js";
import { capped } from "./stats.js";

/** @import { Child } from "./dom.js" */
/** @import { LooseFields } from "./format.js" */
/** @import { Failure, Fields, Obstacle, Page } from "./types.js" */

/** @type {Record<string, string | undefined>} */
const TONES = {
  completed: "good", accepted: "good",
  running: "s0", sending: "s0",
  held: "bad", dead: "bad", failed: "bad", rejected: "bad",
  delivery_unknown: "warn", unknown: "warn",
};

/** @param {string} state */
export const tone = (state) => TONES[state] ?? "faint";

/** @type {(page: string, fields: LooseFields, ...children: Child[]) => Child} */
export const link = (page, fields, ...children) => h("a", { href: href(page, fields) }, children);

/** @param {Child[]} children */
export const faint = (...children) => h("span", { class: "faint" }, children);

/** @param {Child} text */
export const code = (text) => h("code", null, text);

/** @param {string} text */
export const brief = (text) => h("code", { class: "brief", title: text }, text);

/** @param {string} id */
export const eventLink = (id) => link("event", { id }, brief(id));

/** @param {string | null} key */
export const keyLink = (key) => (key == null ? faint("–") : link("why", { key }, brief(key)));

/** @type {(page: string, fields: LooseFields, count: number, kind?: string) => Child} */
export const countLink = (page, fields, count, kind) => link(page, fields, h("span", { class: count ? kind : "faint" }, capped(count)));

/** @param {string} time */
export const when = (time) => h("time", { datetime: time, title: time }, fromNow(time));

/** @param {{ oldestDueSeconds: number | null }} queue */
export const lag = ({ oldestDueSeconds }) => (oldestDueSeconds == null ? faint("–") : span(oldestDueSeconds));

/** @param {string} text */
export const chip = (text, kind = tone(text)) => h("span", { class: `chip ${kind}` }, text);

/** @param {number} workers */
export const workersChip = (workers) => (workers > 0 ? chip(plural(workers, "worker"), "good") : chip("no worker", "bad"));

/** @param {Child[]} children */
export const chips = (...children) => h("div", { class: "chips" }, children);

/** @param {Failure | null | undefined} it */
export const failure = (it) => it && [chip(it.code, "bad"), " ", h("span", { class: "brief", title: it.message }, it.message)];

/** @param {Failure | null | undefined} it */
export const fullFailure = (it) => it && h("p", null, chip(it.code, "bad"), " ", code(it.message));

/** @type {(title: string, aside: Child, ...content: Child[]) => Child} */
export const card = (title, aside, ...content) =>
  h("section", { key: title, class: "card" }, h("div", { class: "head" }, h("h2", null, title), aside), content);

/** @param {Child[]} children */
export const body = (...children) => h("div", { class: "body" }, children);

/**
 * Something that needs a person, and what that person can do.
 * @type {(headline: Child, ...remedy: Child[]) => Child}
 */
export const alarm = (headline, ...remedy) =>
  h("div", { class: "obstacle alarm" }, h("strong", null, headline), h("p", null, remedy));

/** @type {(it: Obstacle, ...more: Child[]) => Child} */
export const obstacle = (it, ...more) =>
  h("div", { class: it.fault ? "obstacle alarm" : "obstacle" },
    h("strong", null, it.reason),
    h("p", null, it.remedy, " ", faint("Began ", when(it.since), it.until && [", ends ", when(it.until)], ".")),
    it.detail && h("p", null, code(it.detail)),
    more);

/**
 * An obstacle among those of other subscribers, queues or timers.
 * @type {(owner: string, it: Obstacle) => Child}
 */
export const obstacleOf = (owner, it) => obstacle({ ...it, reason: `${owner}: ${it.reason}` });

/** @param {{ notes?: string[] }} answer It says what it has left out. */
export const notes = (answer) => answer.notes?.map((note) => h("p", { class: "warn" }, note));

/** @typedef {[name: string, value: Child]} Fact */

/** @param {Fact[]} all Those without a value are left out. */
export function facts(all) {
  const known = all.filter(([, value]) => value != null && value !== false);
  return h("dl", null, known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

/**
 * What tells a row from the others of its table, whatever its numbers and states are.
 * @param {unknown} item
 */
const identityOf = (item) => Object(item).id ?? JSON.stringify(item, ["name", "subscriber", "eventId", "key", "tenant", "at"]);

/**
 * @template Item
 * @param {Item[]} items
 * @param {[heading: string, cell: (item: Item) => Child, kind?: string][]} columns
 */
export function table(items, columns, whenEmpty = "") {
  if (!items.length) return h("p", { class: "empty" }, whenEmpty);
  const head = h("tr", null, columns.map(([heading, , kind]) => h("th", { class: kind }, heading)));
  const rows = items.map((item) => h("tr", { key: identityOf(item) },
    columns.map(([heading, cell, kind]) => h("td", { class: kind, "data-label": heading }, cell(item)))));
  return h("div", { class: "scroll" }, h("table", null, h("thead", null, head), h("tbody", null, rows)));
}

/**
 * Puts the links to other pages after a list, and also before it, where the keyboard reaches them at once.
 * @param {string} name The page's.
 * @param {Fields} fields
 * @param {Page<unknown>} page
 * @param {Child} list
 */
export function paged(name, { after, ...filter }, page, list) {
  // The address of a link changes with each page, so `place.js` finds the focused one again by its `data-key`.
  const pager = (after != null || page.next != null) && h("div", { class: "actions" },
    after && h("a", { key: "first", "data-key": "first", href: href(name, filter) }, "← First page"),
    page.next && h("a", { key: "next", "data-key": "next", href: href(name, { ...filter, after: page.next }) }, "Next page →"));
  return [pager, list, pager];
}
