// A report as a file: one view's answer, and how to get it again.

const DATA = JSON.parse(document.getElementById("data").textContent);

document.querySelector(".masthead").append(el("span.note", {}, DATA.made));
fill(document.querySelector("main"), el(".stack.document", {},
  el("h1", {}, DATA.title),
  notices(DATA),
  VIEWS[DATA.view].draw(DATA.answer, {}),
  DATA.labels && section("Inputs", el(".card", {}, facts(DATA.labels))),
  sameAnswer(DATA.command),
  DATA.configuration && el("section.screen", {}, el("h2", {}, "JSON"),
    jsonBlock("The configuration, which the calculator can import", "configuration", DATA.configuration),
    jsonBlock("The answer", "answer", JSON.stringify(DATA.answer, null, 2)))));

function jsonBlock(title, name, text) {
  return el("details.card.screen", {}, el("summary", {}, title),
    el(".stack", {}, el(".row", {}, button("Save as JSON", () => download(name, "json", text))), el("pre", {}, text)));
}
