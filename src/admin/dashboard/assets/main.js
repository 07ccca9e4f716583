// Talking to the server, and keeping the page current.

const REFRESH_MS = 2000;
const HISTORY_MS = 5 * 60_000;
// The pages that follow the store by themselves. A list stays put while it is being read.
const LIVE = ["", "event", "why", "job"];

const app = { stats: null, samples: [], turn: 0, refresh: null, toast: null };

async function request(path, options = {}) {
  const token = sessionStorage.getItem("relaybus-token");
  const headers = { ...options.headers, ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(`${location.origin}${location.pathname.replace(/\/$/, "")}/api/${path}`, { ...options, headers });
  const answer = await response.json().catch(() => ({ error: `the server answered with status ${response.status}` }));
  if (answer.error) throw Object.assign(new Error(answer.error), { needsToken: response.headers.get("www-authenticate") === "Bearer" });
  return answer;
}
const get = (path, fields = {}) => request(`${path}?${queryOf(fields)}`);
const post = (path, body) => request(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

function ask(question, label) {
  const dialog = $("dialog");
  [$("dialog p").textContent, $("dialog .primary").textContent, dialog.returnValue] = [question, label, ""];
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

// Makes a change, tells what came of it, and shows the page anew.
async function act(work) {
  const outcome = await work().catch((error) => `That failed: ${error.message}`);
  if (!outcome) return;
  Object.assign($("#toast"), { textContent: outcome, hidden: false });
  clearTimeout(app.toast);
  app.toast = setTimeout(() => ($("#toast").hidden = true), 8000);
  await show({ withStats: true });
}

function signIn() {
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("relaybus-token", new FormData(event.target).get("token"));
    show();
  };
  const input = h("input", { name: "token", type: "password", pattern: "[!-~]+", placeholder: "Token", "aria-label": "Token", required: "" });
  return card("This dashboard asks for its token", null, body(h("form", { class: "filters", submit }, input, h("button", { class: "primary" }, "Sign in"))));
}

async function readStats() {
  const [stats, at] = [await get("stats"), Date.now()];
  app.stats = stats;
  app.samples = [...app.samples.filter((it) => at - it.at <= HISTORY_MS), { at, stats }];
  [$("#mail-link").hidden, $("#read-only").hidden] = [!stats.mail, !stats.readOnly];
}

async function show({ withStats = false, isRefresh = false } = {}) {
  const [turn, [, name = "", query]] = [++app.turn, location.hash.match(/^#\/([a-z]*)\??(.*)$/s) ?? []];
  const view = Object.hasOwn(views, name) ? name : "";
  clearTimeout(app.refresh);
  let [content, problem] = [null, null];
  try {
    if (withStats || !app.stats || view === "" || view === "mail") await readStats();
    content = await views[view](Object.fromEntries(new URLSearchParams(query)));
  } catch (error) {
    problem = error;
    // A refresh that fails leaves the page as it was.
    content = error.needsToken ? signIn() : isRefresh ? null : [];
  }
  if (turn !== app.turn) return;

  const isQuiet = !problem || (problem.needsToken && !sessionStorage.getItem("relaybus-token"));
  Object.assign($("#problem"), { textContent: problem?.message ?? "", hidden: isQuiet });
  const main = h("main", null, content);
  const isInUse = isRefresh && (!getSelection().isCollapsed || $("main :active") || $("main :focus-visible"));
  if (content && !isInUse && !(isRefresh && main.isEqualNode($("main")))) $("main").replaceWith(main);
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${view}` ? "page" : null;
  if (LIVE.includes(view) && !problem?.needsToken) app.refresh = setTimeout(refresh, REFRESH_MS);
}

// A tab that nobody looks at costs the database nothing.
function refresh() {
  if (document.hidden) app.refresh = setTimeout(refresh, REFRESH_MS);
  else show({ isRefresh: true });
}

$("#why").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href("why", Object.fromEntries(new FormData(event.target)));
});
addEventListener("hashchange", () => show());
show();
