// One sweep, level by level: its figures, outcomes and flags, the timelines of flagged levels, and its method.

const OUTCOMES = [
  { key: "succeeded", label: "Succeeded", color: color(0) },
  { key: "unfinished", label: "Healthy when the window closed", color: "var(--edge)" },
  { key: "timeouts", label: "Timed out", color: color(3) },
  { key: "failed", label: "Failed", color: "var(--bad)" },
];
const PHASES = [
  { key: "waiting", label: "Waiting for the first token", color: color(1) },
  { key: "streaming", label: "Streaming", color: color(0) },
  { key: "silent", label: "Silent after its last token", color: "var(--edge)" },
];

const levelName = (point) => loadOf(point) + (point.repeat ? `, repeat ${point.repeat + 1}` : "");

function statusBadge(point) {
  if (!point.valid) return badge("invalid", "bad");
  return point.flags.length ? badge("warning", "warn") : badge("valid", "good");
}

function flagCounts({ invalid, warned }) {
  return [invalid && badge(`${invalid} invalid`, "bad"), warned && badge(`${warned} warned`, "warn")];
}

function sweepDetails(sweep, atFirst) {
  const open = PICKED.open.get(sweep.name) ?? atFirst;
  const body = el(".stack");
  // Built on first sight, as a report may have hundreds.
  const build = () => body.hasChildNodes() || fill(body,
    levelTable(sweep),
    outcomeBars(sweep.points),
    sweep.points.filter((point) => point.flags.length).map((point) => flaggedLevel(point, sweep)),
    el("h3", {}, "Method"),
    facts(sweep.method),
    sweep.commands.length ? sweep.commands.map(commandLine) : note("These results do not record the command that measured them."));
  if (open) build();
  return keptOpen(sweep.name, el("details.card", { open, ontoggle: build }, el("summary", {}, swatch(sweep), " ", sweep.name, flagCounts(sweep)), body));
}

const facts = (pairs) => el("dl.facts", {}, Object.entries(pairs).map(([name, value]) => [el("dt", {}, name), el("dd", {}, plain(value))]));

function levelTable({ points }) {
  const latencies = ["ttft", "tpot", "e2e"].flatMap((name) =>
    STATISTICS.map(([statistic, word]) => [`${name.toUpperCase()} ${word.replace("M", "m")}, ms`, `${name}_${statistic}_ms`]))
    .map(([heading, key]) => [heading, key, (value, point) => plain(value) + (point.few_samples?.includes(key) ? "*" : "")]);
  const derived = points.filter((point) => (point.latency_basis ?? "measured") !== "measured");
  return table("Levels", [
    ["Load", levelName],
    ["Audit", (point) => statusBadge(point).textContent, (_, point) => statusBadge(point)],
    ["Output tokens/s", "output_tok_s"], ["Tokens/s for one request", "request_tok_s"], ["Requests/s", "req_s"], ...latencies,
    ["Requests", "num_requests"], ["Failed", "failed"], ["$ a million output tokens", "usd_per_million_output_tokens", usd],
    ["Note", "note", (text) => el(".prose", {}, text)],
  ], points, {
    rowClass: (point) => (point.valid ? null : "invalid"),
    footnote: [derived.length && `At ${loadsOf(derived)}, mean E2E is derived from other figures, not timed.`
      + (derived.some((point) => point.latency_basis === "little") ? " Where requests queued for longer than the window, so is TTFT." : ""),
    points.some((point) => point.few_samples) && "* Too few requests to reach this percentile: it is about the slowest one seen."].filter(Boolean).join(" "),
  });
}

function outcomeBars(points) {
  const rows = points.filter((point) => point.shares).map((point) => ({
    label: levelName(point), parts: point.shares, text: `${num(point.failed)} failed of ${num(point.num_requests)}`,
  }));
  return rows.some(({ parts }) => parts.succeeded < 100) && bars("Outcomes by level", rows, OUTCOMES, { unit: "% of requests", format: (share) => `${num(share)}%` });
}

function flaggedLevel(point, sweep) {
  const explained = (flag) => el("p", {},
    el(`strong.${flag.severity}`, {}, capital(flag.evidence)), el("br"), `Likely cause: ${flag.cause}`, el("br"), `Try: ${flag.advice}`);
  const pictures = [point.timeline && timeline(point), point.tokens_each_s?.length && tokensEachSecond(point)].filter(Boolean);
  const codes = [...new Set(point.flags.map((flag) => flag.code.replaceAll("_", " ")))].join(", ");
  return keptOpen(`${sweep.name} ${levelName(point)}`, el(`details.flag${point.valid ? "" : ".invalid"}`, { open: !point.valid },
    el("summary", {}, levelName(point), statusBadge(point), el("span.note", {}, codes)),
    el(".stack", {},
      point.flags.map(explained),
      pictures.length && el(".grid", {}, pictures),
      !point.timeline && note("No timeline of requests: these results do not record single requests."))));
}

function timeline(point) {
  const { requests, total } = point.timeline;
  const rows = requests.map((request, y) => ({ ...request, y }));
  const height = 300;
  const stroke = (key) => ({ y: "y", stroke: key.color, strokeWidth: Math.max(1, Math.min(8, (0.55 * height) / rows.length)) });
  const failures = rows.filter((row) => row.failed);
  const opens = point.warmup_s ? [point.warmup_s] : [];
  const options = (width) => ({
    x: { label: "seconds since the level began", labelArrow: false, ticks: width / 80, zero: true },
    y: { label: "requests, in the order sent", labelArrow: false, reverse: true, ticks: [], inset: 6 },
    marginLeft: 12,
    marks: [
      Plot.ruleY(rows, { x1: "sent_s", x2: (row) => row.first_token_s ?? row.end_s, ...stroke(PHASES[0]) }),
      Plot.ruleY(rows, { x1: "first_token_s", x2: "last_token_s", ...stroke(PHASES[1]) }),
      Plot.ruleY(rows, { x1: "last_token_s", x2: "end_s", ...stroke(PHASES[2]) }),
      Plot.ruleX(opens, { stroke: "var(--text)", strokeDasharray: "4 3" }),
      Plot.dot(failures, { x: "end_s", y: "y", symbol: "times", r: 3, stroke: "var(--bad)", strokeWidth: 1.5 }),
    ],
  });
  const seconds = withUnit("s");
  const spots = rows.map((row) => ({
    x: row.end_s, y: row.y, wholeRow: true, title: `Request ${row.request}: ${row.outcome}`,
    lines: [`Sent at ${seconds(row.sent_s)}, first token at ${seconds(row.first_token_s)}, ended at ${seconds(row.end_s)}`, row.error],
  }));
  const keys = [
    ...PHASES,
    failures.length && { label: "Failed", color: "var(--bad)", symbol: "times" },
    opens.length && { label: "Warm-up ends", color: "var(--text)", symbol: "dashes" },
  ].filter(Boolean);
  const footnote = rows.length < total && `${num(rows.length)} of ${num(total)} requests, evenly sampled, with failures over-represented.`;
  return chart(`Requests at ${levelName(point)}`, options, { height, spots, keys, footnote });
}

function tokensEachSecond(point) {
  const spots = point.tokens_each_s.map((y, second) => ({ x: second + 0.5, y, title: `Second ${second + 1}`, lines: [count(y, "token")] }));
  const options = (width) => ({
    x: { label: "seconds into the window", labelArrow: false, ticks: Math.min(spots.length, width / 80), tickFormat: num },
    y: { label: "output tokens", labelArrow: false, grid: true, ticks: 5, tickFormat: tick, nice: true },
    marks: [Plot.rectY(spots, { x1: ({ x }) => x - 0.42, x2: ({ x }) => x + 0.42, y: "y", fill: color(0) })],
  });
  return chart(`Tokens each second at ${levelName(point)}`, options, { height: point.timeline ? 300 : 170, spots });
}
