// Predict: each GPU's figures at the load asked, and its curves with the user's measurements on top.

const PREDICTED = [
  ["output_tok_s", "Output tokens/s", num], ["request_tok_s", "Tokens/s for one request", num],
  ["ttft_mean_ms", "Mean TTFT", millis], ["tpot_mean_ms", "Mean TPOT", millis], ["e2e_mean_ms", "Mean E2E", millis],
  ["cache_hit", "Share cached", percent], ["output_tokens_per_usd", "Output tokens a dollar", COMPACT.format],
];
Object.assign(MEASURES, {
  cached_percent: { title: "Prompt tokens found in the cache", label: "% cached", format: (value) => `${num(value)}% cached` },
  output_tokens_per_usd: { title: "Tokens for the money", label: "output tokens a dollar", format: withUnit("output tokens a dollar") },
});
const ENDS = ["", "_lo", "_hi"];

// The ends of an interval are columns of their own, as numbers that a spreadsheet can use.
const predictedColumns = (pick, ends = [""]) => PREDICTED.flatMap(([key, label, format]) => ends.map((end) => [
  label + (key.endsWith("ms") ? ", ms" : "") + { "": "", _lo: ", low", _hi: ", high" }[end],
  (from) => pick(from)[`pred_${key}${end}`], (value) => (value == null ? UNKNOWN : format === millis ? num(value) : format(value))]));
const leading = ({ rows }) => rows.findLast(({ name }) => name === rows.find(({ error }) => !error).name);
const ofSeveral = ({ rows }) => rows.some(({ name }) => name !== rows[0].name);
const loadAndFate = (row) => loadOf(row) + (row.stable === false ? ": cannot keep up" : "");
const PREDICT_FIGURES = [["Load", (answer) => loadAndFate(leading(answer))], ...predictedColumns(leading), ["Basis", (answer) => leading(answer).basis], ["Figures of", (answer) => (ofSeveral(answer) ? leading(answer).name : "")]];
const intervalOf = (row, key, format) => (row[`pred_${key}_lo`] === row[`pred_${key}_hi`] ? ""
  : between(row[`pred_${key}_lo`], row[`pred_${key}_hi`], format).replace(/ (m?s) to (.*) \1$/, " to $2 $1"));

const cliffWords = (users) => (users ? `The cliff starts at about ${count(Math.round(users), "user")}, where a tenth of the history is evicted.`
  : "There is no cliff: the cache keeps the histories of more users than the server can keep up with.");

function cliffCharts(series, axis, options) {
  const scaled = (prefix, key, ends) => (row) =>
    ({ ...row, ...Object.fromEntries(ends.map((end) => [`${prefix}cached_percent${end}`, row[key + end] == null ? null : 100 * row[key + end]])) });
  const inPercent = series.map((one) => ({ ...one, curve: one.curve?.map(scaled("pred_", "pred_cache_hit", ENDS)), points: one.points?.map(scaled("", "cache_hit_measured", [""])) }));
  return [curves(inPercent, axis, "cached_percent", options), curves(series, axis, "ttft_mean_ms", options)];
}

function predictView(answer, { waiting }) {
  const { rows, axis, asked, curves: predicted, measured } = answer;
  const [row, several] = [leading(answer), ofSeveral(answer)];
  const talks = "pred_cliff_users" in row;
  const answered = rows.filter(({ error }) => !error);
  const of = (one, text) => (several ? `${one.name}: ${text}` : capital(text));
  // What holds for every GPU is said once.
  const said = (read) => d3.groups(answered.flatMap((one) => read(one).filter(Boolean).map((text) => [text, one.name])), ([text]) => text)
    .map(([text, all]) => [text, [...new Set(all.map(([, name]) => name))]])
    .map(([text, names]) => (answered.every(({ name }) => names.includes(name)) ? text : `${names.join(", ")}: ${text}`));
  const series = [
    ...predicted.map(({ name, curve }, index) => ({ name: several ? name : "Predicted", ...look(index), symbol: "dashes", curve: curve.map((one) => ({ ...one, name })) })),
    ...measured.map((sweep, index) => ({ ...sweep, ...look(predicted.length + index) })),
  ];
  const marked = { marker: asked };
  const figure = ([key, label, format], index) => (row[`pred_${key}`] != null || index < 5) && tile(label, format(row[`pred_${key}`]),
    [intervalOf(row, key, format) && `80%: ${intervalOf(row, key, format)}`, key.endsWith("usd") && `at ${usd(row.usd_per_gpu_hour)} a GPU-hour`], index === 0 && "main");
  const tails = answered.flatMap((one) => ["ttft", "tpot", "e2e"].filter((latency) => one[`pred_${latency}_p99_ms`] != null).map((latency) => ({ ...one, latency })));
  const which = [["GPU", (one) => (several ? one.name : "")], ["Load", loadOf]];
  const anyInvalid = measured.some((sweep) => sweep.points.some((point) => !point.valid));
  return [
    rows.filter(({ error }) => error).map((one) => callout("bad", of(one, one.error))),
    answered.filter(({ stable }) => stable === false).map((one) =>
      callout("bad", of(one, `unstable at ${loadOf(one)}. It serves about ${num(one.capacity_req_s)} ${talks ? `turns a second, and a conversation has about ${num(one.turns)}` : "requests/s"}, so its queue grows without end.`))),
    rows.length > 1 ? sideBySide(answered) : tiles(PREDICTED.map(figure)),
    callout("info", el("strong", {}, said((one) => [one.limit && `At ${loadOf(one)}, the limit is ${one.limit}.`, talks && cliffWords(one.pred_cliff_users)]).join(" ")), " ",
      said((one) => [`Basis: ${one.basis_note}.`, ...(one.assumed?.split(/(?<=\.) (?=[A-Z])/) ?? [])]).join(" ")),
    series.length && [
      legend([...series.map((one) => ({ ...one, label: one.curve ? `${one.name}, with its 80% band` : one.name })), anyInvalid && INVALID_KEY].filter(Boolean)),
      talks && !row.concurrency && asked && note(`That rate keeps about ${count(asked, "user")} in conversation${several ? ` on ${row.name}` : ""}, where the upright line is.`),
      el(".grid", {}, talks && cliffCharts(series, axis, marked),
        ["output_tok_s", "request_tok_s", !talks && "ttft_mean_ms", (talks || !several) && "e2e_mean_ms", (talks || several) && "output_tokens_per_usd"]
          .filter(Boolean).map((key) => curves(series, axis, key, marked))),
      table("By load", [...which, ...predictedColumns((one) => one), ["Limited by", "limit"], ...predictedColumns((one) => one, ENDS.slice(1))],
        series.flatMap(({ curve = [] }) => curve),
        { rowClass: (one) => (one[axis] === asked ? "chosen" : null), footnote: "Low and high, in the last columns, are the ends of the 80% interval." }),
    ],
    waiting,
    tails.length && table("Percentiles", [
      ...which, ["Latency", ({ latency }) => latency.toUpperCase()],
      ...STATISTICS.map(([statistic, word]) => [`${word}, ms`, (one) => one[`pred_${one.latency}_${statistic}_ms`]]),
      ["P99's 80% interval, ms", (one) => intervalOf(one, `${one.latency}_p99_ms`, num)],
    ], tails),
  ];
}

// A column for each GPU and load, so that it fits the page with its intervals.
function sideBySide(rows) {
  const cell = (row) => (value, [key, , format]) => (value == null ? UNKNOWN : el(".wrapping", {}, format(value), " ", el(".note", {}, intervalOf(row, key, format))));
  const saved = [["GPU", "name"], ["Load", loadAndFate], ...predictedColumns((row) => row, ENDS)];
  const figures = PREDICTED.filter(([key]) => rows.some((row) => row[`pred_${key}`] != null));
  const prices = [...new Set(rows.map((row) => `${row.name} ${row.usd_per_gpu_hour ? usd(row.usd_per_gpu_hour) : "has no price"}`))];
  return table("Side by side", [
    ["Figure", ([, label]) => label, (label) => el(".wrapping", {}, label)], ...rows.map((row) => [`${row.name}, ${loadAndFate(row)}`, ([key]) => row[`pred_${key}`], cell(row)]),
  ], figures,
    { csv: [saved, rows], footnote: `With 80% intervals. Where two GPUs' overlap, their order is not settled. A GPU-hour: ${prices.join(", ")}.` });
}
