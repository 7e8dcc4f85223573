"""Speculative decoding, described alike to `predict`, `size` and `memory`."""

import logging
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field

from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import AS_GIVEN, Share, Whole
from sweepfit.common.values import Description
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Speculation, speculation_of
from sweepfit.predict.memory.draft import Draft, load_draft

log = logging.getLogger(__name__)

_TYPICAL = Speculation()
_OVERRIDES = {"draft_tokens": "tokens", "acceptance": "acceptance"}  # each option, and the figure that it sets


def warn_of_no_effect(options: Options, names: Iterable[str], why: str) -> None:
    """Of those among `names` that were given."""
    for name in names:
        if name in options.model_fields_set and getattr(options, name) not in ("", [], ()):
            log.warning(f"{name} has no effect {why}.")


class SpeculationOptions(Options):
    spec_decode: Annotated[
        str | None,
        AS_GIVEN,
        Option("Speculative decoding by its figures: tokens=3,acceptance=0.7,draft_cost=0.08.", metavar="TEXT"),
    ] = None
    draft_model: Annotated[
        Description | ModelSpec | None, AS_GIVEN, Option("Speculative decoding by its draft: mtp, or a small model.")
    ] = None
    draft_tokens: Annotated[Whole, Field(ge=1, le=64), Option("Tokens drafted in each step.")] = _TYPICAL.tokens
    acceptance: Annotated[Share, Option("The chance that a drafted token is kept.")] = _TYPICAL.acceptance

    @classmethod
    def of(cls, **given: object) -> Self:
        """Not a pydantic validator, which would lose the field that an error blames."""
        options = super().of(**given)
        stated = speculation_of(options.spec_decode)
        if stated and options.draft_model:
            raise InputError("give spec_decode (the draft's figures) or draft_model, not both.", "draft_model")
        if not stated and not options.draft_model:
            warn_of_no_effect(options, _OVERRIDES, "without draft_model or spec_decode")
        for name, figure in _OVERRIDES.items():
            agreeing = getattr(_TYPICAL, figure), getattr(options, name)
            if stated and name in options.model_fields_set and getattr(stated, figure) not in agreeing:
                log.warning(f"spec_decode's {figure} is ignored, as {name} overrides it.")
        return options

    def speculation_for(self, target: ModelSpec) -> tuple[Speculation | None, Draft | None]:
        """A deployment's `speculation` and `draft`. `memory.budget.with_draft_counted` then charges for the draft."""
        draft = load_draft(target, self.draft_model)
        speculation = _TYPICAL if draft else speculation_of(self.spec_decode)
        given = {figure: getattr(self, name) for name, figure in _OVERRIDES.items() if name in self.model_fields_set}
        if "acceptance" in given:
            given["acceptance_stated"] = True
        return speculation and speculation._replace(**given), draft
