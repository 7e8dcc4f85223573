// The report of one run or many: the verdict, the curves, the model against the measurements, and each sweep.

const FIRST_SHOWN = 4;
// Keeps a date on one line.
const unbroken = (text) => text.replace(/(?<=\d)-(?=\d)/g, "-\u2060");

function reportView({ sweeps, fleets, notes, model }) {
  const production = fleets.map((fleet) => fleetView(fleet, model));
  if (!sweeps.length) return [notes.map((text) => callout("warn", text)), production];
  sweeps = sweeps.map((sweep, index) => ({ ...sweep, ...look(index) }));
  const opened = new Set([sweeps[0], ...sweeps.filter((sweep) => sweep.invalid).slice(0, FIRST_SHOWN)]);
  const predicted = parity(sweeps, model);
  return [
    production,
    section("Verdict", verdict(sweeps), notes.map((text) => callout("warn", text))),
    sweeps.some((sweep) => sweep.axis) && section("Under load", loadCharts(sweeps, model)),
    sweeps.length > 1 && section("Side by side", verdictTable(sweeps)),
    predicted && section("Predicted against measured", predicted),
    section("Levels, flags and method", sweeps.map((sweep) => sweepDetails(sweep, opened.has(sweep)))),
  ];
}

function verdict(sweeps) {
  const body = el(".stack", {}, verdictTiles(sweeps[0]));
  const pick = el("select", { "aria-label": "Sweep", onchange: () => fill(body, verdictTiles(sweeps[pick.selectedIndex])) },
    sweeps.map((sweep) => el("option", {}, sweep.name)));
  const others = sweeps.filter((sweep) => sweep.invalid).map((sweep) =>
    `${sweep.name}: at ${loadsOf(sweep.points.filter((point) => !point.valid))}`);
  return [
    el(".row", {}, sweeps.length > 1 ? pick : el("p.lead", {}, sweeps[0].name)),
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
  const cost = best?.usd_per_million_output_tokens;
  const reasons = d3.groups(points.flatMap((point) => point.flags.map((flag) => ({ ...flag, point }))), (flag) => flag.severity + flag.code)
    .map(([, flags]) => flags).sort(([a], [b]) => a.severity.localeCompare(b.severity));
  const reason = (flags) => [
    el(`strong.${flags[0].severity}`, {}, `${flags[0].severity === "error" ? "Invalid" : "Warning"} at ${loadsOf(flags.map(({ point }) => point))}. `),
    flags.length > 1 ? `At ${loadOf(flags.at(-1).point)}: ${flags.at(-1).evidence}` : capital(flags[0].evidence),
  ];
  return [
    tiles(
      level("Highest trusted load", trusted, "No level can be trusted"),
      level("Knee", knee, "No plateau among the trusted levels", knee && "More load adds little"),
      level("Best load on target", best, "No trusted level is shown to meet it", sweep.target, "main"),
      tile("Its cost", usd(cost), cost == null ? best && (sweep.price ?? "No price: give --usd-per-gpu-hour") : ["a million output tokens", unbroken(sweep.price)]),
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
    ["Output tokens/s there", ({ best }) => best?.output_tok_s], ["$ an hour", ({ best }) => best?.usd_per_hour, usd],
    ["Tokens/s per $ an hour", ({ best }) => best?.tok_s_per_usd_hour],
    ["$ a million output tokens", ({ best }) => best?.usd_per_million_output_tokens, usd],
    ["Invalid", "invalid"], ["Warned", "warned"],
  ], sweeps);
}

function loadCharts(sweeps, model) {
  const drawable = sweeps.filter((sweep) => sweep.axis);
  // Many lines hide one another. Start with the first, and with those that have invalid points to show.
  const first = drawable.length <= 6 ? drawable : d3.sort(drawable, (sweep) => !(sweep === drawable[0] || sweep.invalid)).slice(0, FIRST_SHOWN);
  const shown = new Set(first);
  const charts = el(".stack");
  let statistic = "mean";
  const draw = () => fill(charts, d3.groups(drawable.filter((sweep) => shown.has(sweep)), (sweep) => sweep.axis).map(([axis, series]) => {
    const prices = [...new Set(series.map((sweep) => sweep.price).filter(Boolean))];
    return el(".grid", {},
      curves(series, axis, "output_tok_s"),
      series.some((sweep) => sweep.points.every((point) => point.output_tok_s == null)) && curves(series, axis, "req_s"),
      curves(series, axis, "request_tok_s"),
      curves(series, "request_tok_s", "output_tok_s", { title: "Throughput against per-user speed" }),
      ["e2e", "ttft"].map((name) => curves(series, axis, `${name}_${statistic}_ms`) ?? note(`These results have no ${statistic} ${name.toUpperCase()}.`)),
      curves(series, axis, "tok_s_per_usd_hour", { footnote: unbroken(prices.join(" · ")) }));
  }));
  const toggle = (sweep) => () => {
    if (!shown.delete(sweep)) shown.add(sweep);
    draw();
  };
  const boxes = (some) => el("ul.legend", {}, some.map((sweep) => el("li", {},
    el("label", {}, el("input", { type: "checkbox", checked: shown.has(sweep), onchange: toggle(sweep) }), swatch(sweep), sweep.name))));
  const rest = drawable.filter((sweep) => !shown.has(sweep));
  draw();
  return [
    boxes(first),
    rest.length && el("details", {}, el("summary.note", {}, count(rest.length, "more sweep")), boxes(rest)),
    el(".row.apart", {},
      legend([drawable.some((sweep) => sweep.curve.length) && { ...BAND_KEY, label: `${model}, with its 80% band` }, WHISKER_KEY, INVALID_KEY].filter(Boolean)),
      choice("Latency statistic", STATISTICS, statistic, (chosen) => { statistic = chosen; draw(); })),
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
  return charts.length && [note(`${model}. On the diagonal, prediction equals measurement; bars are 80% intervals. ${caution}`), el(".grid", {}, charts)];
}

const REPORT_FIGURES = [
  ["First sweep", ({ sweeps }) => sweeps[0]?.name, (name) => el(".prose", {}, name)],
  ["Headroom at the peak", ({ fleets }) => fleets[0]?.headroom?.value],
  ["Best load", ({ sweeps }) => sweeps[0]?.best && loadOf(sweeps[0].best)],
  ["Output tokens/s", ({ sweeps }) => sweeps[0]?.best?.output_tok_s],
  ["$ a million output tokens", ({ sweeps }) => sweeps[0]?.best?.usd_per_million_output_tokens, usd],
];
