// Carries the static site's requests to Python, in a worker. `send` keeps the promises of ../transport.js.

const send = (() => {
  const { site } = JSON.parse(document.getElementById("data").textContent);
  const home = new URL(".", location.href).href;
  const status = el("span.note", { id: "python", role: "status", style: "order: 1; margin-left: auto" });
  document.querySelector(".masthead").append(status);

  // Each site on an origin has its own cache. There is none on plain http, nor in some private windows.
  const opened = Promise.resolve(self.caches?.open(`sweepfit ${home}`)).catch(() => null);
  const parts = {};

  async function fetchPart(name) {
    if (location.protocol === "file:") throw new Error("a browser will not load it from a file. Serve this folder, as with “python -m http.server”");
    const cache = await opened;
    const kept = await cache?.match(name);
    const response = kept ?? (await fetch(name).catch(() => Promise.reject(new Error(`${name} could not be fetched. Check the connection`))));
    if (!response.ok) throw new Error(`the host answers ${response.status} for ${name}. Reload the page, as the site may have changed`);
    const copy = !kept && cache && response.clone();
    const part = await new Response(response.body.pipeThrough(new DecompressionStream("gzip"))).blob()
      .catch(() => Promise.reject(new Error(`${name} is cut short or damaged`)));
    if (copy) await cache.put(name, copy).catch(() => {}); // a full disk costs only the offline copy
    return part;
  }

  async function fetchParts(...wanted) {
    const blobs = await Promise.all(wanted.map((part) => parts[part] ?? fetchPart(site.parts[part]).then((blob) => (parts[part] = blob))));
    return Object.fromEntries(wanted.map((part, i) => [part, blobs[i]]));
  }

  // The page is kept only beside all of its own parts, and only then do those of the last build go.
  async function keepOffline() {
    const [cache, names] = [await opened, Object.values(site.parts).map((name) => home + name)];
    const isThisBuild = (text) => Object.values(site.parts).every((name) => text?.includes(name));
    let text = await (await cache.match(home))?.text();
    if (!isThisBuild(text)) text = await (await fetch(location.pathname, { cache: "force-cache" })).text();
    const held = (await cache.keys()).map(({ url }) => url);
    if (!isThisBuild(text) || !names.every((name) => held.includes(name))) throw new Error("not whole");
    await cache.put(home, new Response(text, { headers: { "Content-Type": "text/html" } }));
    await Promise.all(held.filter((url) => url !== home && !names.includes(url)).map((url) => cache.delete(url)));
    await navigator.serviceWorker.register("sweepfit-offline.js");
    await navigator.serviceWorker.ready;
  }

  // One Python, which takes one request at a time. It starts when first asked, and again after any failure.
  function python(show) {
    let worker;
    let queue = Promise.resolve();
    const call = (...message) => new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => ("failure" in data ? reject(new Error(data.failure)) : resolve(data.reply));
      worker.onerror = (event) => reject(new Error(event.message ?? "this browser would not run its worker"));
      worker.postMessage(message);
    });
    async function start() {
      show("Loading Python…");
      const interpreter = await fetchParts("loader", "glue", "wasm", "stdlib");
      worker = new Worker(URL.createObjectURL(new Blob([site.worker], { type: "text/javascript" })), { type: "module" });
      const [packages] = await Promise.all([fetchParts("packages", "own"), call("start", { ...interpreter, lock: site.lock })]);
      await call("load", { ...packages, calibration: site.calibration });
      show("Runs in your browser", true);
    }
    async function ask(path, body) {
      let problem = "Python did not load";
      try {
        if (!worker) await start();
        problem = "Python failed on these inputs, and will start afresh";
        return path && (await call("ask", { path, body }));
      } catch (error) {
        worker?.terminate();
        worker = null;
        show(`${problem}: ${error.message}.`);
        return { error: `${problem}: ${error.message}.` };
      }
    }
    return (path, body) => (queue = queue.then(() => ask(path, body)));
  }

  const quick = python((text, ready) => {
    fill(status, text);
    if (ready) keepOffline().then(() => fill(status, `${text}, offline too`), () => {});
  });
  const searcher = python(() => {});
  quick();

  // The worked examples were answered when the site was built. Blank fields and the order of keys say nothing.
  const keyOf = (question) => JSON.stringify(question, (_, value) => (value?.constructor !== Object ? value
    : Object.fromEntries(Object.keys(value).sort().filter((name) => value[name]?.length !== 0).map((name) => [name, value[name]]))));
  const answered = new Map(site.answered.map(([question, reply]) => [keyOf(question), reply]));

  return async (path, body, slow = false) => {
    const known = path === "/answer" && answered.get(keyOf(body));
    return known ? JSON.parse(known) : (slow ? searcher : quick)(path, JSON.stringify(body));
  };
})();
