// Measured points and predicted curves against load. A series is {name, color, symbol, points, curve}, and may name its knee and trusted points.

const MEASURES = {
  concurrency: { label: "concurrent users", log: true },
  request_rate: { label: "requests/s", log: true },
  output_tok_s: { title: "System throughput", label: "output tokens/s", format: withUnit("tokens/s") },
  req_s: { title: "Requests served", label: "requests/s", format: withUnit("requests/s") },
  request_tok_s: { title: "Speed for one request", label: "tokens/s for one request", format: withUnit("tokens/s for one request") },
  tok_s_per_usd_hour: { title: "Throughput for the money", label: "tokens/s per $ an hour", format: withUnit("tokens/s per $ an hour") },
};
const STATISTICS = [["mean", "Mean"], ["p50", "P50"], ["p95", "P95"], ["p99", "P99"]];
for (const [name, title] of [["e2e", "End-to-end latency"], ["ttft", "Time to first token"], ["tpot", "Time per output token"]]) {
  for (const [statistic, word] of STATISTICS) {
    const label = name.toUpperCase();
    const format = (ms) => `${word} ${name.toUpperCase()} ${millis(ms)}`;
    MEASURES[`${name}_${statistic}_ms`] = { title: `${title}, ${word.replace("M", "m")}`, label, format, log: true, latency: name };
  }
}

const INVALID_KEY = { label: "Invalid: in no line, fit or headline", color: "var(--bad)", symbol: "times" };
const BAND_KEY = { label: "Model, with its 80% band", color: "var(--muted)", symbol: "dashes" };
const WHISKER_KEY = { label: "P50 to P99", color: "var(--muted)", symbol: "whisker" };
const MARK_KEYS = [["knee", "Knee"], ["trusted", "Highest trusted level"]].map(([symbol, label]) => ({ label, symbol, color: "var(--text)" }));

function loadOf(row) {
  if (row.concurrency) return count(row.concurrency, "user");
  return row.request_rate ? `${num(row.request_rate)} ${row.load_unit ?? "req/s"}` : row.prompt_source === "trace" ? "the trace's load" : "an unstated load";
}

// Such as "1, 4 and 8 users".
function loadsOf(rows) {
  const loads = [...new Set(rows.map(loadOf))];
  return new Intl.ListFormat("en-GB").format(loads.map((load, i) => (i < loads.length - 1 ? load.replace(/(?<=\d) .*/, "") : load)));
}

function curves(series, xKey, yKey, { title = MEASURES[yKey].title, showKeys = false, marker, footnote } = {}) {
  const [x, y] = [MEASURES[xKey], MEASURES[yKey]];
  const usable = (value, { log }) => value != null && (value > 0 || !log);
  const place = (rows, prefix, one) => (rows ?? [])
    .map((row) => ({ row, one, x: row[prefix + xKey] ?? (x.title ? null : row[xKey]), y: row[prefix + yKey] }))
    .filter((spot) => usable(spot.x, x) && usable(spot.y, y));
  const drawn = series.map((one) => ({ ...one, measured: place(one.points, "", one), model: place(one.curve, "pred_", one) }));
  const [measured, model] = [drawn.flatMap((one) => one.measured), drawn.flatMap((one) => one.model)];
  if (!measured.length && !model.length) return null;
  const invalid = measured.filter(({ row }) => !row.valid);
  const marked = ({ symbol }) => measured.filter(({ row, one }) => one[symbol] && one[symbol].point_id === row.point_id);
  const loads = [...measured, ...model].map((spot) => spot.x);
  const heights = roomFor([
    ...measured.flatMap(({ y: value, row }) => [value, ...(row.valid ? [row[`${y.latency}_p50_ms`], row[`${y.latency}_p99_ms`]] : [])]),
    ...model.flatMap(({ row }) => [row[`pred_${yKey}_lo`], row[`pred_${yKey}_hi`]]),
  ]);
  const options = (width) => ({
    x: x.log ? { type: "log", inset: 10 } : { label: x.label, labelArrow: false, tickFormat: tick, ticks: width / 80, nice: true, zero: true },
    y: y.log ? { type: "log", domain: heights } : { label: y.label, labelArrow: false, grid: true, ticks: 5, zero: true, nice: true, tickFormat: tick },
    marks: [
      x.log && loadAxis(x.label, loads, width),
      y.log && logAxis("y", y.label, heights, 7, millis),
      marker && !x.title && Plot.ruleX([marker], { strokeOpacity: 0.5, strokeDasharray: "2 3" }),
      drawn.map((one) => modelMarks(one, yKey, !x.title)),
      drawn.map((one) => measuredMarks(one, y.latency)),
      MARK_KEYS.map((key) => Plot.dot(marked(key), { x: "x", y: "y", r: 9, symbol: key.symbol === "knee" ? "diamond2" : "circle", stroke: (spot) => spot.one.color, className: key.symbol })),
      Plot.dot(invalid, { x: "x", y: "y", r: 7, stroke: (spot) => spot.one.color, fill: "var(--card)", strokeDasharray: "2 2", strokeWidth: 1 }),
      Plot.dot(invalid, { x: "x", y: "y", symbol: "times", r: 3.5, stroke: "var(--bad)", strokeWidth: 2, className: "invalid-point" }),
    ],
    color: { type: "identity" },
  });
  const spots = [
    ...measured.map((spot) => ({ ...spot, ...measuredTip(spot, xKey, yKey) })),
    ...drawn.filter((one) => !one.measured.length).flatMap((one) => one.model).map((spot) => ({ ...spot, ...modelTip(spot, yKey) })),
  ];
  const keys = [
    ...drawn.filter((one) => one.measured.length || one.model.length).map((one) => ({ ...one, label: one.name })),
    ...MARK_KEYS.filter((key) => marked(key).length),
    model.length && BAND_KEY, invalid.length && INVALID_KEY, measured.some(({ row }) => row[`${y.latency}_p99_ms`]) && WHISKER_KEY,
  ].filter(Boolean);
  return chart(title, options, { spots, keys, showKeys, footnote });
}

function roomFor(values) {
  const [low, high] = d3.extent(values.filter((value) => value > 0));
  return [low / 1.25, high * 1.25];
}

function loadAxis(label, loads, width) {
  const [low, high] = d3.extent(loads);
  const powers = d3.range(Math.ceil(Math.log2(low)), Math.floor(Math.log2(high)) + 1).map((power) => 2 ** power);
  const ticks = powers.length < 3 ? [...new Set([low, ...powers, high])] : powers;
  return tickMarks("x", label, thinned(ticks, width / 36), tick);
}

function modelMarks({ model, measured, color }, key, withBand) {
  const end = (name) => (spot) => spot.row[`pred_${key}_${name}`];
  return [
    withBand ? Plot.areaY(model, { x: "x", y1: end("lo"), y2: end("hi"), fill: color, fillOpacity: 0.14, className: "band" }) : null,
    Plot.line(model, { x: "x", y: "y", stroke: color, strokeWidth: measured.length ? 1.2 : 2, strokeDasharray: "5 4" }),
  ];
}

function measuredMarks({ measured, color, symbol }, latency) {
  const valid = measured.filter(({ row }) => row.valid);
  // Repeats of a level share one place on the line.
  const levels = d3.groups(valid, ({ row }) => row.concurrency ?? row.request_rate)
    .map(([, spots]) => [d3.median(spots, (spot) => spot.x), d3.median(spots, (spot) => spot.y)]);
  const tail = (statistic) => (spot) => spot.row[`${latency}_${statistic}_ms`] || null;
  return [
    latency ? Plot.ruleX(valid, { x: "x", y1: tail("p50"), y2: tail("p99"), stroke: color, strokeOpacity: 0.7, marker: "tick" }) : null,
    Plot.line(levels, { stroke: color, strokeWidth: 2, className: "measured-line" }),
    Plot.dot(valid, { x: "x", y: "y", r: 4, symbol, fill: color, stroke: "var(--card)", strokeWidth: 1 }),
  ];
}

function measuredTip({ row, one }, xKey, yKey) {
  const { latency } = MEASURES[yKey];
  const keys = latency ? STATISTICS.map(([statistic]) => `${latency}_${statistic}_ms`) : [yKey, xKey, "output_tok_s"];
  const figure = (key) => {
    const interval = between(row[`${key}_lo`], row[`${key}_hi`]);
    return row[key] != null && MEASURES[key].format && MEASURES[key].format(row[key]) + (interval && ` (95%: ${interval})`)
      + (row.few_samples?.includes(key) ? " (few requests)" : "");
  };
  const reasons = row.flags.map((flag) => el(`span.${flag.severity}`, {}, `${flag.severity === "error" ? "Invalid" : "Warning"}: ${flag.evidence}`));
  const price = yKey === "tok_s_per_usd_hour" && `at ${usd(row.usd_per_hour)} an hour`;
  return { title: `${loadOf(row)} · ${one.name}`, lines: [...[...new Set(keys)].map(figure), price, ...reasons] };
}

function modelTip({ row, one }, key) {
  const interval = between(row[`pred_${key}_lo`], row[`pred_${key}_hi`]);
  return { title: `${loadOf(row)} · ${one.name}`, lines: [MEASURES[key].format(row[`pred_${key}`]), interval && `80%: ${interval}`, row.limit && `Limited by ${row.limit}`] };
}
