// Each view: how to draw its answer, and the figures by which its saved configurations are compared.
// `draw` gets `set`, which changes inputs, and `also`, which asks for more. A report has neither.
// With an answer that is not yet whole, it gets `waiting` to show in place of the rest.

const VIEWS = {
  size: { draw: sizeView, figures: SIZE_FIGURES },
  predict: { draw: predictView, figures: PREDICT_FIGURES },
  memory: { draw: memoryView, figures: MEMORY_FIGURES },
  results: { draw: reportView, figures: REPORT_FIGURES },
};

const notices = (reply) => reply.notices?.map((text) => callout("warn", capital(text)));
const sameAnswer = (command) => section("The same from the command line", commandLine(command));
