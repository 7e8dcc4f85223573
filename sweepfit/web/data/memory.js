// Will it fit: memory on each device, a token's way through the layers, and what each context needs.

const gib = (bytes) => (bytes == null ? null : bytes / 2 ** 30);
const inGib = (bytes) => withUnit("GiB")(gib(bytes));
const layerRange = (part) => (part.first_layer == null ? "no layers" : `layers ${part.first_layer}–${part.last_layer}`);

const CONTENTS = [
  { key: "weights_bytes", label: "Weights", color: color(0) },
  { key: "kv_bytes", label: "KV cache", color: color(1) },
  { key: "activations_bytes", label: "Activations", color: color(2) },
  { key: "reserve_bytes", label: "Reserve", color: "var(--edge)" },
];
const TIMES = [["memory_ms", "memory"], ["compute_ms", "compute"], ["overhead_ms", "overhead"], ["transfer_ms", "transfer"]];

const spills = ({ fits, context }, { cards_max_context }) => fits && cards_max_context != null && context > cards_max_context;
const countingRam = ({ devices }) => (devices[0].name === "CPU" ? ", counting RAM" : "");
const fitting = (at, answer) => (!at.fits ? "no" : spills(at, answer) ? "only with RAM" : "yes");

// On the cards alone, where there are any, and what sets it.
function longest({ cards_max_context, max_context, model_max_context: allowed }) {
  const held = cards_max_context ?? max_context;
  return allowed && allowed <= held ? { tokens: allowed, limit: "the model" } : { tokens: held, limit: "memory" };
}

const MEMORY_FIGURES = [
  ["Fits", (answer) => fitting(answer, answer)], ["Missing, GiB", (answer) => gib(answer.missing_bytes || null)],
  ["Weights, GiB", (answer) => gib(answer.weights_bytes)], ["Longest context", (answer) => longest(answer).tokens],
  ["Limited by", (answer) => longest(answer).limit], ["Tokens/s", (answer) => answer.tok_s],
];

function verdictTile(answer) {
  const { fits, devices, context, sequences, model_max_context: allowed } = answer;
  const cards = d3.groups(devices.filter(({ name }) => name !== "CPU"), ({ name, capacity_bytes }) => `${name} (${inGib(capacity_bytes)})`)
    .map(([card, alike]) => `${d3.sum(alike, (one) => one.count)} × ${card}`.replace(/^1 × /, ""));
  const on = cards.length && `on ${cards.join(" and ")}`;
  if (!fits) return tile("Verdict", "Does not fit", [on, answer.missing_bytes && `${inGib(answer.missing_bytes)} missing`], "bad");
  const [spilled, beyond] = [spills(answer, answer), allowed && context > allowed];
  return tile("Verdict", spilled ? "Spills into RAM" : beyond ? "Fits in memory" : answer.cards_max_context == null ? "It fits in RAM" : "It fits", [
    on, `with ${answer.engine}, at ${sequences > 1 ? `${num(sequences)} × ` : ""}${num(context)} tokens`,
    spilled && `${layerRange(devices[0])} run on the CPU`, beyond && `the model takes only ${num(allowed)}`,
  ], spilled || beyond ? "warn" : "good");
}

function contextTile(answer) {
  const { cards_max_context: held, max_context, model_max_context: allowed } = answer;
  const { tokens, limit } = longest(answer);
  const withRam = Math.min(max_context, allowed ?? Infinity);
  return tile(held == null ? "Longest context" : "Longest context on the cards", tokens ? num(tokens) : "None", [
    `${answer.sequences > 1 ? `for each of ${num(answer.sequences)}, ` : ""}limited by ${limit}`,
    limit === "memory" ? (allowed ? `the model takes ${num(allowed)}` : "the model's limit is not known") : held > tokens && `memory holds ${num(held)}`,
    withRam > tokens && `${num(withRam)} by spilling into RAM`,
  ]);
}

function memoryView(answer, { set }) {
  const { devices, stages, another_card: another } = answer;
  return [
    tiles(
      verdictTile(answer),
      answer.tok_s && tile("Speed for one sequence", `${num(answer.tok_s)} tokens/s`, [answer.tok_s_lo && `80%: ${between(answer.tok_s_lo, answer.tok_s_hi)}`, `Basis: ${answer.basis}`], "main"),
      tile("Weights", inGib(answer.weights_bytes), [`${COMPACT.format(answer.params)} parameters in ${answer.weight_dtype}, ${COMPACT.format(answer.active_params)} active`,
        `${num((8 * answer.weights_bytes) / answer.params)} bits each, on average`]),
      tile("KV cache", inGib(answer.kv_bytes_per_sequence), [`for one sequence, in ${answer.kv_dtype === "auto" ? "16 bits" : answer.kv_dtype}`,
        `room for ${num(answer.max_sequences)}${countingRam(answer)}`]),
      contextTile(answer)),
    another?.verdict && callout("info", el("strong", {}, "Would another card help? "), another.verdict),
    deviceBars(devices),
    stages?.length && pipeline(stages),
    contextTable(answer, set),
    deviceTable(devices),
    stages?.length && stageTable(stages),
    answer.notes.length && section("Assumptions", el(".card", {}, bullets(answer.notes))),
  ];
}

const deviceName = (device) => (device.count > 1 ? `${device.name}, each of ${device.count}` : device.name);

function deviceBars(devices) {
  const rows = devices.map((device) => ({
    label: `${deviceName(device)} · ${layerRange(device)}`,
    parts: Object.fromEntries(CONTENTS.map(({ key }) => [key, gib(device[key])])),
    capacity: gib(device.capacity_bytes),
    text: device.free_bytes < 0 ? `${inGib(-device.free_bytes)} over` : `${num(gib(device.free_bytes))} of ${inGib(device.capacity_bytes)} free`,
  }));
  return bars("Memory on each device", rows, CONTENTS, { unit: "GiB", format: withUnit("GiB"), limit: "capacity" });
}

function deviceTable(devices) {
  const sizes = [...CONTENTS, { key: "free_bytes", label: "Free" }, { key: "capacity_bytes", label: "Capacity" }];
  return table("Devices", [["Device", deviceName], ["Layers", layerRange], ...sizes.map(({ key, label }) => [`${label}, GiB`, (row) => gib(row[key])])], devices);
}

function stageTable(stages) {
  return table("Time for one token", [
    ["Device", "device"], ["Layers", layerRange], ...TIMES.map(([key, word]) => [`${capital(word)}, ms`, key]),
    ["Total, ms", "total_ms"], ["So far, ms", "elapsed_ms"],
  ], stages);
}

function contextTable(answer, set) {
  const { contexts, context } = answer;
  const apply = (tokens) => button(`${num(tokens / 1024)}K`, () => set({ context: tokens }), { id: `context-${tokens}`, "aria-label": `Use a context of ${tokens} tokens` });
  const node = table("Contexts", [
    ["Context, tokens", "context", set ? apply : num],
    ["Fits", (row) => fitting(row, answer), (text) => badge(text, { yes: "good", no: "bad" }[text] ?? "warn")],
    ["KV cache, GiB", (row) => gib(row.kv_bytes)], ["Missing, GiB", (row) => gib(row.missing_bytes || null)],
    [`Sequences that fit${countingRam(answer)}`, "max_sequences"], ["Tokens/s", "tok_s"], ["Basis", "basis"],
    ["Note", (row) => (row.beyond_model ? "beyond the model's limit" : "")],
  ], contexts, { rowClass: (row) => (row.context === context ? "chosen" : null), footnote: set && "Click a row to use its context." });
  for (const row of set ? node.querySelectorAll("tbody tr") : []) {
    row.style.cursor = "pointer";
    row.onclick = (event) => event.target.closest("button") || row.querySelector("button").click();
  }
  return node;
}

function pipeline(stages) {
  const whole = stages.at(-1).elapsed_ms;
  const meter = el("progress", { max: whole, "aria-label": "Time so far" });
  const status = el("p", { role: "status" });
  let step;
  const [back, next] = [button("Back", () => go(step - 1)), button("Next", () => go(step + 1), { class: "primary" })];
  const boxes = stages.map((stage, index) => el("li", {}, button([
    el("strong", {}, stage.device), el("span.note", {}, capital(layerRange(stage))),
    el("span.layers", {}, d3.range(Math.min(100, stage.last_layer - stage.first_layer + 1)).map(() => el("i"))),
    el("span", {}, millis(stage.total_ms)),
  ], () => go(index))));
  const hops = stages.slice(0, -1).map((stage) => el("li.hop", {},
    el("strong", { "aria-hidden": "true" }, "→"), `${num(stage.passed_bytes / 1024)} KiB of activations`));
  function go(index) {
    step = Math.max(0, Math.min(index, stages.length - 1));
    const stage = stages[step];
    boxes.forEach((box, i) => {
      box.classList.toggle("ahead", i > step);
      box.firstChild.setAttribute("aria-current", i === step ? "step" : "false");
    });
    back.setAttribute("aria-disabled", step === 0);
    next.setAttribute("aria-disabled", step === stages.length - 1);
    meter.value = stage.elapsed_ms;
    fill(status, el("strong", {}, `${millis(stage.elapsed_ms)} of ${millis(whole)}`),
      ` after step ${step + 1} of ${stages.length}. ${stage.device}: ${TIMES.map(([key, word]) => `${word} ${millis(stage[key])}`).join(", ")}.`);
  }
  go(0);
  return el("figure.card", {}, caption("One token's way through the layers"),
    el("ol.pipeline", {}, boxes.map((box, i) => [box, hops[i]])), meter,
    el(".row.apart", {}, status, stages.length > 1 && el(".row", {}, back, next)));
}
