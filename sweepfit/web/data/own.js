// The user's own files. This browser keeps them by id, and hands one to Python whenever Python lacks it.

const HUB_ID = /^\w[\w.-]*\/\w[\w.-]*$/;
const fileName = (id) => id.replace(/#\w+$/, "");
const brought = new Map();

// Where the browser will not store a file, it lasts until the page is closed.
function fileStore(work) {
  return new Promise((resolve, reject) => {
    const opening = Object.assign(indexedDB.open("sweepfit-files"), { onerror: reject });
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => {
      const request = work(opening.result.transaction("files", "readwrite").objectStore("files"));
      Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject });
      opening.result.close();
    };
  }).catch(() => null);
}

async function handOver({ name, blob }, slow) {
  const url = await new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsDataURL(new Blob([blob]));
  });
  return url ? send("/file", { name, content: url.split(",")[1] ?? "" }, slow) : { error: "the browser cannot read it. Is it a folder?" };
}

// Returns {field, id}, or {error}.
async function bringFile(name, blob) {
  if (blob.size > DATA.max_file_mb * 1e6) {
    return { error: `it has ${num(Math.ceil(blob.size / 1e6))} MB, and the page takes up to ${DATA.max_file_mb}. Keep a trace's start, or use the command line.` };
  }
  const reply = await handOver({ name, blob }, false);
  if (reply.id) {
    // A copy, as the file on disk may change.
    brought.set(reply.id, { name, blob: new Blob([await blob.arrayBuffer()]) });
    await fileStore((files) => files.put(brought.get(reply.id), reply.id));
  }
  return reply;
}

async function sendWithFiles(path, body, slow = false) {
  const resent = new Set();
  for (;;) {
    const reply = await send(path, body, slow);
    const id = reply.missing && body.inputs[reply.field];
    const file = id && !resent.has(id) && (brought.get(id) ?? await fileStore((files) => files.get(id)));
    if (!file) return reply;
    resent.add(id);
    await handOver(file, slow);
  }
}

async function bringFromHub(id) {
  const otherwise = "Download its config.json, and add that.";
  try {
    const options = { credentials: "omit", referrerPolicy: "no-referrer", signal: AbortSignal.timeout(20_000) };
    const response = await fetch(`https://huggingface.co/${id}/resolve/main/config.json`, options);
    if (response.ok) return await bringFile(id, await response.blob());
    return { error: response.status === 404 ? "Hugging Face has no config.json for it." : `Hugging Face refused (${response.status}): it is gated, private or misspelt. ${otherwise}` };
  } catch {
    return { error: `Hugging Face cannot be reached. ${otherwise}` };
  }
}

// Drops anywhere on the page. A paste into a field is typing, unless it has several lines or is JSON.
function catchFiles(take) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    take([...event.dataTransfer.files]);
  });
  addEventListener("paste", (event) => {
    const [files, text] = [[...event.clipboardData.files], event.clipboardData.getData("text/plain")];
    const isDocument = /^\s*[[{]|\S\s*\n\s*\S/.test(text) || (text && event.target.matches(".paste"));
    if (!isDocument && (text || !files.length)) return;
    event.preventDefault();
    take(isDocument ? [new File([text], "pasted.txt")] : files);
  });
}
