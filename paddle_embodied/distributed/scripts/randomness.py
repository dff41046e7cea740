"""All ranks draw the same numbers, so that splits and new models agree. Only noise and samples are a rank's own."""

import contextlib
import contextvars
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from paddle_embodied.core.files import digest
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.ops import internals

_NOT_DRAWS = ("seed", "get_state", "set_state", "shuffle", "permutation", "bytes")
NUMPY_DRAWS = [name for name in np.random.__all__ if hasattr(np.random.RandomState, name) and name not in _NOT_DRAWS]
_is_loading = contextvars.ContextVar("is_loading", default=False)


def seed_generators(seed: int) -> None:
    paddle.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def host_generators(seed: int | None = None) -> Iterator[None]:
    """What NumPy and Python draw in this block leaves no trace."""
    states = np.random.get_state(), random.getstate()
    if seed is not None:
        np.random.seed(seed)
        random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around a loader's own work, which is no part of a training step."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


@contextlib.contextmanager
def as_on_rank_zero(phase: Phase = Phase.BARRIER) -> Iterator[None]:
    """In this block NumPy and Python draw what they do on rank 0, so that all ranks shuffle alike."""
    kind, words, *rest = np.random.get_state()
    own = [[kind, np.asarray(words).tolist(), *rest], random.getstate()]
    states = world().all_gather_object("the loader's next epoch", own if world().rank == 0 else None, phase)
    with contextlib.nullcontext() if _are_alike(_host_seed()) or world().rank == 0 else host_generators():
        numpy_state, (version, python_words, spare) = states[0] or own
        np.random.set_state(tuple(numpy_state))
        random.setstate((version, tuple(python_words), spare))
        yield


def _are_alike(value: Any) -> bool:
    """Ranks that are somewhere else are not awaited."""
    return world().count_objects("the random generators", value, Phase.READING) == [(value, world().size)]


def _host_seed() -> str:
    return digest(np.random.get_state(legacy=False)["state"]["key"][:4].tolist())


class Streams:
    def __init__(self) -> None:
        self.were_unseeded = False  # so the script cannot tell them from the ranks' own
        self._loops: list[bool] = []  # in progress, each with whether NumPy's arrays are this rank's own in it
        self._shared: Any = None  # Paddle's state, while this rank draws its own numbers
        self._given_seed: int | None = None
        self._uses = itertools.count()

    def unify(self) -> None:
        """Gives all ranks one seed, for each generator that the script has not seeded yet."""
        is_seeded = internals.paddle_seed() < 2**32, np.random.mtrand.get_bit_generator().seed_seq is None
        seed = world().all_gather_object("enable_auto_dp()", random.SystemRandom().getrandbits(32))[0]
        self.were_unseeded = not any(is_seeded)
        if not is_seeded[0]:
            paddle.seed(seed)
        if not is_seeded[1]:
            np.random.seed(seed)
        # Python's does not show whether it was seeded. If all ranks have the same state, it was.
        if not is_seeded[1] and not _are_alike(digest(random.getstate())):
            random.seed(seed)
        self._given_seed = seed

    def own_seed(self) -> int:
        """Another on each rank, and at each call."""
        return int(digest(internals.paddle_seed(), _host_seed(), next(self._uses), world().rank)[:8], 16)

    @contextlib.contextmanager
    def training_loop(self, with_numpy: bool) -> Iterator[None]:
        """Paddle draws this rank's own numbers in this block, unless the script has seen to that."""
        if self._shared is None and _are_alike(internals.paddle_seed()):
            self._shared = internals.generator_states()
            paddle.seed(self.own_seed())
        self._loops.append(with_numpy)
        try:
            yield
        finally:
            self._loops.remove(with_numpy)
            if not self._loops and self._shared is not None:
                internals.set_generator_states(self._shared)
                self._shared = None

    def note_training_without_loader(self) -> None:
        """Such a script may draw its data, which was each rank's own before `unify`."""
        if self.were_unseeded and internals.paddle_seed() == self._given_seed:
            seed_generators(self.own_seed())

    def numpy_draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In a training step, an array is noise for this rank's rows. A single number holds for the whole batch."""
        if not any(self._loops) or _is_loading.get():
            return original(*args, **kwargs)
        with host_generators():
            is_array = np.ndim(original(*args, **kwargs)) > 0
        if not is_array:
            return original(*args, **kwargs)
        own = np.random.RandomState([np.random.randint(2**31), world().rank])
        return getattr(own, original.__name__)(*args, **kwargs)
