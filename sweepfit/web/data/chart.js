// The frame of every chart: its size, legend and tooltip, and saving it as SVG or PNG.

// Past the six of the style sheet, hues step by the golden angle, so that none comes twice.
const color = (index) => (index < 6 ? `var(--series-${index})` : d3.hcl((137.5 * index + 290) % 360, 62, index % 2 ? 66 : 48).formatHex());
const SYMBOLS = ["circle", "square", "triangle", "diamond", "star", "wye", "hexagon"];
// No series relies on colour alone.
const look = (index) => ({ color: color(index), symbol: SYMBOLS[index % SYMBOLS.length] });

const painters = new WeakMap();
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (!target.isConnected) sizes.unobserve(target);
  }
  // Charts that are in sight come first: the others must not hold up the frame.
  const shown = entries.filter(({ contentRect }) => contentRect.width).map(({ target }) => [target, target.getBoundingClientRect()]);
  for (const [target, { top, bottom, width }] of shown) {
    const paint = () => painters.get(target)(Math.floor(width));
    if (top < innerHeight && bottom > 0) paint();
    else setTimeout(() => target.getBoundingClientRect().width === width && paint(), 200);
  }
});

// Paper has no scrolling and no clicking. The widths are those of A4, in one column or two.
addEventListener("beforeprint", () => {
  const closed = () => [...document.querySelectorAll("details:not([open], .screen)")];
  const opened = [];
  for (let some = closed(); some.length; some = closed()) {
    for (const details of some) Object.assign(details, { open: true }).dispatchEvent(new Event("toggle"));
    opened.push(...some);
  }
  const paint = (width) => document.querySelectorAll(".canvas").forEach((canvas) => width(canvas) && painters.get(canvas)(width(canvas)));
  paint((canvas) => (canvas.closest(".grid") ? 340 : 690));
  for (const wide of document.querySelectorAll(".scroll")) wide.dispatchEvent(new Event("print"));
  addEventListener("afterprint", () => {
    for (const details of opened) details.open = false;
    for (const parts of document.querySelectorAll(".scroll + .paper")) fill(parts);
    paint((canvas) => canvas.clientWidth);
  }, { once: true });
});

// `options(width)` gives Plot's options. A spot is {x, y, title, lines}: a place with something to say.
function chart(title, options, { height = 270, spots = [], keys = [], footnote, showKeys = true } = {}) {
  const tip = el(".tip", { role: "status" });
  const canvas = el(".canvas", { role: "group", "aria-label": `${title}. Arrow keys step through the values.`, tabindex: 0 });
  canvas.style.height = `${height}px`;
  let svg;
  painters.set(canvas, (width) => {
    const plot = { width, height, marginLeft: 52, marginRight: 16, marginTop: 26, marginBottom: 38, ...options(width) };
    svg = Plot.plot({ ...plot, marks: plot.marks.filter(Boolean) });
    svg.setAttribute("aria-hidden", "true");
    fill(canvas, svg, fill(tip));
  });
  sizes.observe(canvas);
  explain(canvas, tip, spots, (spot) => ["x", "y"].map((axis) => pixel(svg.scale(axis), spot[axis])));
  const sheet = () => {
    painters.get(canvas)(canvas.clientWidth);
    return standalone(svg, title, keys);
  };
  const save = (label, content) =>
    button(label, async () => download(title, label.toLowerCase(), await content(sheet())), { "aria-label": `Save “${title}” as ${label}` });
  return el("figure.card", {},
    caption(title, save("SVG", svgText), save("PNG", pngBlob)), canvas, keys.length && el(showKeys ? ".keys" : ".keys.paper", {}, legend(keys)), footnote && note(footnote));
}

// A logarithmic axis with a few round ticks. Plot's own would leave some of them unlabelled.
function logAxis(side, label, [low, high], most, format = tick) {
  const decades = d3.range(Math.floor(Math.log10(low)), Math.log10(high) + 1);
  const rounds = (steps) => decades.flatMap((decade) => steps.map((step) => step * 10 ** decade)).filter((value) => low <= value && value <= high);
  const fitting = [[1, 2, 5], [1, 3], [1]].map(rounds).find((ticks) => ticks.length <= most) ?? thinned(rounds([1]), most);
  return tickMarks(side, label, fitting.length >= 3 ? fitting : d3.ticks(low, high, 4), format);
}

const thinned = (ticks, most) => ticks.filter((_, i) => i % Math.ceil(ticks.length / most) === 0);

function tickMarks(side, label, ticks, format) {
  const axis = { x: Plot.axisX, y: Plot.axisY }[side](ticks, { label, labelArrow: false, text: (value) => format(value) });
  return side === "y" ? [Plot.gridY(ticks), axis] : axis;
}

const pixel = (scale, value) => scale.apply(value) + (scale.bandwidth ?? 0) / 2;

// Shows the spot nearest to the pointer, or the one that the arrow keys have reached.
function explain(canvas, tip, spots, place) {
  let current = -1;
  const show = (index) => {
    current = index;
    if (!spots[index]) return fill(tip);
    const [x, y] = place(spots[index]);
    fill(tip, el("strong", {}, spots[index].title), spots[index].lines.map((line) => line && el("div", {}, line)));
    tip.style.left = `${Math.max(0, Math.min(x - tip.offsetWidth / 2, canvas.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y > tip.offsetHeight + 12 ? y - tip.offsetHeight - 12 : y + 14}px`;
  };
  const point = (event) => {
    const box = canvas.getBoundingClientRect();
    const distance = (spot) => {
      const [x, y] = place(spot);
      return Math.hypot(spot.wholeRow ? 0 : x + box.left - event.clientX, y + box.top - event.clientY);
    };
    if (!canvas.firstChild) return;
    const nearest = d3.minIndex(spots, distance);
    show(nearest >= 0 && distance(spots[nearest]) < 40 ? nearest : -1);
  };
  canvas.onpointermove = canvas.onpointerdown = point;
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && show(-1);
  canvas.onblur = () => show(-1);
  canvas.onkeydown = (event) => {
    const next = { ArrowRight: current + 1, ArrowLeft: Math.max(current, 0) - 1, Escape: NaN }[event.key];
    if (next === undefined || !canvas.firstChild) return;
    event.preventDefault();
    show(Number.isNaN(next) || !spots.length ? -1 : (next + spots.length) % spots.length);
  };
}

const MARKS = { knee: "M0-7L7 0L0 7L-7 0Z", trusted: "M0-6a6 6 0 0 0 0 12a6 6 0 0 0 0-12" };

// A key is {label, color, symbol}. With no symbol it is a block.
function swatch({ color, symbol = "square", opacity = 1 }) {
  const svg = d3.create("svg").attr("class", "swatch").attr("viewBox", "-8 -8 16 16").attr("aria-hidden", "true");
  const shapes = { ...MARKS, times: "M-4-4L4 4M4-4L-4 4", dashes: "M-8 0H-2M2 0H8", whisker: "M0-7V7M-3-7H3M-3 7H3", hexagon: "M0-5L4.3-2.5V2.5L0 5L-4.3 2.5V-2.5Z" };
  const stroked = symbol in shapes && symbol !== "hexagon";
  svg.append("path").attr("d", shapes[symbol] ?? d3.symbol(d3[`symbol${capital(symbol)}`], 75)())
    .attr("fill", stroked ? "none" : color).attr("stroke", stroked ? color : null).attr("stroke-width", symbol in MARKS ? 1.2 : 2).attr("opacity", opacity);
  return svg.node();
}

const legend = (keys) => keys.length && el("ul.legend", {}, keys.map((key) => el("li", {}, swatch(key), key.label)));

// The chart with its title and legend, and with the colours that the page's styles gave it.
function standalone(svg, title, keys) {
  const theme = getComputedStyle(document.documentElement);
  const top = 36 + svg.height.baseVal.value;
  const [width, height] = [svg.width.baseVal.value + 24, top + 18 * keys.length + 12];
  const sheet = d3.create("svg").attr("width", width).attr("height", height).attr("viewBox", [0, 0, width, height])
    .attr("font-family", "system-ui, sans-serif").attr("font-size", 11).attr("color", "var(--text)").attr("fill", "var(--text)");
  const write = (text, x, y, size) => sheet.append("text").attr("x", x).attr("y", y).text(text)
    .attr("font-size", Math.min(size, (width - x) / (0.6 * text.length)));
  sheet.append("rect").attr("width", width).attr("height", height).attr("fill", "var(--card)");
  write(title, 12, 22, 14).attr("font-weight", 600);
  sheet.append(() => svg.cloneNode(true)).attr("x", 12).attr("y", 32);
  keys.forEach((key, i) => {
    sheet.append(() => swatch(key)).attr("x", 12).attr("y", top + 18 * i).attr("width", 14).attr("height", 14);
    write(key.label, 32, top + 18 * i + 11, 11);
  });
  for (const node of [sheet.node(), ...sheet.selectAll("*")]) {
    for (const { name, value } of [...node.attributes]) {
      if (value.startsWith("var(")) node.setAttribute(name, theme.getPropertyValue(value.slice(4, -1)).trim());
    }
  }
  return sheet.node();
}

const svgText = (svg) => new XMLSerializer().serializeToString(svg);

async function pngBlob(svg) {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(svgText(svg).toWellFormed())}`;
  await image.decode();
  const canvas = el("canvas", { width: 2 * image.width, height: 2 * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

// Horizontal bars, stacked. A row is {label, parts: {key: value}, text}; `text` is written beside the bar.
function bars(title, rows, keys, { unit, format = num, limit, rowHeight = 44 }) {
  const pieces = rows.flatMap((row, y) => keys.map((key) => ({ y, x: row.parts[key.key] ?? 0, fill: key.color })));
  const spots = rows.map((row, y) => ({
    x: d3.sum(Object.values(row.parts)) / 2, y, wholeRow: true, title: row.label,
    lines: [...keys.filter(({ key }) => row.parts[key]).map(({ key, label }) => `${label}: ${format(row.parts[key])}`), row.text],
  }));
  const above = { y: (_, y) => y, dy: -9 - 0.18 * rowHeight, fontSize: 11.5 };
  const options = (width) => ({
    marginLeft: 8, marginTop: 8,
    x: { label: unit, labelArrow: false, ticks: width / 90, tickFormat: tick },
    y: { type: "band", domain: d3.range(rows.length), axis: null, paddingInner: 0.64, paddingOuter: 0.32, align: 0.85 },
    color: { type: "identity" },
    marks: [
      limit && Plot.barX(rows, { x: limit, y: above.y, fill: "var(--line)", r: 2 }),
      Plot.barX(pieces, { x: "x", y: "y", fill: "fill", stroke: "var(--card)", strokeWidth: 0.5 }),
      Plot.text(rows, { ...above, text: (row) => row.label, frameAnchor: "left", fill: "var(--text)", lineWidth: width / 26, textOverflow: "ellipsis" }),
      Plot.text(rows, { ...above, text: (row) => row.text, frameAnchor: "right" }),
    ],
  });
  const used = keys.filter(({ key }) => rows.some((row) => row.parts[key]));
  return chart(title, options, { height: rowHeight * rows.length + 46, spots, keys: used.length > 1 || limit ? used : [] });
}
