"""Speculative decoding, described alike to `predict`, `size` and `memory`."""

import logging
from typing import Annotated, Self

from pydantic import Field, model_validator

from sweepfit.common.options import Option, Options
from sweepfit.common.validation import AS_GIVEN, Share, Whole
from sweepfit.common.values import Description, share, whole
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Speculation, speculation_of
from sweepfit.predict.memory.draft import Draft, load_draft

log = logging.getLogger(__name__)


class SpeculationOptions(Options):
    spec_decode: Annotated[
        str | None, AS_GIVEN, Option("Speculative decoding by its figures: tokens=3,acceptance=0.7,draft_cost=0.08.")
    ] = None
    draft_model: Annotated[
        Description | ModelSpec | None, AS_GIVEN, Option("Speculative decoding by its draft: mtp, or a small model.")
    ] = None
    draft_tokens: Annotated[Whole, Field(ge=1, le=64), Option("Tokens drafted in each step.")] = 3
    acceptance: Annotated[Share, Option("The chance that a drafted token is kept.")] = 0.7

    @model_validator(mode="after")
    def _name_what_is_ignored(self) -> Self:
        if not self.draft_model and not speculation_of(self.spec_decode):
            for name in sorted(self.model_fields_set & {"draft_tokens", "acceptance"}):
                log.warning(f"{name} has no effect without a draft. Give draft_model or spec_decode too.")
        return self

    def speculation_for(self, target: ModelSpec) -> tuple[Speculation | None, Draft | None]:
        """A deployment's `speculation` and `draft`. `memory.budget.with_draft_counted` then charges for the draft."""
        draft = load_draft(target, self.draft_model)
        stated, typical = speculation_of(self.spec_decode), Speculation()
        if not draft and not stated:
            return None, None
        tokens, acceptance, cost = stated or typical
        stated = Speculation(whole("tokens", tokens, 1, 64), share("acceptance", acceptance), share("draft_cost", cost))
        given = self.model_fields_set
        speculation = Speculation(
            self.draft_tokens if "draft_tokens" in given else stated.tokens,
            self.acceptance if "acceptance" in given else stated.acceptance,
            typical.draft_cost if draft else stated.draft_cost,
        )
        for figure, option in zip(Speculation._fields, ("draft_tokens", "acceptance", "draft_model"), strict=True):
            if getattr(stated, figure) not in (getattr(typical, figure), getattr(speculation, figure)):
                log.warning(f"spec_decode's {figure} is ignored, as {option} settles it.")
        return speculation, draft
