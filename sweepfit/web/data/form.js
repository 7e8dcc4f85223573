// A view's inputs, laid out from forms.yaml. Each control writes what was typed into `inputs`, and calls `changed`.

const inForce = (inputs) => ({ only, unless, file, name }) => {
  const given = (other) => inputs[other]?.trim();
  return !unless?.some(given) && (only?.some(given) ?? true) && (!file || given(name));
};

// The fields that are filled in, as [label, text].
const filledIn = (fields, values, prefix = "") => fields.filter(inForce(values)).filter(({ name }) => values[name]?.trim())
  .map(({ name, label, options, file }) => [prefix + label, file ? fileName(values[name]) : options && Object.hasOwn(options, values[name]) ? options[values[name]] : values[name]]);

function form(spec, inputs, { changed, take, forget, fetchModel }) {
  const node = el("form.card.inputs", { "aria-label": "Inputs", autocomplete: "off", onsubmit: (event) => event.preventDefault() });
  const deciding = new Set(spec.groups.flatMap(({ fields }) => fields.flatMap(({ only = [], unless = [] }) => [...only, ...unless])));
  const redraw = (focus) => {
    node.draw();
    node.querySelector(focus)?.focus();
    changed();
  };

  function control(field, values, prefix) {
    const id = `field-${prefix}${field.name}`;
    const common = { id, name: prefix + field.name, "aria-describedby": `${id}-error` };
    const offered = field.runs ? Object.fromEntries(DATA.runs.map((run) => [run, run])) : field.options;
    // An object lists keys that look like numbers first, and the blank one belongs at the top.
    const options = offered && d3.sort(Object.entries(offered), ([value]) => value !== "").map(([value, text]) => el("option", { value }, text));
    const value = values[field.name] ?? "";
    if (options && !Object.hasOwn(offered, value)) options.push(el("option", { value }, value));
    const input = options ? el("select", common, options) : el("input", {
      ...common, placeholder: field.placeholder, "data-blank": field.placeholder ?? "", title: field.help, list: field.list, readonly: field.file,
      maxlength: LIMITS.characters, spellcheck: "false", inputmode: field.numeric && field.keypad !== false && "decimal",
    });
    input.value = field.file ? fileName(value) : value;
    const remove = field.file && button("Remove", () => {
      forget(field.name);
      redraw(".choose");
    }, { "aria-label": `Remove ${fileName(value)}` });
    const hub = field.name === "model" && button("Fetch it from Hugging Face", () => fetchModel(input.value.trim()));
    const offerHub = () => hub && (hub.hidden = !HUB_ID.test(input.value.trim()) || DATA.lists.models.includes(input.value.trim()));
    offerHub();
    input.oninput = () => {
      values[field.name] = input.value;
      offerHub();
      for (const other of spec.groups.flatMap(({ fields }) => fields).filter(({ cleared_by }) => cleared_by?.includes(field.name))) {
        delete values[other.name];
        const stale = node.elements.namedItem(prefix + other.name);
        if (stale && inForce(values)(other)) stale.value = "";
        else stale?.closest(".field").remove();
      }
      if (deciding.has(field.name)) redraw(`[name=${field.name}]`);
      else changed();
    };
    return el(`.field${field.wide || field.file ? ".wide" : ""}`, {},
      el("label", { for: id }, field.label), input, el("p.error", { id: `${id}-error`, role: "alert" }), el(".tools", {}, remove, hub));
  }

  const controls = (fields, values, prefix = "") => el(".fields", {}, fields.filter(inForce(values)).map((field) => control(field, values, prefix)));

  function cards(group) {
    const all = (inputs.cards ??= []);
    const edit = (change) => () => {
      change();
      redraw(".add");
    };
    const [name, figures] = [group.fields.slice(0, 1), group.fields.slice(1)];
    return el(".stack", {},
      all.map((card, index) => el("fieldset.device", { "aria-label": `Card ${index + 1}` },
        el(".row.apart", {}, el("strong", {}, `Card ${index + 1}`),
          el(".tools", {}, button("Remove", edit(() => all.splice(index, 1)), { "aria-label": `Remove card ${index + 1}` }))),
        controls(name, card, `cards.${index}.`),
        fold("Its figures", true, () => filledIn(figures, card), controls(figures, card, `cards.${index}.`)))),
      !all.length && note("No cards: the model runs on the CPU alone."),
      button("Add a card", edit(() => all.push({ ...(all.at(-1) ?? DATA.examples.memory.cards[0]) })), { class: "add", disabled: all.length >= LIMITS.cards }));
  }

  function bringer(what) {
    const picker = el("input.picker", { type: "file", multiple: true, hidden: true, onchange: () => take([...picker.files]).finally(() => (picker.value = "")) });
    return el(".bring", {},
      note(`Drop ${what} anywhere on the page. It is sent to nobody else.`),
      el(".row", {}, button("Choose a file", () => picker.click(), { class: "choose" }), picker,
        el("input.paste", { "aria-label": "Paste a file's text", placeholder: "or paste its text", oninput: ({ target }) => (target.value = "") })),
      el("p.refusal", { role: "alert" }));
  }

  // Closed, it says what is set inside it.
  function fold(title, folded, set, ...children) {
    const details = el("details", { open: !folded }, el("summary", {}, title, el("span.set")), children);
    details.sumUp = () => fill(details.firstChild.lastChild, set().map((pair) => pair.join(": ")).join(" · "));
    return details;
  }

  node.sumUp = () => node.querySelectorAll("details").forEach((details) => details.sumUp());
  node.draw = () => {
    const open = [...node.querySelectorAll(":scope > details")].map((details) => details.open);
    fill(node, spec.groups.map((group, index) => fold(group.title, !(open[index] ?? !group.folded),
      () => (group.cards ? inputs.cards.flatMap((card) => filledIn(group.fields, card)) : filledIn(group.fields, inputs)),
      group.cards ? cards(group) : controls(group.fields, inputs),
      group.brings && bringer(group.brings), group.note && note(group.note))), node.querySelector(".peek"));
    node.sumUp();
  };
  node.draw();
  return node;
}

// Writes into each blank field what it stood for. Older links spell out a preset's figures, which must not outlive it.
function showBlanks(node, inputs, blanks = {}) {
  for (const input of node.querySelectorAll("[data-blank]")) {
    input.placeholder = blanks[input.name] || input.dataset.blank;
    if (!(input.name in blanks) || !input.value || input === document.activeElement) continue;
    const [, card, name] = input.name.match(/^(?:cards\.(\d+)\.)?(.*)/);
    delete (card ? inputs.cards[card] : inputs)[name];
    input.value = "";
  }
  node.sumUp();
}

// Shows an error beside its field, or clears the last one. Returns the field's control, where it has one.
function showError(node, error) {
  const blamed = error?.field ? node.elements.namedItem(error.field) : null;
  for (const input of node.querySelectorAll(".field > :is(input, select)")) {
    input.setAttribute("aria-invalid", input === blamed);
    fill(input.nextElementSibling, input === blamed && capital(error.error.replace(`“${input.labels[0].textContent}” `, (label, at) => (at ? label : ""))));
  }
  for (let part = blamed?.closest("details"); part; part = part.parentNode.closest("details")) part.open = true;
  return blamed;
}
