"""π0 as the trainer and the server see it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.family import PADDED_WIDTHS
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Sample
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.pi0.config import Pi0Config
from paddle_embodied.models.pi0.layouts import Pi0Layout, Pi0OpenpiLayout, with_first_ports_names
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

    def weight_map(self, policy: Any) -> WeightMap:
        return with_first_ports_names(super().weight_map(policy))

    def _in_corner(self, frames: np.ndarray) -> np.ndarray:
        side, border = self.image_side, (self.config.image_border + 1) * 127.5
        square = np.full((len(frames), side, side, 3), border, np.float32)
        square[:, side - frames.shape[1] :, side - frames.shape[2] :] = frames
        return square

    def observations(self, samples: Sequence[Sample], noise: np.ndarray, acting: Sequence[int]) -> Pi05Observations:
        if self.config.frames_in_corner:
            views = [{name: self._in_corner(view) for name, view in sample.images.items()} for sample in samples]
            samples = [sample.replace(images=own) for sample, own in zip(samples, views, strict=True)]
        states = np.zeros((len(acting), self.state_width), np.float32)
        for row, index in zip(states, acting, strict=True):
            if (state := samples[index].state) is not None:
                row[: state.shape[1]] = state[0]
        return dataclasses.replace(super().observations(samples, noise, acting), state=states)
