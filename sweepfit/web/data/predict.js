// Predict: one deployment's figures at the load asked, and its curves with the user's measurements on top.

const PREDICTED = [
  ["output_tok_s", "Output tokens/s", num], ["request_tok_s", "Tokens/s for one request", num],
  ["ttft_mean_ms", "Mean TTFT", millis], ["tpot_mean_ms", "Mean TPOT", millis], ["e2e_mean_ms", "Mean E2E", millis],
];
const predictedColumns = (pick) => PREDICTED.map(([key, label]) => [label + (key.endsWith("ms") ? ", ms" : ""), (from) => pick(from)[`pred_${key}`]]);
const PREDICT_FIGURES = [...predictedColumns(({ row }) => row), ["Basis", ({ row }) => row.basis]];

function predictView({ row, axis, curve, measured }) {
  const series = [{ name: "Predicted", ...look(0), symbol: "dashes", curve }, ...measured.map((sweep, index) => ({ ...sweep, ...look(index + 1) }))];
  const figure = ([key, label, format], index) => {
    const interval = between(row[`pred_${key}_lo`], row[`pred_${key}_hi`], format).replace(/ (m?s) to (.*) \1$/, " to $2 $1");
    return tile(label, format(row[`pred_${key}`]), interval && `80%: ${interval}`, index === 0 && "main");
  };
  const percentiles = ["ttft", "tpot", "e2e"].filter((name) => row[`pred_${name}_p99_ms`] != null);
  const anyInvalid = measured.some((sweep) => sweep.points.some((point) => !point.valid));
  return [
    row.stable === false && callout("bad", `Unstable: this deployment serves about ${num(row.capacity_req_s)} requests/s, so its queue grows without end.`),
    tiles(PREDICTED.map(figure)),
    callout("info", row.limit && el("strong", {}, `At ${loadOf(row)}, the limit is ${row.limit}. `), `Basis: ${row.basis_note}. `, row.assumed),
    legend([{ ...series[0], label: "Predicted, with its 80% band" }, ...series.slice(1).map((one) => ({ ...one, label: one.name })), anyInvalid && INVALID_KEY].filter(Boolean)),
    el(".grid", {},
      ["output_tok_s", "request_tok_s", "ttft_mean_ms", "e2e_mean_ms"].map((key) => curves(series, axis, key, { marker: row[axis] }))),
    percentiles.length && table(`Percentiles at ${loadOf(row)}`, [
      ["Latency", (name) => name.toUpperCase()],
      ...STATISTICS.map(([statistic, word]) => [`${word}, ms`, (name) => row[`pred_${name}_${statistic}_ms`]]),
      ["P99's 80% interval, ms", (name) => between(row[`pred_${name}_p99_ms_lo`], row[`pred_${name}_p99_ms_hi`])],
    ], percentiles),
    table("By load", [
      ["Load", loadOf], ...predictedColumns((one) => one), ["Limited by", "limit"],
    ], curve, { rowClass: (one) => (one[axis] === row[axis] ? "chosen" : null) }),
  ];
}
