// The report of one run or many: the verdict, the curves, the model against the measurements, and each sweep.

const FIRST_SHOWN = 4;
// Keeps a date on one line.
const unbroken = (text) => text.replace(/(?<=\d)-(?=\d)/g, "-\u2060");

// What the reader has picked, by name. It outlives the answer, which each key in the form replaces.
const PICKED = { sweep: null, statistic: "mean", ticked: new Map(), open: new Map() };

function keptOpen(name, details) {
  details.open = PICKED.open.get(name) ?? details.open;
  details.addEventListener("toggle", () => PICKED.open.set(name, details.open));
  return details;
}

function reportView({ sweeps, fleets, model, leaders, verdict_html }) {
  // standings.py wrote this, with every name escaped.
  const lead = Object.assign(el("section.verdict"), { innerHTML: verdict_html });
  lead.querySelectorAll("details").forEach((details) => keptOpen("ranking", details));
  const production = fleets.map((fleet) => fleetView(fleet, model));
  if (!sweeps.length) return [lead, production];
  // Many lines hide one another. Start with the rivals, or else with the leader and those that have invalid points.
  const rivals = d3.sort(leaders).map((index) => sweeps[index]);
  const ordered = [...new Set([...rivals, ...sweeps.filter((sweep) => sweep.invalid), ...sweeps])];
  const first = sweeps.length <= 6 ? sweeps : ordered.slice(0, Math.min(8, Math.max(FIRST_SHOWN, rivals.length)));
  const order = new Map([...new Set([...first, ...sweeps])].map((sweep, place) => [sweep, place]));
  sweeps = sweeps.map((sweep) => ({ ...sweep, ...look(order.get(sweep)), atFirst: first.includes(sweep) }));
  const opened = new Set([sweeps[0], ...sweeps.filter((sweep) => sweep.invalid).slice(0, FIRST_SHOWN)]);
  const predicted = parity(sweeps, model);
  return [
    lead,
    production,
    section(sweeps.length > 1 ? "Run by run" : "The run", verdict(sweeps, sweeps[leaders[0]])),
    sweeps.some((sweep) => sweep.axis) && section("Under load", loadCharts(sweeps, model)),
    sweeps.length > 1 && section("Side by side", verdictTable(sweeps)),
    predicted && section("Predicted against measured", predicted),
    section("Levels, flags and method", sweeps.map((sweep) => sweepDetails(sweep, opened.has(sweep)))),
  ];
}

function verdict(sweeps, leader) {
  const [body, name] = [el(".stack"), el(sweeps.length > 1 ? "h3.paper" : "h3")];
  const show = (sweep) => [fill(body, verdictTiles(sweep)), fill(name, sweep.name)];
  const pick = el("select.screen", { "aria-label": "Sweep", onchange() {
    PICKED.sweep = sweeps[pick.selectedIndex].name;
    show(sweeps[pick.selectedIndex]);
  } }, sweeps.map((sweep) => el("option", {}, sweep.name)));
  pick.selectedIndex = sweeps.indexOf(sweeps.find((sweep) => sweep.name === PICKED.sweep) ?? leader);
  show(sweeps[pick.selectedIndex]);
  const others = sweeps.filter((sweep) => sweep.invalid).map((sweep) =>
    `${sweep.name}: at ${loadsOf(sweep.points.filter((point) => !point.valid))}`);
  return [
    el(".row", {}, sweeps.length > 1 && pick, name),
    body,
    sweeps.length > 1 && others.length && callout("bad", el("strong", {}, "Invalid, and left out of every line and headline"),
      bullets(others.length > 6 ? [...others.slice(0, 5), `and points of ${others.length - 5} more sweeps, listed below`] : others)),
  ];
}

function verdictTiles(sweep) {
  const { trusted, knee, best, points, invalid, warned } = sweep;
  const speed = (point) => (point.output_tok_s == null ? withUnit("requests/s")(point.req_s) : withUnit("output tokens/s")(point.output_tok_s));
  const level = (label, point, otherwise, detail, tone) =>
    tile(label, point ? loadOf(point) : "None", [point ? speed(point) : otherwise, detail], tone);
  const cost = (best ?? trusted)?.usd_per_million_output_tokens;
  const reasons = d3.groups(points.flatMap((point) => point.flags.map((flag) => ({ ...flag, point }))), (flag) => flag.severity + flag.code)
    .map(([, flags]) => flags).sort(([a], [b]) => a.severity.localeCompare(b.severity));
  const reason = (flags) => [
    el(`strong.${flags[0].severity}`, {}, `${flags[0].severity === "error" ? "Invalid" : "Warning"} at ${loadsOf(flags.map(({ point }) => point))}. `),
    flags.length > 1 ? `At ${loadOf(flags.at(-1).point)}: ${flags.at(-1).evidence}` : capital(flags[0].evidence),
  ];
  return [
    tiles(
      level("Highest trusted load", trusted, sweep.axis ? "No level can be trusted" : "The results do not state the load"),
      level("Knee", knee, "No plateau among the trusted levels", knee && "More load adds little"),
      level("Best load on target", best, `It ${sweep.unmet}`, sweep.target, "main"),
      tile("Its cost", usd(cost), cost == null ? best && (sweep.price ?? "Give a price for a GPU-hour") : [`a million output tokens${best ? "" : `, off target at ${loadOf(trusted)}`}`, unbroken(sweep.price)]),
      tile("Flagged", invalid ? `${invalid} invalid` : warned ? `${warned} warned` : "Nothing",
        `${invalid && warned ? `and ${warned} warned, ` : ""}of ${count(points.length, "point")}`, invalid ? "bad" : warned ? "warn" : "good")),
    bullets(reasons.map(reason)),
  ];
}

function verdictTable(sweeps) {
  const load = (key) => (sweep) => sweep[key] && loadOf(sweep[key]);
  return table("Every sweep", [
    ["Sweep", "name", (name, sweep) => el(".named", {}, swatch(sweep), name)],
    ["Highest trusted", load("trusted")], ["Knee", load("knee")], ["Best on target", load("best")],
    ["Output tokens/s there", ({ best }) => best?.output_tok_s], ["$ an hour", "usd_per_hour", usd],
    ["Tokens/s per $ an hour", ({ best }) => best?.tok_s_per_usd_hour],
    ["$ a million output tokens", ({ best }) => best?.usd_per_million_output_tokens, usd],
    ["$ a million, off target", ({ best, trusted }) => (best ? null : trusted?.usd_per_million_output_tokens), usd],
    ["Invalid", "invalid"], ["Warned", "warned"],
  ], sweeps);
}

function loadCharts(sweeps, model) {
  const drawable = sweeps.filter((sweep) => sweep.axis);
  const ticked = (sweep) => PICKED.ticked.get(sweep.name) ?? sweep.atFirst;
  const charts = el(".stack");
  const draw = () => fill(charts, d3.groups(drawable.filter(ticked), (sweep) => sweep.axis).map(([axis, series]) => {
    const prices = [...new Set(series.map((sweep) => sweep.price).filter(Boolean))];
    return el(".grid", {},
      curves(series, axis, "output_tok_s"),
      series.some((sweep) => sweep.points.every((point) => point.output_tok_s == null)) && curves(series, axis, "req_s"),
      curves(series, axis, "request_tok_s"),
      curves(series, "request_tok_s", "output_tok_s", { title: "Throughput against per-user speed" }),
      ["e2e", "ttft"].map((name) => curves(series, axis, `${name}_${PICKED.statistic}_ms`) ?? note(`These results have no ${PICKED.statistic} ${name.toUpperCase()}.`)),
      curves(series, axis, "tok_s_per_usd_hour", { footnote: unbroken(prices.join(" · ")) }));
  }));
  const toggle = (sweep) => (event) => {
    PICKED.ticked.set(sweep.name, event.target.checked);
    draw();
  };
  const boxes = (some) => el("ul.legend.screen", {}, some.map((sweep) => el("li", {},
    el("label", {}, el("input", { type: "checkbox", checked: ticked(sweep), onchange: toggle(sweep) }), swatch(sweep), sweep.name))));
  const rest = drawable.filter((sweep) => !sweep.atFirst);
  draw();
  return [
    boxes(drawable.filter((sweep) => sweep.atFirst)),
    rest.length && keptOpen("lines", el("details.screen", {}, el("summary.note", {}, count(rest.length, "more sweep")), boxes(rest))),
    el(".row.apart.screen", {},
      legend([drawable.some((sweep) => sweep.curve.length) && { ...BAND_KEY, label: `${model}, with its 80% band` }, ...MARK_KEYS, WHISKER_KEY, INVALID_KEY].filter(Boolean)),
      choice("Latency statistic", STATISTICS, PICKED.statistic, (statistic) => { PICKED.statistic = statistic; draw(); })),
    charts,
  ];
}

function parity(sweeps, model) {
  const charts = ["output_tok_s", "tpot_mean_ms", "ttft_mean_ms"].map((key) => {
    const { title, label, format } = MEASURES[key];
    const spots = sweeps.flatMap((sweep) => sweep.points
      .filter((point) => point.valid && point[key] > 0 && point[`pred_${key}`] > 0)
      .map((point) => {
        const [y, low, high] = ["", "_lo", "_hi"].map((end) => point[`pred_${key}${end}`]);
        const lines = [`Measured: ${format(point[key])}`, `Predicted: ${format(y)}`, `80%: ${between(low, high)}`];
        return { x: point[key], y, low, high, sweep, title: `${levelName(point)} · ${sweep.name}`, lines };
      }));
    const domain = roomFor(spots.flatMap(({ x, y, low, high }) => [x, y, low, high]));
    const ticks = MEASURES[key].latency ? millis : tick;
    const ink = ({ sweep }) => sweep.color;
    const options = (width) => ({
      x: { type: "log", domain }, y: { type: "log", domain }, color: { type: "identity" }, symbol: { type: "identity" },
      marks: [
        logAxis("x", `measured ${label}`, domain, width / 65, ticks),
        logAxis("y", `predicted ${label}`, domain, 6, ticks),
        Plot.line(domain.map((value) => [value, value]), { strokeOpacity: 0.5, strokeWidth: 1 }),
        Plot.ruleX(spots, { x: "x", y1: "low", y2: "high", stroke: ink, strokeOpacity: 0.6 }),
        Plot.dot(spots, { x: "x", y: "y", r: 3.5, fill: ink, symbol: ({ sweep }) => sweep.symbol }),
      ],
    });
    const keys = [...new Set(spots.map(({ sweep }) => sweep))].map((sweep) => ({ ...sweep, label: sweep.name }));
    return spots.length && chart(title, options, { spots, keys, showKeys: false });
  }).filter(Boolean);
  const caution = "A model agrees best with the points that it was fitted to: “sweepfit fit” gives its error on points that it has not seen.";
  return charts.length && [note(`${model}. On the diagonal, prediction equals measurement; bars are 80% intervals. ${caution}`), el(".grid.shared-keys", {}, charts),
    el(sweeps.length > 8 ? ".paper" : "div", {}, legend(sweeps.filter((sweep) => sweep.points.some((point) => point.valid && point.pred_output_tok_s)).map((sweep) => ({ ...sweep, label: sweep.name }))))];
}

const leadingRun = ({ sweeps, leaders }) => sweeps[leaders[0]];
const REPORT_FIGURES = [
  ["Leading run", (answer) => leadingRun(answer)?.name, (name) => el(".prose", {}, name)],
  ["Headroom at the peak", ({ fleets }) => fleets[0]?.headroom?.value],
  ["Best load", (answer) => leadingRun(answer)?.best && loadOf(leadingRun(answer).best)],
  ["Output tokens/s", (answer) => leadingRun(answer)?.best?.output_tok_s],
  ["$ a million output tokens", (answer) => leadingRun(answer)?.best?.usd_per_million_output_tokens, usd],
];
