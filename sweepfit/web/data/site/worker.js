// Python, off the page's thread. It is sent the interpreter, then the packages, and then requests, which it answers in order.

// The format is that of `_packed` in static.py.
function unpack(FS, buffer) {
  const bytes = new Uint8Array(buffer);
  let at = bytes.indexOf(10) + 1;
  for (const [path, size] of Object.entries(JSON.parse(new TextDecoder().decode(bytes.subarray(0, at))))) {
    FS.mkdirTree(path.slice(0, path.lastIndexOf("/")));
    FS.writeFile(path, bytes.subarray(at, (at += size)), { canOwn: true });
  }
}

let python, respond;
const address = (blob, type) => URL.createObjectURL(new Blob([blob], { type }));

const STEPS = {
  async start({ loader, glue, wasm, stdlib, lock }) {
    const [{ loadPyodide }, made] = await Promise.all([loader, glue].map((script) => import(address(script, "text/javascript"))));
    python = await loadPyodide({
      createPyodideModule: made.default,
      indexURL: `${address(wasm, "application/wasm")}#`, // the file name that Pyodide adds becomes a fragment
      stdLibURL: address(""),
      env: { PYTHONPATH: "/lib/python3.14" },
      lockFileContents: lock,
      fsInit: async (FS) => unpack(FS, await stdlib.arrayBuffer()),
    });
  },
  async load({ packages, own, calibration }) {
    for (const part of [packages, own]) unpack(python.FS, await part.arrayBuffer());
    respond = python.runPython(`
from sweepfit.web.routes import respond
from sweepfit.web.views import Views
lambda name: lambda path, body, views=Views((), name or None): respond(views, path, body)._asdict()`)(calibration);
  },
  ask({ path, body }) {
    const reply = respond(path, body);
    const { text, content_type, status } = reply.toJs();
    reply.destroy();
    return status !== 200 ? { error: text } : content_type === "text/html" ? { page: text } : JSON.parse(text);
  },
};

onmessage = async ({ data: [step, given] }) => {
  try {
    postMessage({ reply: await STEPS[step](given) });
  } catch (error) {
    console.error(error);
    postMessage({ failure: String(error.message ?? error).trim().split("\n").at(-1) });
  }
};
