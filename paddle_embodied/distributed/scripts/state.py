"""What auto-DP knows of the running script, and what it has patched for it."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts.randomness import Streams
from paddle_embodied.distributed.scripts.shares import Share, Shares
from paddle_embodied.distributed.sharding.replicas import Replicas

Function = Callable[..., Any]
_ABSENT = object()


class Script:
    def __init__(self) -> None:
        self.loss = "auto"
        self.is_enabled = self.is_intercepting = False
        self.is_written_for_ranks = False  # it has wrapped a model in DataParallel
        self.has_global_mean = False  # since the last backward pass
        self.backward_depth = 0
        self.shares, self.streams, self.replicas = Shares(), Streams(), Replicas()
        # Each trained model, to the number of backward passes before it came.
        self.models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.meshes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of layers from shard_layer
        self.stages: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of layers from fully_shard
        self.labelled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # parameters
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the sharded ones
        self._replaced: list[tuple[Any, str, Any]] = []
        self._told: set[str] = set()

    def loss_factor(self, share: Share) -> float:
        """For this rank's loss, so that the average of the ranks' gradients is the wanted one."""
        if share.is_examined or share.is_whole:
            return 1.0
        return float(world().size * (not share.is_filler)) if self.loss == "sum" else share.weight

    def tell(self, sentence: str, topic: str = "") -> None:
        """Once for each topic."""
        if world().rank == 0 and (topic or sentence) not in self._told:
            self._told.add(topic or sentence)
            print(f"Auto-DP: {sentence}", file=sys.stderr, flush=True)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Function) -> None:
        """`wrapper` is called with the original function, and then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace(owner, name, function)

    def restore_paddle(self) -> None:
        while self._replaced:
            owner, name, original = self._replaced.pop()
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


@functools.cache
def script() -> Script:
    return Script()
