// Small parts of a page. Stored text only ever becomes a text node or an encoded part of a link.

const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}
const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const given = (fields) => Object.fromEntries(Object.entries(fields).filter(([, it]) => it != null && it !== ""));
const queryOf = (fields) => new URLSearchParams(given(fields)).toString();
const href = (view, fields = {}) => `#/${view}?${queryOf(fields)}`.replace(/\?$/, "");
const link = (view, fields, ...children) => h("a", { href: href(view, fields) }, children);
const faint = (...children) => h("span", { class: "faint" }, children);
const brief = (text) => h("code", { class: "brief", title: text }, text);
const eventLink = (id) => link("event", { id }, brief(id));
const keyLink = (key) => (key == null ? faint("–") : link("why", { key }, brief(key)));
const plural = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function span(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${rounded(seconds / size)} ${unit}`;
}

function when(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const text = Math.abs(seconds) < 2 ? "now" : seconds > 0 ? `${span(Math.round(seconds))} ago` : `in ${span(Math.round(-seconds))}`;
  return h("time", { datetime: time, title: time }, text);
}

const TONES = {
  completed: "good", accepted: "good", running: "s0", sending: "s0",
  held: "bad", dead: "bad", failed: "bad", rejected: "bad", delivery_unknown: "warn", unknown: "warn",
};
const tone = (state) => TONES[state] ?? "faint";
const chip = (text, kind = tone(text)) => h("span", { class: `chip ${kind}` }, text);
const chips = (...children) => h("div", { class: "chips" }, children);
const failure = (it) => it && [chip(it.code, "bad"), " ", h("span", { class: "brief", title: it.message }, it.message)];
const fullFailure = (it) => it && h("p", null, chip(it.code, "bad"), " ", h("code", null, it.message));

const card = (title, aside, ...content) =>
  h("section", { class: "card" }, h("div", { class: "head" }, h("h2", null, title), aside), content);
const body = (...children) => h("div", { class: "body" }, children);
const facts = (pairs) =>
  h("dl", null, pairs.filter(([, value]) => value != null && value !== false).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));

// A column is its heading, a function from an item to its cell, and perhaps a class.
function table(items, columns, whenEmpty) {
  if (!items.length) return h("p", { class: "empty" }, whenEmpty);
  const head = h("tr", null, columns.map(([name, , kind]) => h("th", { class: kind }, name)));
  const row = (item) => h("tr", null, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item))));
  return h("div", { class: "scroll" }, h("table", null, h("thead", null, head), h("tbody", null, items.map(row))));
}

// A field is its name, its label, and perhaps the values to choose from.
function filters(view, values, fields) {
  const control = ([name, label, choices]) => {
    const value = values[name] ?? "";
    if (!choices) return h("input", { name, value, placeholder: label, "aria-label": label });
    const options = [...new Set(["", ...choices, value])].map((it) => h("option", { value: it, selected: it === value }, it || label));
    return h("select", { name, "aria-label": label }, options);
  };
  const submit = (event) => {
    event.preventDefault();
    location.hash = href(view, Object.fromEntries(new FormData(event.target)));
  };
  return h("form", { class: "filters", submit }, fields.map(control), h("button", { class: "primary" }, "Filter"));
}

const pager = (view, { after, ...fields }, page) =>
  h("div", { class: "actions" }, after && link(view, fields, "← First page"), page.next && link(view, { ...fields, after: page.next }, "Next page →"));

// Samples are { at, values }, oldest first. The six lines that reach highest are drawn.
function chart(samples, windowMs, label) {
  const [width, height, left, bottom] = [600, 170, 52, 20];
  const names = Object.keys(samples.at(-1)?.values ?? {});
  const peak = (name) => Math.max(...samples.map((it) => it.values[name] ?? 0));
  const highest = names.toSorted((a, b) => peak(b) - peak(a)).slice(0, 6);
  const shown = names.filter((name) => highest.includes(name));
  const most = Math.max(1, ...shown.map(peak));
  const top = [1, 2, 4, 6, 8, 10].map((step) => step * 10 ** Math.floor(Math.log10(most))).find((it) => it >= most);

  const end = samples.at(-1)?.at ?? 0;
  const length = Math.min(windowMs, Math.max(20_000, end - (samples[0]?.at ?? 0)));
  const x = (at) => width - 4 - ((end - at) / length) * (width - 4 - left);
  const y = (value) => 8 + (1 - value / top) * (height - bottom - 8);
  const level = (value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ];
  const points = (name) => samples.map((it) => `${x(it.at)},${y(it.values[name] ?? 0)}`);
  const line = (name, at) => svg("polyline", { class: `s${at}`, points: [points(name)[0], ...points(name)].join(" ") });
  const entry = (name, at) => h("span", null, h("span", { class: `s${at}` }, "● "), name, " ", faint(label(samples.at(-1).values[name])));
  return body(
    svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" },
      [0, top / 2, top].map(level), shown.map(line),
      svg("text", { x: left, y: height - 3 }, `${span(Math.round(length / 1000))} ago`),
      svg("text", { x: width, y: height - 3, "text-anchor": "end" }, "now")),
    h("div", { class: "legend" }, shown.map(entry)));
}
