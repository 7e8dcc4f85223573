// A view's inputs, laid out from forms.yaml. Each control writes what was typed into `inputs`, and calls `changed`.

function form(spec, inputs, { changed, preset }) {
  const node = el("form.card.inputs", { "aria-label": "Inputs", autocomplete: "off", onsubmit: (event) => event.preventDefault() });

  function control(field, values, prefix, siblings) {
    const id = `field-${prefix}${field.name}`;
    const common = { id, name: prefix + field.name, "aria-describedby": `${id}-error` };
    const offered = field.runs ? Object.fromEntries(DATA.runs.map((run) => [run, run])) : field.options;
    // An object lists keys that look like numbers first, and the blank one belongs at the top.
    const options = offered && d3.sort(Object.entries(offered), ([value]) => value !== "").map(([value, text]) => el("option", { value }, text));
    const value = values[field.name] ?? "";
    if (options && !Object.hasOwn(offered, value)) options.push(el("option", { value }, value));
    const input = options ? el("select", common, options) : el("input", {
      ...common, placeholder: field.placeholder, title: field.help, list: field.list, maxlength: LIMITS.characters, spellcheck: "false",
      inputmode: field.numeric && "decimal",
    });
    input.value = value;
    input.oninput = async () => {
      const typed = (values[field.name] = input.value);
      if (field.fills) {
        const filled = await preset(field.fills, typed);
        if (values[field.name] !== typed) return;
        for (const { name } of siblings.filter(({ name }) => name in filled)) {
          node.elements[prefix + name].value = values[name] = filled[name];
        }
      }
      changed();
    };
    return el(`.field${field.wide ? ".wide" : ""}`, {}, el("label", { for: id }, field.label), input, el("p.error", { id: `${id}-error`, role: "alert" }));
  }

  const everyField = spec.groups.filter((group) => !group.cards).flatMap((group) => group.fields);
  const controls = (fields, values, prefix, siblings) => el(".fields", {}, fields.map((field) => control(field, values, prefix, siblings)));

  function cards(group) {
    const list = el(".stack");
    const all = (inputs.cards ??= []);
    const edit = (change) => () => {
      change();
      draw();
      add.focus();
      changed();
    };
    const add = button("Add a card", edit(() => all.push({ ...(all.at(-1) ?? DATA.examples.memory.cards[0]) })));
    const draw = () => {
      add.disabled = all.length >= LIMITS.cards;
      fill(list, all.map((card, index) => el("fieldset.device", { "aria-label": `Card ${index + 1}` },
        el(".row.apart", {}, el("strong", {}, `Card ${index + 1}`),
          el(".tools", {}, button("Remove", edit(() => all.splice(index, 1)), { "aria-label": `Remove card ${index + 1}` }))),
        controls(group.fields, card, `cards.${index}.`, group.fields))),
      !all.length && note("No cards: the model runs on the CPU alone."));
    };
    draw();
    return el(".stack", {}, list, add);
  }

  return fill(node, spec.groups.map((group) => el("details", { open: !group.folded },
    el("summary", {}, group.title),
    group.cards ? cards(group) : controls(group.fields, inputs, "", everyField),
    group.note && note(group.note))));
}

// Shows an error beside its field, or clears the last one. Returns the field's control, where it has one.
function showError(node, error) {
  const blamed = error?.field ? node.elements.namedItem(error.field) : null;
  for (const input of node.querySelectorAll("input, select")) {
    input.setAttribute("aria-invalid", input === blamed);
    fill(input.nextElementSibling, input === blamed && capital(error.error.replace(/^\w+ (?=takes |must |cannot )/, "")));
  }
  if (blamed) blamed.closest("details").open = true;
  return blamed;
}
