"""Each view's answer, from the function behind the command that it shows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweepfit.commands.memory import MemoryOptions, memory
from sweepfit.common.errors import InputError
from sweepfit.common.options import command_line
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.spec import BITS
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.memory.vllm import KV_BYTES
from sweepfit.web.fleet import among_options, fleet, options
from sweepfit.web.forms import FORMS, Inputs, arguments, blaming, example, flags
from sweepfit.web.prediction import own_example, prediction
from sweepfit.web.runs import Runs
from sweepfit.web.verdict import Terms

Answer = dict[str, Any]

NO_RUNS = "No results were given. Start this page with “sweepfit ui FOLDER...” to browse your runs here."


class Views:
    def __init__(self, paths: Sequence[Path], calibration: str | Path | None) -> None:
        self.calibration_flag = {"calibration": calibration} if calibration else {}
        self.calibration = load_calibration(calibration)
        self.runs = Runs(paths, self.calibration if calibration else None)
        if self.runs.everything:
            self.runs.open(self.runs.everything)  # so that a wrong path is refused at the start

    def page_data(self) -> dict[str, Any]:
        names = {"models": sorted(shipped_models()), "gpus": sorted(shipped_accelerators())}
        examples = {view: example(view) for view in FORMS} | {"results": {"run": next(iter(self.runs.paths), "")}}
        return {
            "forms": FORMS | {"results": FORMS["results"] | {"empty": None if self.runs.paths else NO_RUNS}},
            "examples": examples | {"predict": own_example(self.calibration) or examples["predict"]},
            "lists": names | {"precisions": list(BITS), "kv_precisions": list(KV_BYTES)},
            "runs": list(self.runs.paths),
        }

    def answer(self, view: str, inputs: Inputs, whole: bool = False) -> Answer:
        """The answer and its command line. The cheapest options take a search, so the page asks for them apart."""
        unit = (inputs.model_extra or {}).get("demand_unit")
        with blaming(lambda field: "demand" if field and field == unit else field):
            given = flags("size" if view == "options" else view, inputs)
            if view in ("size", "options"):
                asked = arguments(given) | {"calibration": self.calibration}
                answer = fleet(asked, whole) if view == "size" else options(asked)
                shown = given if view == "size" else among_options(given)
                return {"answer": answer, "command": command_line("size", shown | self.calibration_flag)}
            return {"predict": self._predict, "memory": self._memory}.get(view, self._results)(given)

    def _memory(self, given: dict[str, Any]) -> Answer:
        if not given["gpu"] and "ram_gib" not in given:
            raise InputError("add a card, or give the RAM for the CPU alone.", "ram_gib")
        answer = memory(MemoryOptions.of(**arguments(given), calibration=self.calibration))
        used = self.calibration_flag if answer.engine == "vllm" else {}
        return {"answer": answer, "command": command_line("memory", given | used)}

    def _predict(self, given: dict[str, Any]) -> Answer:
        run = self.runs.open(self.runs.everything) if self.runs.everything else None
        answer = prediction(given, self.calibration, run)
        return {"answer": answer, "command": command_line("predict", given | self.calibration_flag)}

    def _results(self, given: dict[str, Any]) -> Answer:
        run = self.runs.open(given.pop("run", ""))
        command = command_line("report", given | self.calibration_flag, *run.paths)
        return {"answer": run.findings.judged(Terms.of(**given)), "command": command}
