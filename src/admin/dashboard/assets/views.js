// The pages. Each takes the fields of its link, and gives its content.

const STATES = ["pending", "running", "held", "completed", "cancelled", "dead"];
const REPAIRS = { requeue: "Requeue", run_now: "Run now", bury: "Bury", cancel: "Cancel" };
const RESOLUTIONS = { send_again: "Send again", accepted: "It went out", failed: "It did not go out" };

const capped = (count) => count.toLocaleString("en") + (count >= app.stats.countLimit ? "+" : "");
const actions = (...buttons) => !app.stats.readOnly && h("div", { class: "actions" }, buttons);
const button = (label, work) => h("button", { click: () => act(work) }, label);

function repairButton(action, select, label = REPAIRS[action]) {
  return button(label, async () => {
    // One delivery is repaired at once, unless that cannot be undone.
    if (!(select.event && select.subscriber) || action === "cancel") {
      const { changed, busy } = await post("repair", { action, select, all: true, dryRun: true });
      if (changed + busy === 0) return "There is nothing to change";
      if (!(await ask(`This will change up to ${plural(changed + busy, "delivery", "deliveries")}.`, label))) return;
    }
    const { changed, busy } = await post("repair", { action, select, all: true });
    return `${plural(changed, "delivery", "deliveries")} changed` + (busy ? `; ${busy} busy in a worker` : "");
  });
}

function deliveryActions(it) {
  const isLater = Date.parse(it.dueAt) > Date.now();
  const fitting = {
    pending: [isLater && "run_now", "bury", "cancel"], running: ["bury"],
    held: ["requeue", "bury", "cancel"], dead: ["requeue", "cancel"],
  };
  const select = { subscriber: it.subscriber, event: it.eventId, state: it.state };
  return actions(fitting[it.state]?.filter(Boolean).map((action) => repairButton(action, select)));
}

function jobActions(job) {
  const fitting = { failed: ["send_again"], delivery_unknown: Object.keys(RESOLUTIONS) };
  const decide = (resolution) => async () => {
    const doubt = resolution === "send_again" ? "This mail may have gone out already." : "This ends the doubt about the mail.";
    if (job.state === "delivery_unknown" && !(await ask(doubt, RESOLUTIONS[resolution]))) return;
    return `The mail is now ${(await post("mail/resolve", { id: job.id, resolution })).state}`;
  };
  return actions(fitting[job.state]?.map((resolution) => button(RESOLUTIONS[resolution], decide(resolution))));
}

function pauseButton(prefix, isPaused, subject) {
  const [route, label] = isPaused ? ["resume", "Resume"] : ["pause", "Pause"];
  return button(label, async () => (await post(prefix + route, subject), `${label}d`));
}

const obstacle = (it, ...more) =>
  h("div", { class: "obstacle" },
    h("strong", null, it.reason),
    h("p", null, it.remedy, " ", faint("Began ", when(it.since), it.until && [", ends ", when(it.until)], ".")),
    more);

const deliveryTable = (items, whenEmpty) => table(items, [
  ["Event", (it) => eventLink(it.eventId)],
  ["Subscriber", (it) => it.subscriber],
  ["Type", (it) => it.type],
  ["Key", (it) => keyLink(it.key)],
  ["State", (it) => chip(it.state)],
  ["Attempts", (it) => it.attempts, "number"],
  ["Latest failure", (it) => failure(it.failures.at(-1))],
  ["", deliveryActions],
], whenEmpty);

const eventTable = (items) => table(items, [
  ["Event", (it) => eventLink(it.id)],
  ["Type", (it) => it.type],
  ["Key", (it) => keyLink(it.key)],
  ["Published", (it) => when(it.publishedAt)],
  ["Deliveries", (it) => chips(it.deliveries.map((d) => chip(`${d.subscriber}: ${d.state}`, tone(d.state))), !it.deliveries.length && faint("none"))],
], "No retained event matches.");

const jobLink = (job) => link("job", { id: job.id }, brief(job.id));
const jobSummary = (job) => [
  chips(chip(job.state), jobLink(job), job.sealed ? chip("sealed") : job.subject ?? job.template),
  job.obstacles.map((it) => obstacle(it, fullFailure(job.failure), jobActions(job))),
];

function statusOf(it) {
  const troubles = [
    it.paused && chip("paused", "warn"),
    it.pausedTypes.map((name) => chip(`${name} paused`, "warn")),
    it.awaitsReplay && chip("awaits replay", "warn"),
    it.workers ? it.unknownTypes.map((name) => chip(`no handler for ${name}`, "bad")) : chip("no worker", "bad"),
  ];
  return chips(it.workers > 0 && chip(plural(it.workers, "worker"), "good"), troubles);
}

function mailCard(mail) {
  const count = (state, field, kind) => (it) => link("mail", { state }, h("span", { class: it[field] ? kind : "faint" }, capped(it[field])));
  const paused = (it) => chip(it.tenant == null ? "paused" : `${it.tenant} paused`, "warn");
  const tenants = mail.pauses.filter((it) => it.tenant != null);
  const resumeTenant = ({ tenant }) => button(`Resume ${tenant}`, async () => (await post("mail/resume", { tenant }), "Resumed"));
  return card("Mail", null, table([mail], [
    ["Queue", (it) => chips(it.queue, it.pauses.map(paused))],
    ["Lag", (it) => (it.oldestDueSeconds == null ? faint("–") : span(it.oldestDueSeconds)), "number"],
    ["Due", (it) => capped(it.due), "number"],
    ["Delayed", (it) => capped(it.delayed), "number"],
    ["Running", (it) => capped(it.running), "number"],
    ["Accepted", count("accepted", "accepted", ""), "number"],
    ["Failed", count("failed", "failed", "bad"), "number"],
    ["Unknown", count("delivery_unknown", "deliveryUnknown", "warn"), "number"],
    ["", (it) => actions(tenants.map(resumeTenant), pauseButton("mail/", it.pauses.length > tenants.length, {}))],
  ]));
}

function timeline(event) {
  const step = (at, kind, ...content) => ({ at, kind, content });
  const ofDelivery = (it) => [
    it.failures.map((f) => step(f.at, "bad", h("p", null, h("strong", null, it.subscriber), " failed ", faint(when(f.at))), fullFailure(f))),
    step(it.finishedAt, tone(it.state),
      chips(h("strong", null, it.subscriber), h("span", { "data-delivery": it.subscriber }, chip(it.state)), it.replayed && chip("replayed"),
        faint(it.finishedAt ? when(it.finishedAt) : it.state === "pending" && ["due ", when(it.dueAt)]), deliveryActions(it))),
  ];
  const ofJob = (job) => [
    job.audit.slice(0, -1).map((it) => step(it.at, "faint", h("p", null, `Mail ${it.stage} `, faint(when(it.at))), fullFailure(it.failure))),
    step(job.finishedAt, tone(job.state), h("p", null, h("strong", null, "Mail"), ` of ${job.subscriber} `, faint(when(job.finishedAt ?? job.enqueuedAt))), jobSummary(job)),
  ];
  const ofCaused = (it) => step(it.publishedAt, "s0", h("p", null, "Caused ", link("event", { id: it.id }, it.type), " ", faint(when(it.publishedAt))));
  const steps = [event.deliveries.map(ofDelivery), event.caused.items.map(ofCaused), event.mail.map(ofJob)].flat(Infinity);
  // What has not ended comes last.
  const order = (it) => (it.at ? Date.parse(it.at) : Number.MAX_SAFE_INTEGER);
  const first = step(null, "s0", h("p", null, h("strong", null, "Published"), " ", faint(when(event.publishedAt))));
  return h("ol", { class: "timeline" }, [first, ...steps.sort((a, b) => order(a) - order(b))].map((it) => h("li", { class: it.kind }, it.content)));
}

const views = {
  ""() {
    const { subscribers, mail, countLimit } = app.stats;
    const sum = (...fields) => subscribers.reduce((sum, it) => fields.reduce((sum, field) => sum + it[field], sum), 0);
    const total = (...fields) => sum(...fields).toLocaleString("en") + (subscribers.some((it) => fields.some((field) => it[field] >= countLimit)) ? "+" : "");
    const tile = (name, value, to, kind) => h("a", { class: "card tile", href: to }, faint(name), h("strong", { class: kind }, value));
    const count = (state, kind) => (it) =>
      link("deliveries", { subscriber: it.id, state }, h("span", { class: it[state] ? kind : "faint" }, capped(it[state])));
    const series = (pick) => app.samples.map(({ at, stats }) => ({ at, values: Object.fromEntries(pick(stats)) }));
    const rates = series((stats) => stats.subscribers.map((it) => [it.id, it.completedPerSecond]));
    const lags = series((stats) => [...stats.subscribers, ...(stats.mail ? [{ ...stats.mail, id: "mail queue" }] : [])].map((it) => [it.id, it.oldestDueSeconds ?? 0]));
    const troubled = mail && mail.failed + mail.deliveryUnknown;
    return [
      h("div", { class: "tiles" },
        tile("Completed a second", rounded(sum("completedPerSecond")), href("events")),
        tile("Pending", total("pending"), href("deliveries", { state: "pending" })),
        tile("Longest lag", span(Math.max(0, ...Object.values(lags.at(-1).values))), href("deliveries", { state: "pending" })),
        tile("Dead letters", total("dead", "held"), href("dead"), sum("dead", "held") > 0 && "bad"),
        mail && tile("Mail to look at", capped(troubled), href("mail"), troubled > 0 && "warn")),
      h("div", { class: "pair" },
        card("Throughput", faint("deliveries completed a second"), chart(rates, HISTORY_MS, rounded)),
        card("Lag", faint("age of the oldest due work"), chart(lags, HISTORY_MS, span))),
      card("Subscribers", null, table(subscribers, [
        ["Subscriber", (it) => link("deliveries", { subscriber: it.id }, it.id)],
        ["Status", statusOf],
        ["Lag", (it) => (it.oldestDueSeconds == null ? faint("–") : span(it.oldestDueSeconds)), "number"],
        ["Pending", count("pending"), "number"],
        ["Running", count("running"), "number"],
        ["Held", count("held", "bad"), "number"],
        ["Dead", count("dead", "bad"), "number"],
        ["Completed", count("completed"), "number"],
        ["", (it) => actions(pauseButton("", it.paused || it.pausedTypes.length > 0, { subscriber: it.id }))],
      ], "No subscriber has registered.")),
      mail && mailCard(mail),
    ];
  },

  async dead() {
    const select = (it) => given({ subscriber: it.subscriber, type: it.type, code: it.failure?.code, state: "dead,held" });
    return card("Dead letters, by error", null, table((await get("dead")).groups, [
      ["Count", (it) => link("deliveries", select(it), it.count.toLocaleString("en") + (it.partial ? "+" : "")), "number"],
      ["Subscriber", (it) => it.subscriber],
      ["Type", (it) => it.type],
      ["Latest failure", (it) => link("event", { id: it.eventId }, failure(it.failure))],
      ["Failed", (it) => it.failure && when(it.failure.at)],
      ["", (it) => actions(repairButton("requeue", select(it), "Requeue all"), repairButton("cancel", select(it), "Cancel all"))],
    ], "There are no dead letters."));
  },

  async deliveries(fields) {
    const [page, { after, ...select }] = [await get("deliveries", fields), fields];
    const bulk = Object.entries(REPAIRS).map(([action, label]) => repairButton(action, select, `${label}…`));
    return [
      filters("deliveries", fields, [
        ["subscriber", "Every subscriber", app.stats.subscribers.map((it) => it.id)], ["state", "Every state", STATES], ["key", "Key"],
        ...[["type", "Event type"], ["code", "Failure code"]].filter(([name]) => fields[name]),
      ]),
      card("Deliveries", page.items.length > 0 && actions(faint("All that match:"), bulk), deliveryTable(page.items, "No delivery matches.")),
      pager("deliveries", fields, page),
    ];
  },

  async events(fields) {
    const page = await get("events", fields);
    return [
      filters("events", fields, [["key", "Key"], ["type", "Event type"], ["causedBy", "Caused by event"], ["since", "Since: 2h, or 2030-01-31"], ["until", "Until"]]),
      card("Events, latest first", null, eventTable(page.items)),
      pager("events", fields, page),
    ];
  },

  async event({ id }) {
    const it = await get("event", { id });
    // Laid out only if that changes no number and no order.
    const payload = JSON.stringify(it.payload) === it.payloadJson ? JSON.stringify(it.payload, null, 2) : it.payloadJson;
    return [
      h("h1", null, it.type, " ", it.cancelled && chip("cancelled")),
      h("div", { class: "pair" },
        card("Timeline", it.caused.next && link("events", { causedBy: it.id }, "All that it caused"), body(timeline(it))),
        card("Event", null, body(facts([
          ["Id", h("code", null, it.id)],
          ["Key", it.key != null && [keyLink(it.key), faint(` #${it.sequence}`)]],
          ["Published", it.publishedAt],
          ["Delayed until", it.delayedUntil],
          ["Caused by", it.causationId != null && eventLink(it.causationId)],
          ["Correlation", h("code", null, it.correlationId)],
          ["Trace", it.traceparent && h("code", null, it.traceparent)],
          ...Object.entries(it.headers),
          ["Payload", h("pre", null, payload)],
        ])))),
    ];
  },

  async why(fields) {
    const it = await get("why", fields);
    const troubled = it.subscribers.filter((one) => one.head || one.deadLetters.length);
    const resume = (one, { kind }) => kind === "paused" && actions(pauseButton("", true, { subscriber: one.id }));
    const ofSubscriber = (one) => card(one.id, null,
      one.head && body(one.obstacles.map((o) => obstacle(o, resume(one, o)))),
      deliveryTable([one.head, ...one.deadLetters].filter(Boolean)));
    return [
      h("h1", null, "Key ", h("bdi", null, it.key)),
      troubled.map(ofSubscriber),
      !troubled.length && h("p", { class: "faint" }, "No subscriber has anything of this key waiting or dead."),
      it.mail.length > 0 && card("Its mail", null, body(it.mail.map(jobSummary))),
      card("Its latest events", link("events", { key: it.key }, "All"), eventTable(it.events)),
    ];
  },

  async mail({ state = app.stats.mail?.deliveryUnknown ? "delivery_unknown" : "failed", after }) {
    const page = await get("mail/jobs", { state, after });
    const tab = (name) => link("mail", { state: name }, chip(name, name === state ? "s0" : "faint"));
    return [
      mailCard(app.stats.mail),
      card("Jobs", chips(["delivery_unknown", "failed", "accepted"].map(tab)), table(page.items, [
        ["Job", jobLink],
        ["Event", (it) => it.eventId != null && eventLink(it.eventId)],
        ["Ended", (it) => when(it.finishedAt)],
        ["Failure", (it) => failure(it.failure)],
        ["", jobActions],
      ], `No job is ${state}.`)),
      pager("mail", { state, after }, page),
    ];
  },

  async job({ id }) {
    const it = await get("mail/job", { id });
    const hidden = it.sealed ? "sealed" : "address dropped";
    return [
      card("Mail", null, body(jobSummary(it), facts([
        ["Event", it.eventId != null && [eventLink(it.eventId), faint(` through ${it.subscriber}`)]],
        ["Tenant", it.tenant],
        ["Recipients", it.recipients.map((one) => h("p", null, one.address ?? faint(hidden), " ", chip(one.state)))],
        ["Enqueued", it.enqueuedAt],
        ["Attempts", it.attempts],
        ["Provider", it.provider && [it.provider, " ", it.providerId]],
      ]))),
      card("Audit trail", null, table(it.audit, [
        ["When", (one) => one.at], ["Stage", (one) => chip(one.stage)], ["Attempt", (one) => one.attempt, "number"], ["Failure", (one) => failure(one.failure)],
      ], "No audit trail is kept.")),
    ];
  },
};
