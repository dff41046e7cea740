"""Whether all ranks have the same data, so that they can share out its batches. Only checksums cross ranks."""

import zlib
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.io import DataLoader, Dataset

from paddle_embodied.core.trees import map_leaves
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.scripts.randomness import host_generators, seed_generators
from paddle_embodied.ops import internals

_PROBES = 4  # samples, spread over the dataset
_CHECKED = "auto_dp_checked_length"  # set on a dataset that all ranks were found to have


def fingerprint(data: Any) -> list[int]:
    """A checksum of each array and number. Texts count only if there is nothing else: paths may differ by machine."""
    numbers: list[int] = []
    texts: list[int] = []

    def add(leaf: Any) -> None:
        if isinstance(leaf, str):
            texts.append(zlib.crc32(leaf.encode(errors="replace")))
        elif (array := np.asarray(internals.local(leaf) if isinstance(leaf, Tensor) else leaf)).dtype != object:
            numbers.append(zlib.crc32(np.ascontiguousarray(array).data))

    map_leaves(add, data)
    return numbers or texts


class _Probes(Dataset):
    """The fingerprints of a few samples, each loaded twice with the same random numbers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> list[np.ndarray]:
        states, found = internals.generator_states(), []
        with host_generators():
            for index in np.linspace(0, len(self.dataset) - 1, _PROBES, dtype=int).tolist() * 2:
                seed_generators(0)
                found.append(np.array([0, *fingerprint(self.dataset[index])]))
        internals.set_generator_states(states)
        return found


def data_are_alike(loader: DataLoader, is_asserted: bool) -> bool:
    """What a dataset draws from a generator of its own cannot be compared. It passes only with `is_asserted`."""
    dataset = loader.dataset
    if getattr(dataset, _CHECKED, None) == len(dataset) or not len(dataset):
        return True
    if loader.num_workers:  # a file or a decoder that this process has opened may not survive the workers' fork
        with host_generators():
            probes = DataLoader(_Probes(dataset), batch_size=None, num_workers=1, worker_init_fn=loader.worker_init_fn)
            (found,) = internals.paddles_iterator(probes)
    else:
        found = _Probes(dataset)[0]
    found = [np.asarray(item).tolist() for item in found]
    pairs = [zip(first, second, strict=False) for first, second in zip(found[:_PROBES], found[_PROBES:], strict=True)]
    steady = [[first if first == second else None for first, second in pair] for pair in pairs]
    reports = world().count_objects("comparing the datasets", [len(dataset), steady])
    are_alike = len(reports) == 1 and (is_asserted or not any(None in sample for sample in steady))
    if are_alike and hasattr(dataset, "__dict__"):
        vars(dataset)[_CHECKED] = len(dataset)
    return are_alike
