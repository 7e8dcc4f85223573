// Size a fleet: the GPUs and their cost, the cheapest options, and what would move the answer.

const SEARCH_DELAY_MS = 350;
const INPUT_NAMES = {
  rate: "Requests/s", concurrency: "Users", tokens_per_day: "Tokens a day", tokens_per_month: "Tokens a month",
  input_tokens: "Prompt tokens", output_tokens: "Output tokens", cache_hit: "Cache hit rate", peak_to_mean: "Peak over mean",
  utilization: "Utilisation", ttft_target_ms: "TTFT target, ms", tpot_target_ms: "TPOT target, ms", tokens_per_gpu_s: "Tokens/s for one GPU",
};

const gpuRange = ({ feasible, gpus_lo, gpus_hi }) => (!feasible ? "" : between(gpus_lo, gpus_hi) || `${num(gpus_lo)} or more`);
const layout = ({ tp, pp, settings }) =>
  tp && [`TP ${tp}`, pp > 1 && `PP ${pp}`, ...Object.entries(settings ?? {}).map((pair) => pair.join(" "))].filter(Boolean).join(", ");
const COST_COLUMNS = [["$ a month", (fleet) => fleet.usd_per_month, usd], ["$ a million tokens", (fleet) => fleet.usd_per_million_tokens, usd]];
const SIZE_FIGURES = [["GPUs", (fleet) => fleet.gpus], ["Range", gpuRange], ...COST_COLUMNS, ["Basis", (fleet) => (fleet.feasible ? fleet.basis : `out of reach: ${fleet.limit}`)]];

function sizeView(fleet, { set, also }) {
  const { calibrated } = fleet;
  const options = el(".stack", {}, fleet.options.length && optionTable(fleet.options, set));
  if (also && !fleet.options.length && (fleet.method === "calibrated" ? fleet.gpu : calibrated)) searchSoon(options, also, set);
  if (!fleet.feasible) return [callout("bad", el("strong", {}, "No fleet meets this. "), capital(fleet.obstacle)), options, bullets(fleet.notes)];
  return [
    fleetTiles(fleet),
    fleet.warnings?.length && callout("warn", fleet.warnings.join(" ")),
    calibrated && callout("warn", el("strong", {}, "That is arithmetic on your own figure. "), calibrated.feasible
      ? `The calibrated model says ${count(calibrated.gpus, "GPU")} (${gpuRange(calibrated)}), as a prompt token and an output token do not cost the same.`
      : `The calibrated model finds no such fleet: ${calibrated.obstacle}`),
    fleet.basis_note && callout("info", el("strong", {}, `The limit is ${fleet.limit}. `), `Basis: ${fleet.basis_note}.`),
    el(".grid", {}, sensitivity(fleet), fleet.cache.length && cacheBars(fleet)),
    options,
    section("Working and assumptions",
      el(".card", {}, bullets([...fleet.working, ...fleet.notes,
        fleet.usd_per_gpu_hour && `A GPU costs ${usd(fleet.usd_per_gpu_hour)} an hour (${[fleet.price_provider, fleet.price_as_of].filter(Boolean).join(", ")}).`].filter(Boolean))),
      fleet.command && commandLine(fleet.command)),
  ];
}

function fleetTiles(fleet) {
  const at = fleet.operating_point;
  const counted = fleet.demand.tokens === "output" ? "output only" : "in and out";
  return tiles(
    tile("GPUs", num(fleet.gpus), [
      fleet.method === "calibrated" && `80%: ${gpuRange(fleet)}`,
      [fleet.gpu, fleet.weight_dtype].filter(Boolean).join(", "), `${count(fleet.replicas, "replica")}, ${layout(fleet)}`,
    ], "main"),
    tile("Cost a month", usd(fleet.usd_per_month), fleet.usd_per_gpu_hour ? `at ${usd(fleet.usd_per_gpu_hour)} a GPU-hour` : "Give a price"),
    fleet.usd_per_million_tokens && tile("A million tokens", usd(fleet.usd_per_million_tokens), [
      `${num(fleet.demand.tok_s)} tokens/s, ${counted}`, `${num(fleet.tok_s_per_usd_hour)} tokens/s per $/h`,
      fleet.tokens_per_joule && `${num(fleet.tokens_per_joule)} tokens per joule`]),
    at && tile("A replica at peak", `${num(at.req_s)} req/s`, [
      `${num(at.output_tok_s)} output tokens/s`, `${at.percentile ? `P${at.percentile}` : "Mean"} TTFT ${millis(at.ttft_ms)}, TPOT ${millis(at.tpot_ms)}`]),
    fleet.cache_saves_gpus != null && tile("The cache saves", count(fleet.cache_saves_gpus, "GPU"), [
      fleet.cache_saves_usd_per_month && `${usd(fleet.cache_saves_usd_per_month)} a month`,
      `${num(fleet.effective_tokens_per_request)} effective tokens a request`]));
}

let lastSearch = Promise.resolve();

// The search takes longer than a keystroke, so it waits for a pause in the typing, and for the search before it.
function searchSoon(node, also, set) {
  const waiting = el(".card.searching", {}, el("h3", {}, "Cheapest options"), note("Searching GPUs, parallelism and precision…"));
  waiting.style.minHeight = `${searchSoon.height ?? 0}px`;
  fill(node, waiting);
  const search = async () => {
    if (!node.isConnected || node.closest("[aria-busy=true]")) return;
    const { answer, error, command } = await also("options");
    fill(node, answer?.options.length ? optionTable(answer.options, set, answer.notes, command) : note(`No other options: ${error ?? answer.obstacle}`));
    searchSoon.height = node.offsetHeight;
  };
  setTimeout(() => (lastSearch = lastSearch.then(search, search)), SEARCH_DELAY_MS);
}

function optionTable(options, set, notes = [], command) {
  const use = (name, { weight_dtype, settings }) =>
    button(name, () => set({ gpu: name, tp: "", pp: "", weight_dtype, kv_dtype: settings.kv_dtype ?? "", draft_model: settings.draft_model ?? "",
      usd_per_gpu_hour: "" }), { title: "Use this option" });
  const node = table("Cheapest options", [
    ["GPU", "gpu", set && use], ["Layout", layout], ["Weights", "weight_dtype"], ["GPUs", "gpus"], ["80% range", gpuRange],
    ["$ a GPU-hour", "usd_per_gpu_hour", usd], ...COST_COLUMNS, ["Basis", "basis"],
  ], options, { footnote: ["At listed prices.", ...notes.filter((text) => /\boptions?\b/i.test(text))].join(" ") });
  node.append(el("details.note", {}, el("summary", {}, "Commands"),
    el(".stack", {}, [command, ...options.map((option) => option.command)].filter(Boolean).map(commandLine))));
  return node;
}

function sensitivity({ sensitivity: rows, gpus }) {
  const sides = [{ key: "low", label: "Input lowered", color: color(0), symbol: "circle" }, { key: "high", label: "Input raised", color: color(1), symbol: "square" }];
  const needed = (value) => (value == null ? "out of reach" : count(value, "GPU"));
  const name = (row) => INPUT_NAMES[row.input] ?? row.input;
  const label = (row) => `${name(row)}, ${between(row.low, row.high, tick)}`;
  const ends = rows.flatMap((row, y) => sides.map((side) => ({ ...side, y, x: row[`gpus_at_${side.key}`] }))).filter(({ x }) => x != null);
  const spots = rows.map((row, y) => ({
    x: gpus, y, wholeRow: true, title: name(row), lines: sides.map(({ key }) => `At ${num(row[key])}: ${needed(row[`gpus_at_${key}`])}`),
  }));
  const [least, most] = d3.extent([gpus - 1, gpus + 1, ...ends.map(({ x }) => x)]);
  const above = { y: (_, y) => y, dy: -14, fontSize: 11.5 };
  const options = (width) => ({
    marginLeft: 8, marginTop: 8, color: { type: "identity" }, symbol: { type: "identity" },
    x: { label: "GPUs", labelArrow: false, domain: [least, most], inset: 8, ticks: d3.ticks(least, most, width / 80).filter(Number.isInteger), tickFormat: num },
    y: { type: "point", domain: d3.range(rows.length), axis: null, padding: 0.5, align: 0.7 },
    marks: [
      Plot.ruleX([gpus], { stroke: "var(--edge)", strokeDasharray: "2 3" }),
      Plot.ruleY(ends, { y: "y", x1: gpus, x2: "x", stroke: "color", strokeWidth: 5, strokeOpacity: 0.55 }),
      Plot.dot(ends.toReversed(), { y: "y", x: "x", fill: "color", symbol: "symbol", r: 4.5, stroke: "var(--card)", strokeWidth: 1 }),
      Plot.text(rows, { ...above, text: label, frameAnchor: "left", fill: "var(--text)", stroke: "var(--card)" }),
      Plot.text(rows, { ...above, text: (row) => sides.map(({ key }) => row[`gpus_at_${key}`] ?? "out of reach").map(plain).join(" → "), frameAnchor: "right" }),
    ],
  });
  return chart("What moves the answer", options, { height: 34 * rows.length + 46, spots, keys: sides });
}

function cacheBars({ cache }) {
  const rows = cache.map((row) => ({
    label: `${percent(row.cache_hit)} cached`, parts: { gpus: row.gpus ?? 0 },
    text: row.gpus == null ? "out of reach" : count(row.gpus, "GPU") + (row.usd_per_month ? `, ${usd(row.usd_per_month)}/mo` : ""),
  }));
  return bars("What the cache does", rows, [{ key: "gpus", label: "GPUs", color: color(0) }], { unit: "GPUs", rowHeight: 68 });
}
