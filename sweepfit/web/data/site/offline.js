// Opens the page with no network. The page itself fills the cache, and reads Python's parts from it.

addEventListener("install", () => skipWaiting());
addEventListener("fetch", (event) => {
  const { scope } = registration;
  if (![scope, `${scope}index.html`].includes(event.request.url.split(/[?#]/)[0]) || event.request.mode !== "navigate") return;
  const kept = () => caches.match(scope, { cacheName: `sweepfit ${scope}` });
  event.respondWith(fetch(event.request, { cache: "no-cache" }).then(async (fresh) => (fresh.status >= 500 && (await kept())) || fresh, kept));
});
