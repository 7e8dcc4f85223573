// The calculator: sends what is typed to the server, and shows what comes back.

const DATA = JSON.parse(document.getElementById("data").textContent);
const state = { view: "size", inputs: structuredClone(DATA.examples) };
const tabs = el("nav", { "aria-label": "Views" });

// Keeps one request in flight. What is typed meanwhile is sent when it returns.
function oneAtATime(work) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work(() => again);
      }
    } finally {
      running = false;
    }
  };
}

// The inputs that are filled in, under the labels that the form gives them.
function labelled(view, inputs) {
  const pairs = (fields, values, prefix) => fields.filter(({ name }) => values[name]?.trim())
    .map(({ name, label, options }) => [prefix + label, options && Object.hasOwn(options, values[name]) ? options[values[name]] : values[name]]);
  return Object.fromEntries(DATA.forms[view].groups.flatMap(({ fields, cards }) =>
    cards ? (inputs.cards ?? []).flatMap((card, i) => pairs(fields, card, `Card ${i + 1}: `)) : pairs(fields, inputs, "")));
}

const remember = () => history.replaceState(null, "", toFragment(state));

// Browsers limit how often the address may change. Steady typing must not put it off for ever, or a reload loses it all.
function rememberSoon() {
  rememberSoon.timer ??= setTimeout(() => {
    rememberSoon.timer = null;
    remember();
  }, 300);
}

function show(view) {
  state.view = view;
  const inputs = state.inputs[view];
  const spec = DATA.forms[view];
  const ask = (fields) => send("/answer", { view, inputs: fields });
  const problem = el(".callout.bad", { role: "alert", hidden: true });
  const answer = el(".stack.answer");
  const peek = button("", () => problem.parentNode.scrollIntoView(), { class: "peek primary" });

  const refresh = oneAtATime(async (overtaken) => {
    const reply = await ask(inputs);
    const blamed = showError(fields, reply.error && reply);
    problem.hidden = !reply.error;
    fill(problem, reply.error && (blamed ? `Correct the field “${blamed.labels[0].textContent}” to bring the answer up to date.` : capital(reply.error)));
    answer.inert = Boolean(reply.error);
    if (!reply.error) {
      const focused = answer.contains(document.activeElement) && document.activeElement.id;
      fill(answer, VIEWS[view].draw(reply.answer, { set, also: (name) => send("/answer", { view: name, inputs }, true) }), sameAnswer(reply.command));
      if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
    }
    const gist = reply.error ? [] : [...answer.querySelectorAll(".tile")].slice(0, 2);
    fill(peek, gist.map(({ children: [label, value] }) => `${label.textContent}: ${value.textContent}`).join(" · "));
    answer.setAttribute("aria-busy", overtaken());
  });
  const changed = () => {
    answer.setAttribute("aria-busy", true);
    rememberSoon();
    refresh();
  };
  const set = (values) => {
    for (const [name, value] of Object.entries(values)) fields.elements[name].value = inputs[name] = String(value ?? "");
    changed();
  };
  const open = (other) => {
    state.inputs[view] = other;
    show(view);
    document.querySelector("h1").focus();
  };
  const fields = form(spec, inputs, { changed, preset: (kind, name) => send("/preset", { kind, name }) });
  fields.append(peek);

  async function downloadReport() {
    const configuration = toFile([{ name: spec.title, view, inputs }]);
    const { page, error } = await send("/report", { view, inputs, labels: labelled(view, inputs), configuration }, true);
    if (error) toast(`No report: ${error}`);
    else download(`sweepfit ${spec.title}`, "html", page);
  }

  for (const tab of tabs.children) tab.setAttribute("aria-current", tab.name === view ? "page" : "false");
  document.title = `${spec.title} · sweepfit`;
  fill(document.querySelector("main"), el(".workspace", {},
    el("header.row.apart", {},
      el("div", {}, el("h1", { tabindex: -1 }, spec.title), note(spec.intro)),
      el(".row", {},
        button("Reset", () => open(structuredClone(DATA.examples[view])), { title: "Go back to the worked example" }),
        button("Copy link", () => copy(location.origin + location.pathname + toFragment(state), "Link copied")),
        button("Download report", downloadReport))),
    spec.empty ? callout("info", spec.empty) : [
      fields,
      el(".stack", {}, problem, answer, savedPanel(view, { ask, open, current: () => inputs, fields: (values) => labelled(view, values) })),
    ]));
  if (!spec.empty) changed();
}

function followLink(address) {
  const { hash } = new URL(address);
  try {
    const linked = hash.length > 1 ? fromFragment(hash) : {};
    Object.assign(state.inputs, linked.inputs);
    state.view = linked.view ?? state.view;
  } catch (error) {
    toast(`Cannot open that link: ${error.message}.`);
  }
  show(state.view);
}

const pickTab = (view) => () => {
  show(view);
  remember();
};
document.querySelector(".masthead").append(fill(tabs, Object.keys(VIEWS).map((view) => button(DATA.forms[view].title, pickTab(view), { name: view }))));
document.body.append(...Object.entries(DATA.lists).map(([id, names]) => el("datalist", { id }, names.map((value) => el("option", { value })))));
addEventListener("hashchange", (event) => followLink(event.newURL));
followLink(location.href);
