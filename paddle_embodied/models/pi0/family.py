"""π0 as the trainer and the server see it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.family import PADDED_WIDTHS
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Sample
from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi0.layouts import Pi0Layout, Pi0OpenpiLayout
from paddle_embodied.models.pi05.family import PiFamily
from paddle_embodied.models.pi05.processing import Pi05Observations
from paddle_embodied.models.pi05.prompts import Prompting, bare_tokens


class Tokenize(Prompting[Pi0Config]):
    def tokens(self, instruction: str, sample: Sample) -> list[int]:
        if self.config.prompt_format == "openpi":
            return bare_tokens(self.tokenizer, instruction)
        return self.tokenizer.encode(instruction.removesuffix("\n") + "\n")


@register_model("pi0")
class Pi0(PiFamily[Pi0Config]):
    config_class = Pi0Config
    prompting = Tokenize
    layouts = (Pi0Layout(), Pi0OpenpiLayout())
    width_settings = PADDED_WIDTHS

    @property
    def state_width(self) -> int:
        """A robot without a state has the token all the same, of a zero."""
        return self.width("state") or 1

    def build_policy(self) -> Any:
        from paddle_embodied.models.pi0.policy import Pi0Policy

        return Pi0Policy(self.config, self.width("action"), self.state_width)

    def observations(self, samples: Sequence[Sample], noise: np.ndarray, acting: Sequence[int]) -> Pi05Observations:
        states = np.zeros((len(acting), self.state_width), np.float32)
        for row, index in zip(states, acting, strict=True):
            if (state := samples[index].state) is not None:
                row[: state.shape[1]] = state[0]
        return dataclasses.replace(super().observations(samples, noise, acting), state=states)
