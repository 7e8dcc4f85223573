// A fleet in production: its headroom, its traffic over time, and its latencies against the model's.

const when = (date) => unbroken(d3.utcFormat("%Y-%m-%d %H:%M UTC")(new Date(date)));
const times = (factor) => `${factor < 10 ? factor.toFixed(1) : num(factor)}×`;

function fleetView(fleet, model) {
  const { demand, headroom, capacity, latencies } = fleet;
  const unfit = Object.entries(fleet.left_out);
  const perSecond = withUnit("requests/s");
  const dots = latencies && parity([{ name: fleet.title, points: fleet.points, ...look(0) }], model);
  return section(`In production: ${fleet.title}`,
    fleet.impossible && callout("bad", `Check the GPU and --tp: ${fleet.impossible}.`),
    fleet.queued && callout("bad", "Requests queued at the peak, so the demand may be higher than what was served, and the headroom lower."),
    fleet.verdict && callout(fleet.drifted ? "bad" : "good", bullets(fleet.verdict.split("\n"))),
    demand ? tiles(
      tile("Headroom at the peak", headroom ? times(headroom.value) : UNKNOWN,
        headroom ? [`80%: ${between(headroom.low, headroom.high, times)}`, "Capacity over the peak, whatever the latency",
          demand.replicas_now !== demand.replicas_at_peak && `${times(headroom.value * demand.replicas_now / demand.replicas_at_peak)} with the ${demand.replicas_now} that served last`,
          fleet.drifted && "By a calibration that no longer holds"] : fleet.unpredicted ?? "No model of this deployment",
        fleet.drifted || headroom?.low < 1 ? "bad" : "main"),
      tile("Peak", perSecond(demand.peak_req_s), [when(demand.peak_at), `on ${count(demand.replicas_at_peak, "replica")}`]),
      capacity && tile("One replica's capacity", perSecond(capacity.value), `80%: ${between(capacity.low, capacity.high)}`),
      tile("Mean", perSecond(demand.mean_req_s), `${num(demand.input_tokens)} tokens in, ${percent(demand.cache_hit)} cached; ${num(demand.output_tokens)} out`),
      tile("Steady windows", num(fleet.windows - d3.sum(unfit, ([, n]) => n)), `of ${num(fleet.windows)}, each ${num(demand.window_s)} s of one replica`),
    ) : note("No request arrived."),
    bullets([
      unfit.length && `Counted as demand, and left out of the fit: ${unfit.map(([why, n]) => `${num(n)} ${why}`).join(", ")}.`,
      `Seen: ${count(fleet.restarts, "restart")}, ${count(fleet.changes, "change")} of version or settings, and ${count(demand?.gaps ?? 0, "gap")} with no data.`,
      capacity && "Metrics do not reveal max_num_seqs or max_num_batched_tokens. If yours are below vLLM's defaults, the capacity may be lower.",
      fleet.calibrated === false && "The calibration has not measured this deployment, so the model rests on specifications.",
    ].filter(Boolean)),
    overTime("Traffic", "requests/s", perSecond, "Served by the fleet", capacity && "Capacity of the replicas in service",
      fleet.traffic.map(([at, served, replicas]) =>
        [at, served, ...(capacity && served != null ? [capacity.value, capacity.low, capacity.high].map((one) => one * replicas) : [])])),
    latencies && el(".grid", {}, Object.entries(latencies).map(([key, steps]) =>
      overTime(`${MEASURES[key].title}: the median replica`, "ms", millis, "Measured", "Predicted", steps))),
    dots,
    table("Versions and settings", [["Set-up", "name"], ["From", "start", when], ["To", "end", when], ["Replicas", "replicas"], ["Windows", "windows"]], fleet.setups));
}

// A step is [Unix time, measured, modelled, low, high]. One with no value breaks the lines.
function overTime(title, unit, format, measured, modelled, steps) {
  const rows = steps.map(([at, y, value, low, high]) => ({ x: new Date(1000 * at), y, value, low, high }));
  const spots = rows.filter(({ y }) => y != null).map((row) => ({
    ...row, title: when(row.x),
    lines: [`${measured}: ${format(row.y)}`, row.value && `${modelled}: ${format(row.value)} (${between(row.low, row.high)})`],
  }));
  // An interval's far end must not flatten the lines.
  const top = Math.min(d3.max(rows, ({ y, high }) => Math.max(y ?? 0, high ?? 0)), 2 * d3.max(rows, ({ y, value }) => Math.max(y ?? 0, value ?? 0)));
  const options = (width) => ({
    x: { type: "utc", label: "UTC", labelArrow: false, ticks: width / 110 },
    y: { domain: [0, 1.03 * top || 1], grid: true, label: unit, labelArrow: false, tickFormat: tick },
    marks: [
      modelled && Plot.areaY(rows, { x: "x", y1: "low", y2: "high", fill: "var(--muted)", fillOpacity: 0.18, clip: "frame" }),
      modelled && Plot.line(rows, { x: "x", y: "value", stroke: "var(--muted)", strokeDasharray: "5 3" }),
      Plot.line(rows, { x: "x", y: "y", stroke: color(0) }),
      spots.length < 60 && Plot.dot(spots, { x: "x", y: "y", r: 2.5, fill: color(0) }),
    ],
  });
  const keys = [{ label: measured, ...look(0) }, modelled && { ...BAND_KEY, label: `${modelled}, with its 80% band` }];
  return spots.length && chart(title, options, { spots, keys: keys.filter(Boolean) });
}
