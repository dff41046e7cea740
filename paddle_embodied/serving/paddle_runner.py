"""The runner of a policy that is a Paddle layer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from paddle_embodied.core.trees import map_leaves
from paddle_embodied.serving.runner import PolicyRunner


class PaddleRunner(PolicyRunner):
    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with paddle.no_grad(), self.computing():
            yield

    def _as_inputs(self, batch: Any) -> Any:
        return map_leaves(lambda x: paddle.to_tensor(x) if isinstance(x, np.ndarray) else x, batch)

    def _marks_of_weights(self) -> list[bytes]:
        return [item.flatten()[:64].clone().numpy().tobytes() for item in self.policy.parameters()]
