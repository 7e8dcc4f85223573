"""Each view's answer, from the function behind the command that it shows."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sweepfit.commands.memory import MemoryOptions, memory
from sweepfit.common.errors import InputError
from sweepfit.common.options import command_line
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.conversations import PRESETS
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.spec import BITS
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.memory.vllm import KV_BYTES
from sweepfit.predict.sizing.calibrated import ASSUMED_TOKENS
from sweepfit.web.figures import described_card, described_model
from sweepfit.web.fleet import OF_ONE_GPU, fleet
from sweepfit.web.forms import (
    FORMS,
    FormField,
    Inputs,
    arguments,
    blaming,
    by_flag,
    example,
    fields,
    filled,
    flags,
    in_force,
    in_form_words,
)
from sweepfit.web.own import MAX_FILE_MB, OwnFiles, name_of
from sweepfit.web.prediction import own_example, prediction
from sweepfit.web.runs import TOGETHER, Runs
from sweepfit.web.verdict import Terms

Answer = dict[str, Any]

NO_RUNS = "No results were given. Start this page with “sweepfit ui FOLDER...” to browse your runs here."
LISTED_PRICES = "These options are at listed prices, not the one that you typed. A price list ranks them by yours."


class _Notices(logging.Handler):
    """What a command would warn of in a terminal, such as a field with no effect."""

    def __init__(self, notices: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.notices, self.thread = notices, threading.get_ident()  # the server has a thread for each request

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.notices.append(record.getMessage())


class Views:
    def __init__(self, paths: Sequence[Path], calibration: str | Path | None) -> None:
        self.calibration_flag = {"calibration": calibration} if calibration else {}
        self.calibration = load_calibration(calibration)
        self.own = OwnFiles()
        self.examples = {view: example(view) for view in FORMS}
        self.examples["predict"] = own_example(self.calibration) or self.examples["predict"]
        self.runs = Runs(paths, self.calibration if calibration else None)
        if self.runs.everything:
            self.runs.open(self.runs.everything)  # so that a wrong path is refused at the start

    def page_data(self) -> dict[str, Any]:
        names = {"models": sorted(shipped_models()), "gpus": sorted(shipped_accelerators())}
        return {
            "forms": FORMS | {"results": FORMS["results"] | {"empty": None if self.runs.paths else NO_RUNS}},
            "examples": self.examples | {"results": {"run": next(iter(self.runs.paths), "")}},
            "lists": names | {"precisions": list(BITS), "kv_precisions": list(KV_BYTES), "vllm_kv": ["auto", "fp8"]},
            "runs": list(self.runs.paths),
            "max_file_mb": MAX_FILE_MB,
        }

    def answer(self, view: str, inputs: Inputs, whole: bool = False) -> Answer:
        """The answer, its command line, notices, and what blank fields stood for.

        One that is `partial` has more when it is asked for in full. A report wants it `whole`: with the options too.
        """
        form, typed = "size" if view == "options" else view, inputs.typed
        full = whole or inputs.full or typed == self.examples[form]  # a static site has those ready before its Python
        if view == "options":
            typed = {name: text for name, text in typed.items() if name not in OF_ONE_GPU}
        unknown = sorted(typed.keys() - {field["name"] for field in fields(form)})
        with _speaking(form, typed) as notices:
            notices += [f"The input '{name[:40]}' is not one of this page's, and is ignored." for name in unknown]
            # `given` is for the command line, and `asked` has what the files hold in place of their names.
            given = flags(form, typed)
            asked: dict[str, Any] = given | {"calibration": self.calibration}
            given |= self.calibration_flag
            for name in (field["name"] for field in in_force(form, typed) if field.get("file")):
                if file_id := typed.get(name):
                    flag = "model" if name == "config" else name
                    given[flag], asked[flag] = name_of(file_id), self.own.value(name, file_id)
            if form == "results":
                reply = self._results(given, asked)
            elif form == "memory":
                reply = _memory(given, asked, inputs)
            else:
                if form == "predict":
                    answer = self._predict(asked, full)
                else:
                    answer = fleet(arguments(asked), "options" if view == "options" else "all" if full else "headline")
                if view == "options" and "usd_per_gpu_hour" in inputs.typed:
                    answer["notes"] = [LISTED_PRICES, *answer["notes"]]
                _reword(answer, by_flag(form, typed))
                reply = {"answer": answer, "command": command_line(form, given), "blanks": _conversation_blanks(given)}
                reply["partial"] = not full and view != "options"
                notices += _assumed_lengths(given, answer)
        if whole and view == "size" and answer["only_gpu"]:
            with suppress(InputError):
                answer["search"] = self.answer("options", inputs)
        return reply | {"notices": notices}

    def _predict(self, asked: dict[str, Any], full: bool) -> Answer:
        run = self.runs.open(self.runs.everything) if self.runs.everything else None
        calibration = asked.pop("calibration")
        return prediction(asked, calibration, run, full)

    def _results(self, given: dict[str, Any], asked: dict[str, Any]) -> Answer:
        run = self.runs.open(given.pop("run", ""))
        terms = Terms.of(**{name: value for name, value in asked.items() if name not in ("run", "calibration")})
        unread = [f"Not read: {error}" for error in self.runs.open(TOGETHER).unread]
        answer = run.findings._replace(notes=unread + run.findings.notes).judged(terms) | {"runs": self.runs.paths}
        return {"answer": answer, "command": command_line("report", given, *run.paths)}


@contextmanager
def _speaking(form: str, typed: Mapping[str, str]) -> Iterator[list[str]]:
    """Gathers notices. They and any error speak of the form's fields, not of flags."""
    named, notices = by_flag(form, typed), list[str]()
    logger, handler = logging.getLogger("sweepfit"), _Notices(notices)
    logger.addHandler(handler)
    try:
        yield notices
    except InputError as error:
        field = named.get(error.field or "")
        raise type(error)(in_form_words(str(error), named), field["name"] if field else error.field) from error
    finally:
        logger.removeHandler(handler)
    notices[:] = dict.fromkeys(in_form_words(notice, named) for notice in notices)


def _reword(answer: Answer, named: Mapping[str, FormField]) -> None:
    """With the form's words for the flags that it names."""
    for part in filter(None, [answer, answer.get("calibrated"), *answer.get("rows", ())]):
        part |= {key: in_form_words(part[key], named) for key in ("obstacle", "error", "assumed") if part.get(key)}
        part |= {key: [in_form_words(one, named) for one in part[key]] for key in ("warnings", "notes") if key in part}


def _memory(given: dict[str, Any], asked: dict[str, Any], inputs: Inputs) -> Answer:
    if not inputs.cards and "ram_gib" not in given:
        raise InputError("add a card, or give the RAM for the CPU alone.", "ram_gib")
    model = described_model(given.get("model", ""), inputs.typed, asked["model"] if "config" in inputs.typed else None)
    cards, blanks = [], model.blanks
    for index, typed in enumerate(inputs.cards):
        with blaming(lambda field: f"cards.{index}.{field}"):  # noqa: B023
            cards.append(card := described_card(filled(typed)))
        blanks |= {f"cards.{index}.{name}": text for name, text in card.blanks.items()}
    answer = memory(
        MemoryOptions.of(**arguments(asked | {"model": model.found}) | {"gpu": [one.found for one in cards]})
    )
    given = {"model": None, "gpu": [card.flag for card in cards]} | given | {"model": model.flag}
    if answer.engine != "vllm":
        given.pop("calibration", None)
    return {"answer": answer, "command": command_line("memory", given), "blanks": blanks}


def _conversation_blanks(given: Mapping[str, Any]) -> dict[str, str]:
    usual = PRESETS[given["workload"]]._asdict() if "workload" in given else {}
    blanks = {name: f"{value:,g}" for name, value in usual.items() if name not in given}
    return {"answer_tokens" if name == "output_tokens" else name: text for name, text in blanks.items()}


def _assumed_lengths(given: Mapping[str, Any], answer: Mapping[str, Any]) -> Iterator[str]:
    """`predict` may take them from a calibration, and arithmetic alone needs none."""
    for name in ("input_tokens", "output_tokens"):
        used = answer["row"].get(name) if "row" in answer else "model" in given and ASSUMED_TOKENS
        if used and not given.keys() & {name, "workload", "trace"}:
            yield f"{name} is blank, so {used:,.0f} is assumed. Lengths matter: give yours."
