// What the calculator remembers. Links, exported files and the browser's storage all hold one format:
// {format, version, view?, inputs?: {view: fields}, configurations?: [{name, view, inputs: fields}]}

const FORMAT = { format: "sweepfit-ui", version: 1 };
const LIMITS = { bytes: 1_000_000, configurations: 100, fields: 100, cards: 16, characters: 300 };
const STORAGE_KEY = "sweepfit-configurations";

const isRecord = (value) => value?.constructor === Object;
const isText = (value) => typeof value === "string" && value.length <= LIMITS.characters;
const isView = (name) => isText(name) && Object.hasOwn(VIEWS, name);

// Fields are kept as typed, so that a wrong one comes back as it was and shows its error again.
function checkedFields(fields, nested = false) {
  if (!isRecord(fields) || Object.keys(fields).length > LIMITS.fields) throw new Error("its inputs are not a set of fields");
  return Object.fromEntries(Object.keys(fields).sort().map((name) => [name, fields[name]]).map(([name, value]) => {
    if (name === "cards" && !nested) {
      if (!Array.isArray(value) || value.length > LIMITS.cards) throw new Error(`“cards” must be a list of at most ${LIMITS.cards}`);
      return [name, value.map((card) => checkedFields(card, true))];
    }
    const text = typeof value === "number" ? String(value) : (value ?? "");
    if (!isText(text)) throw new Error(`“${name.slice(0, 40)}” must be a number, or text of at most ${LIMITS.characters} characters`);
    return [name, text];
  }));
}

function checkedConfiguration(saved, index) {
  if (!isText(saved?.name) || !isView(saved.view)) {
    throw new Error(`configuration ${index + 1} needs a “name”, and a “view” that is one of ${Object.keys(VIEWS).join(", ")}`);
  }
  return { name: saved.name.trim() || "Unnamed", view: saved.view, inputs: checkedFields(saved.inputs) };
}

function parseState(text) {
  let state;
  try {
    state = JSON.parse(text);
  } catch (error) {
    throw new Error(`it is cut short, or is not JSON (${error.message})`);
  }
  if (state?.format !== FORMAT.format || !Number.isInteger(state.version)) throw new Error(`it lacks this page's "format": "${FORMAT.format}" and "version": 1`);
  if (state.version > FORMAT.version) throw new Error(`it has format version ${state.version}: upgrade sweepfit`);
  const { view, inputs = {}, configurations = [] } = state;
  if (!isRecord(inputs) || !Array.isArray(configurations)) throw new Error("it was not made by this page");
  if (configurations.length > LIMITS.configurations) throw new Error(`it has over ${LIMITS.configurations} configurations`);
  return {
    view: isView(view) ? view : null,
    inputs: Object.fromEntries(Object.keys(inputs).filter(isView).map((name) => [name, checkedFields(inputs[name])])),
    configurations: configurations.map(checkedConfiguration),
  };
}

function toFragment({ view, inputs }) {
  const bytes = new TextEncoder().encode(JSON.stringify({ ...FORMAT, view, inputs }));
  return "#" + btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

function fromFragment(fragment) {
  const base64 = fragment.slice(1).replaceAll("-", "+").replaceAll("_", "/");
  if (base64.length > LIMITS.bytes || base64.length % 4 === 1 || /[^\w+/]/.test(base64)) throw new Error("it is cut short or damaged");
  return parseState(new TextDecoder().decode(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))));
}

async function fromFile(file) {
  if (file.size > LIMITS.bytes) throw new Error("it is over the limit of 1 MB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error("it is not UTF-8 text");
  }
  return parseState(text);
}

const toFile = (configurations) => JSON.stringify({ ...FORMAT, configurations }, null, 2) + "\n";

// Read afresh each time: another tab may have saved since.
function stored() {
  const text = localStorage.getItem(STORAGE_KEY);
  return text ? parseState(text).configurations : [];
}

function store(configurations) {
  if (configurations.length > LIMITS.configurations) throw new Error(`at most ${LIMITS.configurations} can be kept: delete some`);
  localStorage.setItem(STORAGE_KEY, toFile(configurations));
}
