// Showing the page that the address names, and keeping it current.

import { redrawWith } from "./actions.js";
import { askTime, hasToken, keepToken, messageOf, Refusal } from "./api.js";
import { noteDrawing, watchConnection } from "./connection.js";
import { $, Fragment, h, render } from "./dom.js";
import { href } from "./format.js";
import { deadLettersPage, deliveriesForm, deliveriesPage } from "./pages/deliveries.js";
import { eventPage, eventsForm, eventsPage } from "./pages/events.js";
import { jobPage, mailForm, mailPage } from "./pages/mail.js";
import { overviewPage } from "./pages/overview.js";
import { schedulesPage, timersPage } from "./pages/timers.js";
import { whyPage } from "./pages/why.js";
import { body, card, code } from "./parts.js";
import { keepingPlace } from "./place.js";
import { rearrange } from "./pointer.js";
import { history, readStats, stats } from "./stats.js";

/** @import { Child } from "./dom.js" */
/** @import { Fields } from "./types.js" */

const REFRESH_MS = 2000;

/**
 * @typedef {object} PageKind
 * @property {string} title
 * @property {(fields: Fields) => Child | Promise<Child>} draw
 * @property {(fields: Fields) => Child} [form] What is shown if the filter is refused.
 * @property {boolean} [isLive] It follows the store by itself. Any other stays put, and shows its age.
 * @property {boolean} [showsStats]
 */

/** @type {Record<string, PageKind>} */
const PAGES = {
  "": { title: "Overview", draw: overviewPage, isLive: true, showsStats: true },
  dead: { title: "Dead letters", draw: deadLettersPage, isLive: true },
  deliveries: { title: "Deliveries", draw: deliveriesPage, form: deliveriesForm },
  events: { title: "Events", draw: eventsPage, form: eventsForm },
  event: { title: "Event", draw: eventPage, isLive: true },
  why: { title: "Why", draw: whyPage, isLive: true },
  timers: { title: "Timers", draw: timersPage },
  schedules: { title: "Schedules", draw: schedulesPage, isLive: true },
  mail: { title: "Mail", draw: mailPage, form: mailForm, showsStats: true },
  job: { title: "Mail job", draw: jobPage, isLive: true },
};

/** Counts the calls of `show`, so that a slow one does not draw over a later one. */
let turns = 0;
/** @type {ReturnType<typeof setTimeout> | undefined} */
let refreshTimer;
/** @type {PageKind | undefined} */
let shown;

function signIn() {
  keepToken(/** @type {HTMLInputElement} */ ($("main input")).value.trim());
  show();
}

function signInCard() {
  const form = h("form", { class: "filters", onSubmit: signIn },
    h("input", { type: "password", pattern: " *[!-~]+ *", placeholder: "Token", "aria-label": "Token", required: true }),
    h("button", { class: "primary" }, "Sign in"));
  return card("This dashboard asks for its token", null, body(form,
    h("p", { class: "faint" }, "If ", code("relaybus dashboard"), " was given no token, open the link that it has printed.")));
}

/** Takes the token out of the link that the command prints, so that the address bar does not keep it. */
function takeToken() {
  const [, token] = location.hash.match(/^#token=([!-~]+)$/) ?? [];
  if (!token) return;
  keepToken(token);
  window.history.replaceState(null, "", href(""));
}

function currentAddress() {
  const [, name = "", query = ""] = location.hash.match(/^#\/([a-z]*)\??(.*)$/s) ?? [];
  return { name: Object.hasOwn(PAGES, name) ? name : "", fields: Object.fromEntries(new URLSearchParams(query)) };
}

/** @param {string} name The page's. */
function drawHeader(name) {
  $("#mail-link").hidden = !stats.mail;
  $("#read-only").hidden = !(history.length > 0 && stats.readOnly);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === href(name) ? "page" : null;
  }
}

/**
 * @param {PageKind} page
 * @param {Fields} fields
 * @returns {Promise<{ content: Child, problem: string, needsToken?: boolean, mayPass?: boolean }>}
 */
async function read(page, fields) {
  try {
    if (history.length === 0) await askTime();
    if (page.showsStats || history.length === 0) await readStats();
    return { content: await page.draw(fields), problem: "" };
  } catch (error) {
    const problem = messageOf(error);
    if (!(error instanceof Refusal)) return { content: page.form?.(fields), problem, mayPass: true };
    if (error.needsToken) return { content: signInCard(), problem: hasToken() ? problem : "", needsToken: true };
    return { content: page.form?.(fields), problem };
  }
}

async function show({ isRefresh = false } = {}) {
  const turn = ++turns;
  takeToken();
  const { name, fields } = currentAddress();
  const page = PAGES[name];
  clearTimeout(refreshTimer);
  document.title = [[page.title, fields.id ?? fields.key].join(" ").trim(), "relaybus"].join(" · ");
  if (!isRefresh) document.body.classList.add("loading");

  const { content, problem, needsToken, mayPass } = await read(page, fields);
  if (turn !== turns) return;
  document.body.classList.remove("loading");
  rearrange(() => {
    drawHeader(name);
    $("#age").hidden = page.isLive === true || problem !== "" || needsToken === true;
    noteDrawing(problem);
    // A refresh that fails leaves the page as it was.
    if (isRefresh && mayPass) return;
    // A form that is shown alone becomes a list of one, so that it is the same form once its list is back.
    keepingPlace(page === shown, () => render(h(Fragment, { key: name }, [content].flat()), $("main")));
  });
  shown = page;
  if ((page.isLive || mayPass) && !needsToken) refreshTimer = setTimeout(refresh, REFRESH_MS);
}

/** A tab that nobody looks at costs the database nothing. */
function refresh() {
  if (document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS);
  else show({ isRefresh: true });
}

// Every form is handled by a script, and none is sent.
addEventListener("submit", (event) => event.preventDefault());
$("#why").addEventListener("submit", () => {
  location.hash = href("why", { key: /** @type {HTMLInputElement} */ ($("#why input")).value });
});
addEventListener("hashchange", () => show());
$("#age button").addEventListener("click", () => show());
redrawWith(show);
show();
watchConnection(() => show({ isRefresh: true }));
