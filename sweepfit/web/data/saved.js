// Named configurations: saved in the browser, compared side by side, imported and exported.

const MOST_INPUT_COLUMNS = 3;

function savedPanel(view, { fields, current, open, ask }) {
  const name = el("input", { "aria-label": "Name of this configuration", placeholder: "Name this configuration", maxlength: 60, required: true });
  const problem = el("p.error", { role: "alert" });
  const list = el(".stack");
  const undoing = el("p.note", { role: "status" });
  const same = (a, b) => a.view === b.view && a.name === b.name;
  const attempt = (what, action) => async (event) => {
    event?.preventDefault();
    try {
      fill(problem);
      await action();
      await draw();
    } catch (error) {
      fill(problem, `Cannot ${what}: ${error.message}.`);
    }
  };

  // What comes back takes nothing's place in silence.
  function offerUndo(lost, what) {
    const index = stored().findIndex((other) => same(other, lost));
    const undo = attempt("undo", () => {
      const displaced = stored().find((other) => same(other, lost));
      store(stored().filter((other) => !same(other, lost)).toSpliced(index, 0, lost));
      line.remove();
      if (displaced) offerUndo(displaced, "Put back the earlier");
    });
    const line = el("span.undo", {}, `${what} “${lost.name}”. `, button("Undo", undo, { "aria-label": `Bring back ${lost.name}` }));
    undoing.append(line);
  }

  const save = attempt("save", () => {
    const saved = { name: name.value.trim() || "Unnamed", view, inputs: current() };
    const all = stored();
    const index = all.findIndex((other) => same(other, saved));
    store(index < 0 ? [...all, saved] : all.with(index, saved));
    if (index < 0) toast(`Saved “${saved.name}”`);
    else offerUndo(all[index], "Replaced");
    name.value = "";
  });
  const remove = (saved) => attempt("delete", () => {
    offerUndo(saved, "Deleted");
    store(stored().filter((other) => !same(other, saved)));
  });

  // An import never overwrites: a name that is taken by other inputs gets a number.
  const bringIn = attempt("import that file", async () => {
    const [file] = picker.files;
    const { configurations } = await fromFile(file).finally(() => (picker.value = ""));
    const all = stored();
    const before = all.length;
    for (const saved of configurations) {
      const stem = saved.name.slice(0, 60);
      const differs = (other) => same(other, saved) && JSON.stringify(other.inputs) !== JSON.stringify(saved.inputs);
      for (let n = 2; all.some(differs); n++) saved.name = `${stem} (${n})`;
      if (!all.some((other) => same(other, saved))) all.push(saved);
    }
    store(all);
    toast(`Imported ${count(all.length - before, "new configuration")}, each under its own view`);
  });
  const picker = el("input", { type: "file", accept: ".json,application/json", hidden: true, onchange: bringIn });

  let drawing;
  async function draw() {
    const mine = (drawing = stored().filter((saved) => saved.view === view));
    const replies = [];
    // One by one, so that the answer on show can take its turn. Only a fleet's range needs the full answer.
    for (const saved of mine) if (drawing === mine) replies.push(await ask({ ...saved.inputs, full: view === "size" }, true));
    if (drawing !== mine) return;
    const rows = mine.map((saved, i) => ({ saved, ...saved, typed: fields(saved.inputs), reply: replies[i] }));
    const labels = [...new Set(rows.flatMap((row) => Object.keys(row.typed)))];
    const differing = labels.filter((label) => new Set(rows.map((row) => row.typed[label])).size > 1);
    const named = (text, { saved }) => el(".saved-name", {}, el("strong", {}, text), el(".tools", {},
      button("", () => open(structuredClone(saved.inputs), `Opened “${text}”`), { class: "open", "aria-label": `Open ${text}` }),
      button("", remove(saved), { class: "delete", "aria-label": `Delete ${text}` })));
    fill(list, rows.length ? table("Comparison", [
      ["Name", "name", named],
      ...VIEWS[view].figures.map(([heading, read, format]) => [heading, ({ reply }) => (reply.error ? null : read(reply.answer)), format]),
      ...(differing.length <= MOST_INPUT_COLUMNS ? differing.map((label) => [label, (row) => row.typed[label]])
        : [["Inputs that differ", ({ typed }) => differing.filter((label) => typed[label]).map((label) => `${label}: ${typed[label]}`).join("; "), (text) => el(".prose", {}, text)]]),
      ["Problem", ({ reply }) => reply.error, (text) => el(".prose.error", {}, text)],
    ], rows, { footnote: "Answered afresh, with the inputs that differ." }) : note("Save a few to compare them side by side. They stay in this browser."));
  }

  attempt("read the saved configurations", () => {})();
  return section("Saved configurations",
    el("form.row.save", { onsubmit: save }, name, el("button.primary", {}, "Save"),
      button("Import JSON", () => picker.click()), picker,
      button("Export JSON", attempt("export", () => download("sweepfit-configurations", "json", toFile(stored()))))),
    el("div", {}, problem, undoing, list));
}
