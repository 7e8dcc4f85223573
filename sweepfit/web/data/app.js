// The calculator: sends what is typed to Python, and shows what comes back.

const DATA = JSON.parse(document.getElementById("data").textContent);
const PAUSE_MS = 250;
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

// A slow request cannot be called back, so it waits for a pause in the typing, and for the one before it.
async function inTurn(wanted, request) {
  await new Promise((resume) => setTimeout(resume, PAUSE_MS));
  const turn = () => wanted() && request();
  const reply = await (inTurn.last = (inTurn.last ?? Promise.resolve()).then(turn, turn));
  return wanted() && reply;
}

// The inputs that are in force, under the labels that the form gives them.
const labelled = (view, inputs) => Object.fromEntries(DATA.forms[view].groups.flatMap(({ fields, cards }) =>
  (cards ? (inputs.cards ?? []).flatMap((card, i) => filledIn(fields, card, `Card ${i + 1}: `)) : filledIn(fields, inputs))));
const fieldsOf = (view) => DATA.forms[view].groups.flatMap(({ fields }) => fields);

// A file that is read goes to each view that takes its kind. One that is not changes nothing.
async function adopt(arrivals) {
  const refusals = [];
  for (const [name, bring] of arrivals) {
    toast(`Reading ${name}…`);
    const { field, id, error } = await bring();
    const takers = error ? [] : Object.keys(DATA.forms).filter((view) => fieldsOf(view).some(({ name }) => name === field));
    for (const view of takers) {
      state.inputs[view][field] = id;
      if (field !== "config") continue;
      // A config.json states its own precision and figures, which the last model's must not override.
      const stale = fieldsOf(view).filter(({ name, cleared_by }) => name === "weight_dtype" || cleared_by?.includes("model"));
      for (const { name } of stale) delete state.inputs[view][name];
    }
    if (error) refusals.push(`Cannot use ${name}: ${error}`);
    else show(takers.includes(state.view) ? state.view : takers[0]);
    toast(error ? refusals.at(-1) : `Using ${name} as the ${fieldsOf(takers[0]).find(({ name }) => name === field).label.toLowerCase()}`);
  }
  const line = document.querySelector(".refusal");
  if (line) fill(line, refusals.join(" ")).closest("details").open = true;
}
const take = (files) => adopt(files.map((file) => [file.name, () => bringFile(file.name, file)]));
// It leaves every view that took it, and the browser too unless a saved configuration needs it.
function forget(field) {
  const id = state.inputs[state.view][field];
  for (const inputs of Object.values(state.inputs)) if (inputs[field] === id) delete inputs[field];
  fileStore((files) => (stored().some(({ inputs }) => inputs[field] === id) ? files.getKey(id) : files.delete(id)));
}
const fetchModel = (id) => adopt([[id, () => bringFromHub(id)]]);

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
  const ask = (fields, slow, part = view) => sendWithFiles("/answer", { view: part, inputs: fields }, slow);
  const problem = el(".callout.bad", { role: "alert", hidden: true });
  const answer = el(".stack.answer");
  const peek = button("", () => problem.parentNode.scrollIntoView(), { class: "peek primary" });

  let edits = 0;

  // The quick answer comes first, and the full one takes its place.
  async function draw(reply, asked, wanted) {
    const focused = answer.contains(document.activeElement) && document.activeElement.id;
    const also = (part) => inTurn(wanted, () => ask(asked, true, part));
    const waiting = reply.partial && el("p.note.pending", {}, "Working out the rest…");
    answer.style.minHeight = waiting ? `${answer.offsetHeight}px` : ""; // so that the page keeps its place
    fill(answer, notices(reply), VIEWS[view].draw(reply.answer, { set, also: !waiting && also, waiting }), sameAnswer(reply.command));
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
    const full = waiting && (await inTurn(wanted, () => ask({ ...asked, full: true }, true)));
    if (full?.error) waiting.replaceWith(callout("bad", `The rest could not be worked out: ${full.error}`));
    else if (full) draw(full, asked, wanted);
  }

  const refresh = oneAtATime(async (overtaken) => {
    const [asked, edit] = [structuredClone(inputs), edits];
    const reply = await ask(asked);
    if (!fields.isConnected) return;
    if (!overtaken()) showBlanks(fields, inputs, reply.blanks);
    const blamed = showError(fields, reply.error && reply);
    problem.hidden = !reply.error;
    fill(problem, reply.error && (blamed ? `Correct the field “${blamed.labels[0].textContent}” to bring the answer up to date.` : capital(reply.error)));
    answer.inert = Boolean(reply.error);
    if (!reply.error) {
      if (reply.answer.runs && String(reply.answer.runs) !== String(DATA.runs)) {
        DATA.runs = reply.answer.runs;
        fill(fields.elements.run, DATA.runs.map((run) => el("option", { value: run, selected: run === inputs.run }, run)));
      }
      draw(reply, asked, () => edit === edits && fields.isConnected);
    }
    const gist = reply.error ? [] : [...answer.querySelectorAll(".tile")].slice(0, 2);
    fill(peek, gist.map(({ children: [label, value] }) => `${label.textContent}: ${value.textContent}`).join(" · "));
    answer.setAttribute("aria-busy", overtaken());
  });
  const changed = () => {
    edits++;
    answer.setAttribute("aria-busy", true);
    fields.sumUp();
    rememberSoon();
    refresh();
  };
  const set = (values) => {
    for (const [name, value] of Object.entries(values)) inputs[name] = String(value ?? "");
    fields.draw();
    changed();
  };
  const open = (other, what) => {
    state.inputs[view] = other;
    show(view);
    document.querySelector("h1").focus();
    if (what) toast([what, button("Undo", () => open(inputs))]);
    else toast();
  };
  const fields = form(spec, inputs, { changed, take, forget, fetchModel });
  fields.append(peek);

  async function downloadReport() {
    const configuration = toFile([{ name: spec.title, view, inputs }]);
    const { page, error } = await sendWithFiles("/report", { view, inputs, labels: labelled(view, inputs), configuration }, true);
    if (error) toast(`No report: ${error}`);
    else download(`sweepfit ${spec.title}`, "html", page);
  }

  for (const tab of tabs.children) tab.setAttribute("aria-current", tab.name === view ? "page" : "false");
  document.title = `${spec.title} · sweepfit`;
  fill(document.querySelector("main"), el(".workspace", {},
    el("header.row.apart", {},
      el("div", {}, el("h1", { tabindex: -1 }, spec.title), note(spec.intro)),
      el(".row", {},
        button("Reset", () => open(structuredClone(DATA.examples[view]), "Back to the example"), { title: "Go back to the worked example" }),
        button("Copy link", () => copy(location.origin + location.pathname + toFragment(state),
          `Link copied${fieldsOf(view).some(({ file, name }) => file && inputs[name]) ? ". It names your files, but does not hold them: send them too" : ""}`)),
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
    if (linked.view && !DATA.forms[linked.view]) toast("That link opened on Results, which only “sweepfit ui” has. Its other views are here.");
    else state.view = linked.view ?? state.view;
  } catch (error) {
    toast(`Cannot open that link: ${error.message}.`);
  }
  show(state.view);
}

const pickTab = (view) => () => {
  show(view);
  remember();
};
document.querySelector(".masthead").append(fill(tabs, Object.keys(DATA.forms).map((view) => button(DATA.forms[view].title, pickTab(view), { name: view }))));
document.body.append(...Object.entries(DATA.lists).map(([id, names]) => el("datalist", { id }, names.map((value) => el("option", { value })))));
catchFiles(take);
addEventListener("hashchange", (event) => followLink(event.newURL));
followLink(location.href);
