"""`save_state_dict` and `load_state_dict` with Paddle's signatures. Paddle's own cannot load on a CPU.

A state is one safetensors file of whole tensors, so it loads at any stage on any number of ranks.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import paddle
import safetensors
import safetensors.paddle
from paddle import Tensor, nn

from paddle_embodied.core.errors import brief, one_line
from paddle_embodied.core.files import replacing
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.models import engines_of
from paddle_embodied.distributed.sharding.optimizer import STATE_OWNERS
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.ops import internals


def full_state_dict(layer: nn.Layer) -> dict[str, Tensor]:
    """Whole, dense copies of the parameters and buffers."""
    return {key: _dense(value).clone() for key, value in layer.state_dict().items()}


@contextlib.contextmanager
def loading_into(tensors: Iterable[Tensor]) -> Iterator[None]:
    """In this block, on every rank, setting the value of a parameter at stage 3 does not gather it."""
    with contextlib.ExitStack() as stack:
        for engine in engines_of(tensors):
            if engine.gatherer.units and not engine.is_loading:
                stack.enter_context(engine.loading_weights())
        yield


def _entries(state: MutableMapping, prefix: str = "") -> Iterator[tuple[str, MutableMapping, Any]]:
    """Each value's path, the mapping that holds it, and its key there."""
    for key, value in state.items():
        if isinstance(value, MutableMapping):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", state, key


def _saved_ids(folder: Path) -> list[int]:
    return sorted(int(path.stem[6:]) for path in folder.glob("state_*.safetensors") if path.stem[6:].isdecimal())


@paddle.no_grad()
def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_dist() and not all(placement.is_replicated() for placement in tensor.placements):
        tensor = paddle.distributed.unshard_dtensor(tensor)
    return internals.local(tensor).contiguous()


def save_state_dict(
    state_dict: MutableMapping,
    path: str | os.PathLike[str],
    process_group: Any = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    async_save: bool = False,
    safetensors: bool = False,
    save_replicas: bool = False,
) -> None:
    """Every rank calls it, and the coordinator writes. The file is complete when it returns, even with `async_save`."""
    ranks, folder, failure = world(), Path(path), None
    refuse_unless(process_group is None and not save_replicas, "Leave out process_group and save_replicas.")
    values = {name: holder[key] for name, holder, key in _entries(state_dict)}
    tensors = {name: _dense(value) for name, value in values.items() if isinstance(value, Tensor)}
    others = json.dumps({name: value for name, value in values.items() if name not in tensors}, default=float)
    if ranks.rank == coordinator_rank or ranks.is_local:
        number = max(_saved_ids(folder), default=-1) + 1 if unique_id is None else unique_id
        failure = _write(folder / f"state_{number}.safetensors", tensors, others)
    if not ranks.is_local:
        failure = ranks.all_gather_object("save_state_dict()", failure)[coordinator_rank]
    refuse_unless(failure is None, f"Could not save in {folder}: {failure}")


def _write(path: Path, tensors: dict[str, Tensor], others: str) -> str | None:
    """Returns why it failed, or None."""
    try:
        with replacing(path) as temporary:
            copies = {name: tensor.clone() for name, tensor in tensors.items()}  # the library refuses shared memory
            safetensors.paddle.save_file(copies, str(temporary), {"values": others})
    except (OSError, safetensors.SafetensorError) as error:
        return one_line(error)
    return None


@paddle.no_grad()
def load_state_dict(
    state_dict: MutableMapping,
    path: str | os.PathLike[str],
    process_group: Any = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    offload: bool = False,
) -> None:
    """Fills `state_dict` in place, and so the model or the sharded optimizer that it came from."""
    folder, ids = Path(path), _saved_ids(Path(path))
    refuse_unless(process_group is None, "Leave out process_group.")
    refuse_unless(
        ids and unique_id in (None, *ids),
        f"Rank {world().rank} finds no such state in {folder}. Give a folder from dist.save_state_dict that all share.",
    )
    file = folder / f"state_{ids[-1] if unique_id is None else unique_id}.safetensors"
    with safetensors.safe_open(str(file), "np") as opened:
        saved = json.loads(opened.metadata()["values"]) | safetensors.paddle.load_file(str(file))
    entries = list(_entries(state_dict))
    missing = [name for name, _, _ in entries if name not in saved]
    refuse_unless(not missing, f"{file} lacks {brief(missing)}. Load it into the model that it was saved from.")
    misfits = [name for name, holder, key in entries if _shape(holder[key]) != _shape(saved[name])]
    refuse_unless(not misfits, f"{file} has another shape for {brief(misfits)}.")
    with loading_into(holder[key] for _, holder, key in entries):
        for name, holder, key in entries:
            if isinstance(holder[key], Tensor):
                holder[key].set_value(saved[name].astype(holder[key].dtype))
            else:
                holder[key] = saved[name]
    for state in (state_dict, *state_dict.values()):
        if id(state) in STATE_OWNERS:
            STATE_OWNERS[id(state)].set_state_dict(state)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None
