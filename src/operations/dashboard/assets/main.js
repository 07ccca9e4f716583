// Showing the page that the address names, and keeping it current.

import { redrawWith } from "./actions.js";
import { hasToken, keepToken, messageOf, Refusal } from "./api.js";
import { $, h } from "./dom.js";
import { href } from "./format.js";
import { deadLettersPage, deliveriesPage } from "./pages/deliveries.js";
import { eventPage, eventsPage } from "./pages/events.js";
import { jobPage, mailPage } from "./pages/mail.js";
import { overviewPage } from "./pages/overview.js";
import { schedulesPage, timersPage } from "./pages/timers.js";
import { whyPage } from "./pages/why.js";
import { body, card } from "./parts.js";
import { rearrange } from "./pointer.js";
import { history, readStats, stats } from "./stats.js";

/** @import { Child } from "./dom.js" */
/** @import { Fields } from "./types.js" */

const REFRESH_MS = 2000;

/**
 * A live page follows the store by itself. A list stays put while it is being read.
 * @type {Record<string, { draw: (fields: Fields) => Child | Promise<Child>, isLive?: boolean, showsStats?: boolean }>}
 */
const PAGES = {
  "": { draw: overviewPage, isLive: true, showsStats: true },
  dead: { draw: deadLettersPage },
  deliveries: { draw: deliveriesPage },
  events: { draw: eventsPage },
  event: { draw: eventPage, isLive: true },
  why: { draw: whyPage, isLive: true },
  timers: { draw: timersPage },
  schedules: { draw: schedulesPage, isLive: true },
  mail: { draw: mailPage, showsStats: true },
  job: { draw: jobPage, isLive: true },
};

/** Counts the calls of `show`, so that a slow one does not draw over a later one. */
let turns = 0;
/** @type {ReturnType<typeof setTimeout> | undefined} */
let refreshTimer;

function signInCard() {
  const input = h("input", { type: "password", pattern: " *[!-~]+ *", placeholder: "Token", "aria-label": "Token", required: true });
  const form = h("form", { class: "filters" }, input, h("button", { class: "primary" }, "Sign in"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    keepToken(input.value.trim());
    show();
  });
  return card("This dashboard asks for its token", null, body(form));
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

/** Whether drawing the page anew would take a selection, a click or the keyboard's place away. */
const isInUse = () => !getSelection()?.isCollapsed || document.querySelector("main :active, main :focus-visible") != null;

async function show({ isRefresh = false } = {}) {
  const turn = ++turns;
  const { name, fields } = currentAddress();
  const page = PAGES[name];
  clearTimeout(refreshTimer);

  /** @type {HTMLElement | null} */
  let main;
  let problem = "";
  let needsToken = false;
  try {
    if (page.showsStats || history.length === 0) await readStats();
    main = h("main", null, await page.draw(fields));
  } catch (error) {
    needsToken = error instanceof Refusal && error.needsToken;
    if (!needsToken || hasToken()) problem = messageOf(error);
    // A refresh that fails leaves the page as it was.
    main = isRefresh && !needsToken ? null : h("main", null, needsToken && signInCard());
  }
  if (turn !== turns) return;

  if (isRefresh && (isInUse() || main?.isEqualNode($("main")))) main = null;
  rearrange(() => {
    drawHeader(name);
    $("#problem").textContent = problem;
    if (main) $("main").replaceWith(main);
  });
  if (page.isLive && !needsToken) refreshTimer = setTimeout(refresh, REFRESH_MS);
}

/** A tab that nobody looks at costs the database nothing. */
function refresh() {
  if (document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS);
  else show({ isRefresh: true });
}

$("#why").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href("why", { key: /** @type {HTMLInputElement} */ ($("#why input")).value });
});
addEventListener("hashchange", () => show());
redrawWith(show);
show();
