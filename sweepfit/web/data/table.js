// Tables, which save as CSV or Markdown. A column is [heading, key or function of the row, format].

const PAPER_COLUMNS = 9;

// `csv` is other columns and rows to save, where those on show do not suit a spreadsheet.
function table(title, columns, rows, { footnote, rowClass, csv } = {}) {
  const read = ([, key], row) => (typeof key === "function" ? key(row) : row[key]);
  columns = columns.filter((column) => rows.some((row) => (read(column, row) ?? "") !== ""));
  const values = rows.map((row) => columns.map((column) => read(column, row)));
  const shown = values.map((line, r) => line.map((value, c) => (columns[c][2] ?? plain)(value, rows[r])));
  const align = columns.map((_, c) => (values.some((line) => typeof line[c] === "number") ? "number" : null));
  const headings = columns.map(([heading]) => heading);
  const texts = shown.map((line) => line.map((cell) => cell?.textContent ?? cell));
  const [savedColumns, savedRows] = csv ?? [columns, rows];
  const lines = () => [savedColumns.map(([heading]) => heading), ...savedRows.map((row) => savedColumns.map((column) => read(column, row)))];
  const save = (label, extension, text) =>
    button(label, () => download(title, extension, text()), { "aria-label": `Save “${title}” as ${label}` });
  const grid = (part, content = (cell) => cell) => el("table", {},
    el("thead", {}, el("tr", {}, part.map((c) => el("th", { scope: "col", class: align[c] }, headings[c])))),
    el("tbody", {}, shown.map((line, r) => el("tr", { class: rowClass?.(rows[r]) }, part.map((c) => el("td", { class: align[c] }, content(line[c])))))));
  // A table that is too wide for paper prints in parts, each led by its first column.
  const parts = Math.ceil((columns.length - 1) / PAPER_COLUMNS);
  const paper = el(".paper.stack");
  const onprint = () => parts > 1 && fill(paper, d3.groups(d3.range(1, columns.length), (c) => Math.floor(((c - 1) * parts) / (columns.length - 1)))
    .map(([, part]) => grid([0, ...part], (cell) => cell?.cloneNode?.(true) ?? cell)));
  return el("figure.card", {},
    caption(title, save("CSV", "csv", () => toCsv(lines())), save("Markdown", "md", () => toMarkdown(headings, align, texts))),
    el(parts > 1 ? ".scroll.screen" : ".scroll", { tabindex: 0, role: "region", "aria-label": title, onprint }, grid(d3.range(columns.length))),
    parts > 1 && paper,
    footnote && note(footnote));
}

const caption = (title, ...tools) => el("figcaption", {}, el("h3", {}, title), el(".tools", {}, tools));

function plain(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? num(value) : (value ?? UNKNOWN);
}

function toCsv(lines) {
  const cell = (value) => {
    if (typeof value !== "string") return value ?? "";
    // A spreadsheet would run such text as a formula.
    const text = /^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value;
    return `"${text.replaceAll('"', '""')}"`;
  };
  // Excel needs the byte order mark to read UTF-8.
  return "\ufeff" + lines.map((line) => line.map(cell).join(",") + "\r\n").join("");
}

function toMarkdown(headings, align, lines) {
  const cell = (text) => String(text ?? "").replace(/[\\`*_[\]<>|&$]/g, "\\$&").replace(/\s+/g, " ");
  const row = (cells) => `| ${cells.join(" | ")} |\n`;
  return [headings.map(cell), align.map((right) => (right ? "---:" : "---")), ...lines.map((line) => line.map(cell))].map(row).join("");
}
