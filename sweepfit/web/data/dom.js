// Elements, numbers and downloads. Text is only ever appended as text, so a name from a file cannot become markup.

function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

// Replaces a node's children. Those that a failed `&&` left behind are skipped.
function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

const button = (label, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, label);
const section = (title, ...children) => el("section", {}, el("h2", {}, title), children);
const note = (...children) => el("p.note", {}, children);
const bullets = (lines) => lines?.length && el("ul.bullets", {}, lines.map((line) => el("li", {}, line)));
const badge = (text, tone = "") => el(`span.badge${tone && "." + tone}`, {}, text);
const callout = (tone, ...children) => el(`.callout.${tone}`, {}, children);
const tiles = (...children) => el("dl.tiles", {}, children);

function tile(label, value, detail, tone) {
  const lines = [detail].flat().filter(Boolean).map((line) => el("dd", {}, line));
  return el(`.tile${tone ? "." + tone : ""}`, {}, el("dt", {}, label), el("dd.value", {}, value), lines);
}

// Radio buttons that look like one switch.
function choice(label, options, chosen, onchange) {
  const option = ([value, text]) =>
    el("label", {}, el("input", { type: "radio", name: label, checked: value === chosen, onchange: () => onchange(value) }), text);
  return el(".choice", { role: "radiogroup", "aria-label": label }, options.map(option));
}

function commandLine(command) {
  return el(".command", {}, el("code", {}, command), button("Copy", () => copy(command, "Command copied")));
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const SMALL = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const UNKNOWN = "–";

const num = (value) => (value == null ? UNKNOWN : (Math.abs(value) < 100 ? SMALL : WHOLE).format(value));
const tick = (value) => (Math.abs(value) < 1e5 ? num(value) : COMPACT.format(value));
const withUnit = (unit) => (value) => (value == null ? UNKNOWN : `${num(value)} ${unit}`);
const count = (value, noun) => `${num(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share == null ? UNKNOWN : `${num(100 * share)}%`);
const millis = (ms) => (ms >= 1000 ? `${num(ms / 1000)} s` : withUnit("ms")(ms));
const usd = (value) => (value == null ? UNKNOWN : `$${value >= 100 ? num(value) : value >= 1 || value === 0 ? value.toFixed(2) : value.toPrecision(3)}`);
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function between(low, high, format = num) {
  return low == null || high == null ? "" : low === high ? format(low) : `${format(low)} to ${format(high)}`;
}

function download(name, extension, content) {
  const url = URL.createObjectURL(content instanceof Blob ? content : new Blob([content]));
  const stem = name.toLowerCase().replace(/[^a-z0-9]+/g, "-").replace(/^-|-$/g, "").slice(0, 80);
  el("a", { href: url, download: `${stem || "sweepfit"}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function copy(text, message) {
  try {
    await navigator.clipboard.writeText(text);
    toast(message);
  } catch {
    prompt("Copy this:", text);
  }
}

function toast(message) {
  const node = fill(document.getElementById("toast"), message);
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => fill(node), 10_000);
}
