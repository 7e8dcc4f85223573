// Size a fleet: the GPUs and their cost, their settings, the cheapest options, and what would move the answer.

const INPUT_NAMES = {
  rate: "Requests/s", concurrency: "Users", tokens_per_day: "Tokens a day", tokens_per_month: "Tokens a month",
  input_tokens: "Prompt tokens", output_tokens: "Answer tokens", cache_hit: "Share of prompt cached", peak_to_mean: "Peak over mean",
  utilization: "Utilisation", ttft_target_ms: "First token, ms", tpot_target_ms: "Each later token, ms", tokens_per_gpu_s: "Tokens/s for one GPU",
  turns: "Turns a conversation", turn_tokens: "New tokens a turn", think_s: "Pause before a turn, s",
};
const LEVERS = {
  weight_dtype: (format) => `Weights in ${format}`, kv_dtype: (format) => `KV cache in ${format}`, draft_model: () => "Speculation with the model's own MTP layers",
  kv_offload_gib: (size) => `${size} GiB of cache in RAM for each replica`, routing: () => "A user's turns go to one replica",
};
const CHANGES = "can change the model's answers";
const ASSUMES = "rests on an assumed acceptance";

const gpuRange = ({ gpus_lo, gpus_hi }) => (gpus_lo == null ? "" : between(gpus_lo, gpus_hi) || `${num(gpus_lo)} or more`);
const COST_COLUMNS = [["$ a month", (fleet) => fleet.usd_per_month, usd], ["$ a million tokens", (fleet) => fleet.usd_per_million_tokens, usd]];
const SIZE_FIGURES = [["GPUs", (fleet) => fleet.gpus], ["Range", gpuRange], ...COST_COLUMNS, ["Basis", (fleet) => (fleet.feasible ? fleet.basis : `out of reach: ${fleet.limit}`)]];

// What fixes a replica, each as {topic, words, short, caveat}. A default has no `short`.
function settingsOf({ tp, pp, weight_dtype, settings }, narrower) {
  const { ep, dp, prefill_gpus, decode_gpus, prefill_tp, prefill_ep, network_gb_s, kv_dtype, max_num_seqs, max_num_batched_tokens, draft_model, spec_decode } = settings ?? {};
  const draft = draft_model === "mtp" ? "MTP" : (draft_model ?? spec_decode);
  const cap = (topic, limit, noun) => [topic, prefill_gpus ? "as in each pool's command" : limit ? `at most ${num(limit)}` : "vLLM's default", limit && `${num(limit)} ${noun} a step`];
  return [
    prefill_gpus && ["Prefill", `${count(prefill_gpus, "GPU")} for prompts alone (TP ${prefill_tp}${prefill_ep > 1 ? `, EP ${prefill_ep}` : ""}), and ${num(decode_gpus)} for decoding, as below`,
      `${prefill_gpus} prefill + ${decode_gpus} decode`],
    ["Layout", tp > 1 ? `each layer is split over ${tp} GPUs (TP ${tp})` : "no tensor parallelism (TP 1)", `TP ${tp}`],
    pp > 1 && ["Pipeline", `the layers run in ${pp} stages (PP ${pp})`, `PP ${pp}`],
    dp > 1 && ["Copies", `${dp} of ${ep > tp ? "the attention layers" : "the model"}, each with its own requests (DP ${dp})`, `DP ${dp}`],
    ep > 1 && ["Experts", `spread over ${ep} GPUs (EP ${ep})`, `EP ${ep}`],
    network_gb_s && ["Network", `${num(network_gb_s)} GB/s for each GPU`],
    ["Weights", weight_dtype, weight_dtype, narrower.includes(weight_dtype) && CHANGES],
    ["KV cache", kv_dtype ?? "16 bits", kv_dtype && `KV ${kv_dtype}`, kv_dtype?.includes("8") && CHANGES],
    ["Speculation", draft ? `with ${draft}` : "none", draft && `drafts with ${draft}`, draft && ASSUMES],
    cap("Sequences a step", max_num_seqs, "sequences"), cap("Tokens a step", max_num_batched_tokens, "tokens"),
  ].filter(Boolean).map(([topic, words, short, caveat]) => ({ topic, words, short, caveat }));
}

const MARKS_NOTE = `* ${capital(CHANGES)}. † ${capital(ASSUMES)}.`;
const inShort = (replica, narrower) => settingsOf(replica, narrower).filter(({ short }) => short)
  .map(({ short, caveat }) => short + ({ [CHANGES]: "*", [ASSUMES]: "†" }[caveat] ?? "")).join(", ");
const replicaColumn = (narrower) => ["Each replica", (replica) => inShort(replica, narrower), (text) => el(".replica", {}, text)];

function sizeView(fleet, { set, also, waiting }) {
  const { calibrated, search, gpus_if_unshared: unshared } = fleet;
  const others = fleet.only_gpu && el(".stack", {}, search && searched(search));
  if (also && others) searchInto(others, also, set);
  const options = [fleet.options.length && optionTable(fleet, !others && set), others];
  if (!fleet.feasible) return [callout("bad", el("strong", {}, "No fleet meets this. "), capital(fleet.obstacle)), waiting, options, bullets(fleet.notes)];
  return [
    fleetTiles(fleet),
    unshared != null && callout(unshared === fleet.gpus ? "info" : "warn", "That takes the cached tokens as one prefix that all requests share. ",
      el("strong", {}, `If each has its own history, ${unshared ? `it ${unshared === fleet.gpus ? "still " : ""}takes ${count(unshared, "GPU")}` : "no number of GPUs will do"}`),
      ", and the hit rate may not hold. For such traffic, set “Kind” to chats or agents."),
    fleet.warnings?.length && callout("warn", fleet.warnings.join(" ")),
    calibrated && callout("warn", el("strong", {}, "That is arithmetic on your own figure. "), calibrated.feasible
      ? `The calibrated model says ${count(calibrated.gpus, "GPU")}${calibrated.gpus_lo ? ` (${gpuRange(calibrated)})` : ""}, as a prompt token and an output token do not cost the same.`
      : `The calibrated model finds no such fleet: ${calibrated.obstacle}`),
    fleet.basis_note && callout("info", el("strong", {}, `The limit is ${fleet.limit}. `), `Basis: ${fleet.basis_note}.`),
    fleet.command && settingsCard(fleet),
    waiting,
    fleet.cliff.length && fleetCliff(fleet),
    fleet.levers.length && leverTable(fleet),
    fleet.sensitivity.length && el(".grid", {}, sensitivity(fleet), fleet.cache.length && cacheBars(fleet)),
    fleet.frontier.length && frontier(fleet),
    options,
    section("Working and assumptions",
      el(".card", {}, bullets([...fleet.working, ...fleet.notes.filter((text) => !fleet.warnings.includes(text)),
        fleet.usd_per_gpu_hour && `A GPU costs ${usd(fleet.usd_per_gpu_hour)} an hour (${[fleet.price_provider, fleet.price_as_of].filter(Boolean).join(", ")}).`].filter(Boolean)))),
  ];
}

const settingsCard = (fleet) => el("figure.card.settings", {}, caption("How to run each replica"),
  el("dl.facts", {}, settingsOf(fleet, fleet.narrower).map(({ topic, words, caveat }) => [el("dt", {}, topic), el("dd", {}, words, " ", caveat && badge(caveat, "warn"))])),
  commandLine(fleet.command));

function fleetCliff({ cliff, operating_point: { users, cliff_users, share_of_highest_load: share } }) {
  const [margin, room] = [cliff_users / users - 1, 1 / share - 1];
  return [
    callout(margin < 0.25 && cliff_users ? "warn" : "info", el("strong", {}, `A replica has ${count(Math.round(users), "user")} at the peak. `), cliffWords(cliff_users),
      cliff_users && margin <= 0 && " This fleet meets the demand past it, by computing evicted histories again.",
      ` It is full at ${percent(room)} more traffic.`),
    el(".grid", {}, cliffCharts([{ name: "One replica", ...look(0), curve: cliff }], "concurrency", { marker: users, footnote: "For one replica. The upright line is this plan's load." })),
  ];
}

function leverTable({ levers, gpus, usd_per_month }) {
  const named = ({ lever }) => LEVERS[lever.split(" ")[0]]?.(lever.split(" ")[1]) ?? capital(lever);
  const saved = ({ gpus_with, gpus_without }) => (gpus_with && gpus_without ? gpus_without - gpus_with : null);
  const needed = (value) => (value ? num(value) : "out of reach");
  return table("What each choice saves", [
    ["Choice", named], ["In use", "in_use"], ["GPUs with", "gpus_with", needed], ["GPUs without", "gpus_without", needed], ["GPUs saved", saved],
    ["$ a month saved", (lever) => (saved(lever) > 0 && usd_per_month ? (saved(lever) * usd_per_month) / gpus : null), usd], ["Caveat", "caveat", (text) => text ?? ""],
  ], levers, { footnote: "Each is changed alone, on the same GPU, so the savings do not add up." });
}

function frontier({ frontier: points, narrower, operating_point: at, ...fleet }) {
  const priced = points.every((point) => point.usd_per_month);
  const cost = (one) => (priced ? one.usd_per_month : one.gpus);
  const spot = (one, x, title) => ({ x, y: cost(one), gpus: one.gpus, title, lines: [`${num(one.gpus)} × ${one.gpu}`, inShort(one, narrower), priced && `${usd(one.usd_per_month)} a month`] });
  const steps = points.map((point) => spot(point, point.request_tok_s, `${point.request_tok_s} tokens/s for each user`));
  // A percentile of TPOT has no place among means.
  const plan = at.tpot_ms && !at.percentile && cost(fleet) ? [spot(fleet, 1000 / at.tpot_ms, "This plan")] : [];
  const keys = [{ label: "The cheapest fleet found, and its GPUs", ...look(0) }, ...plan.map(() => ({ label: "This plan", ...look(1) }))];
  const options = () => ({
    x: { type: "log", inset: 24 },
    y: { label: priced ? "$ a month" : "GPUs", labelArrow: false, grid: true, ticks: 5, zero: true, nice: true, tickFormat: tick, insetTop: 12 },
    marks: [
      tickMarks("x", "mean tokens/s for each user", steps.map(({ x }) => x), tick),
      Plot.line(steps, { x: "x", y: "y", stroke: color(0), strokeWidth: 2 }),
      Plot.dot(plan, { x: "x", y: "y", r: 6, symbol: "square", fill: color(1) }),
      Plot.dot(steps, { x: "x", y: "y", r: 4, fill: color(0) }),
      Plot.text(steps, { x: "x", y: "y", text: ({ gpus }) => num(gpus), dy: -14, fontSize: 11.5 }),
    ],
  });
  return el(".grid", {},
    chart("What speed costs", options, { spots: [...steps, ...plan], keys }),
    table("The cheapest fleet at each speed", [
      ["Tokens/s", "request_tok_s"], ["GPUs", "gpus"], COST_COLUMNS[0], ["GPU", ({ gpu }) => (points.some((one) => one.gpu !== fleet.gpu) ? gpu : "")], replicaColumn(narrower),
    ], points, { footnote: `For the same traffic, and the same target for the first token, taken as a mean. ${MARKS_NOTE}` }));
}

function fleetTiles(fleet) {
  const at = fleet.operating_point;
  const counted = fleet.demand.tokens === "output" ? "output only" : "in and out";
  return tiles(
    tile("GPUs", num(fleet.gpus), [
      fleet.method === "calibrated" && `80%: ${gpuRange(fleet) || "…"}`,
      [fleet.gpu, fleet.weight_dtype].filter(Boolean).join(", "), `${count(fleet.replicas, "replica")} of ${count(fleet.gpus / fleet.replicas, "GPU")}`,
    ], "main"),
    tile("Cost a month", usd(fleet.usd_per_month), fleet.usd_per_gpu_hour ? `at ${usd(fleet.usd_per_gpu_hour)} a GPU-hour` : "Give a price"),
    fleet.usd_per_million_tokens && tile("A million tokens", usd(fleet.usd_per_million_tokens), [
      `${num(fleet.demand.tok_s)} tokens/s, ${counted}`, `${num(fleet.tok_s_per_usd_hour)} tokens/s per $/h`,
      fleet.tokens_per_joule && `${num(fleet.tokens_per_joule)} tokens per joule`]),
    at && tile("A replica at peak", `${num(at.req_s)} req/s`, [
      `${num(at.output_tok_s)} output tokens/s`, at.users && `${percent(at.cache_hit)} of prompt tokens cached`,
      `${at.percentile ? `P${at.percentile}` : "Mean"} TTFT ${millis(at.ttft_ms)}, TPOT ${millis(at.tpot_ms)}`]),
    fleet.cache_saves_gpus > 0 && tile("The cache saves", count(fleet.cache_saves_gpus, "GPU"), [
      fleet.cache_saves_usd_per_month && `${usd(fleet.cache_saves_usd_per_month)} a month`,
      `${num(fleet.effective_tokens_per_request)} effective tokens a request`]));
}

async function searchInto(node, also, set) {
  const waiting = el(".card.pending", {}, el("h3", {}, "Cheapest options"), note("Searching GPUs, parallelism and precision…"));
  waiting.style.minHeight = `${searchInto.height ?? 0}px`;
  fill(node, waiting);
  const reply = await also("options");
  if (reply) searchInto.height = fill(node, searched(reply, set)).offsetHeight;
}

const searched = ({ answer, error, command }, set) =>
  (answer?.options.length ? optionTable(answer, set, command) : note(`No other options: ${error ?? answer.obstacle}`));

// An option's formats go to fields of their own, which stay in sight, go with the GPU, and bind no later search.
function optionTable({ options, narrower, notes, only_gpu }, set, command) {
  // A click names no layout. It leads to the first of that GPU and format, but to a large one only if that won outright.
  const isLarge = ({ settings }) => settings.prefill_gpus || settings.dp > 1;
  const leads = (option) => option === options[0]
    || (!isLarge(option) && option === options.find(({ gpu, weight_dtype }) => gpu === option.gpu && weight_dtype === option.weight_dtype));
  const use = ({ gpu: name, weight_dtype, settings }) => button(name, () => set({
    gpu: name, tp: "", pp: "", usd_per_gpu_hour: "", tokens_per_gpu_s: "",
    option_weights: weight_dtype, option_kv: settings.kv_dtype, option_draft: settings.draft_model,
  }), { title: "Use this option" });
  const node = table(only_gpu ? `Options on ${only_gpu}` : "Cheapest options", [
    ["#", (option) => options.indexOf(option) + 1], ["GPU", "gpu", (name, option) => (set && leads(option) ? use(option) : name)], ["GPUs", "gpus"], ...COST_COLUMNS,
    ["80% range", gpuRange], replicaColumn(narrower), ["$ a GPU-hour", "usd_per_gpu_hour", usd], ["Basis", "basis"],
  ], options, { footnote: [MARKS_NOTE, ...notes.filter((text) => /\boptions?\b|^No measurement/i.test(text))].join(" ") });
  node.append(el("details.note", {}, el("summary", {}, "Commands"),
    el(".stack", {}, [command, ...options.map((option) => option.command)].filter(Boolean).map(commandLine))));
  return node;
}

function sensitivity({ sensitivity: rows, gpus }) {
  const sides = [{ key: "low", label: "Input lowered", color: color(0), symbol: "circle" }, { key: "high", label: "Input raised", color: color(1), symbol: "square" }];
  const needed = (value) => (value == null ? "out of reach" : count(value, "GPU"));
  const name = ({ input }) => (input === "rate" && rows.some((row) => row.input === "turns") ? "New conversations/s" : (INPUT_NAMES[input] ?? input));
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
