// Carries the page's requests. A reply is JSON, {page} for a report, or {error}.
// A `slow` request, such as a search, must not hold up the others.

async function send(path, body, slow = false) {
  try {
    const response = await fetch(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
    if (!response.ok) return { error: await response.text() };
    return response.headers.get("Content-Type").startsWith("text/html") ? { page: await response.text() } : await response.json();
  } catch {
    return { error: "the server does not answer. Start “sweepfit ui” again: your inputs are kept." };
  }
}
