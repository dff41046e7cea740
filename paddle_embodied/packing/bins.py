"""Groups lengths into packs. Samples of one length are interchangeable, so the methods count lengths."""

import bisect
from dataclasses import dataclass
from typing import Literal

import numpy as np

from paddle_embodied.core.sample import seeded

Method = Literal["best", "ffd"]
_Filling = tuple[list[int], list[int]]  # the lengths in the order that they were placed; where each pack ends


@dataclass(frozen=True)
class Packs:
    members: np.ndarray  # every sample's index, pack after pack
    edges: np.ndarray  # where each pack starts in `members`, then their number

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.members[self.edges[index] : self.edges[index + 1]]


class _Stock:
    """The lengths that are still to be placed."""

    def __init__(self, lengths: np.ndarray) -> None:
        distinct, counts = np.unique(lengths, return_counts=True)
        self.left = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        self.ladder = [0, *self.left]
        self.below = list(range(len(self.ladder)))  # leads from a rung that has run out to a lower one

    def largest(self, room: int) -> int:
        """The longest that fits, or 0."""
        rung, below = bisect.bisect_right(self.ladder, room) - 1, self.below
        while below[rung] != rung:
            below[rung] = below[below[rung]]
            rung = below[rung]
        return self.ladder[rung]

    def take(self, length: int) -> None:
        self.left[length] -= 1
        if not self.left[length]:
            self.run_out(length)

    def run_out(self, length: int) -> None:
        del self.left[length]
        self.below[bisect.bisect_left(self.ladder, length)] -= 1


class _PairedStock(_Stock):
    """Also holds the lengths as the bits of a number and of its mirror image, so one AND finds all pairs of a sum."""

    def __init__(self, lengths: np.ndarray) -> None:
        super().__init__(lengths)
        self.top = 2 * self.ladder[-1]
        self.bits = sum(1 << length for length in self.left)
        self.mirror = sum(1 << (self.top - length) for length in self.left)

    def run_out(self, length: int) -> None:
        super().run_out(length)
        self.bits ^= 1 << length
        self.mirror ^= 1 << (self.top - length)

    def exactly(self, room: int) -> tuple[int, ...]:
        """One or two lengths that add up to `room`, or none."""
        if room in self.left:
            return (room,)
        if room > self.top:
            return ()
        longer = (self.bits & (self.mirror >> (self.top - room))).bit_length() - 1
        if longer < 0 or (2 * longer == room and self.left[longer] < 2):
            return ()
        return longer, room - longer


def first_fit_decreasing(lengths: np.ndarray, limit: int) -> _Filling:
    """Filling one pack at a time with the longest that fits gives the same packs as placing one sample at a time."""
    stock, placed, ends = _Stock(lengths), [], []
    while stock.left:
        room = limit
        while length := stock.largest(room):
            stock.take(length)
            placed.append(length)
            room -= length
        ends.append(len(placed))
    return placed, ends


def exact_fit(lengths: np.ndarray, limit: int, rng: np.random.Generator) -> _Filling:
    """Draws samples at random until one or two others fill the pack exactly."""
    stock, ends = _PairedStock(lengths), []
    placed: list[int] = []
    draws, drawn = iter(rng.permutation(lengths).tolist()), 0
    while stock.left:
        room = limit
        while room and stock.left:
            chosen = stock.exactly(room) if room < limit else ()
            if not chosen:
                while drawn not in stock.left:
                    drawn = next(draws)
                if drawn <= room:
                    chosen, drawn = (drawn,), 0
                elif longest := stock.largest(room):
                    chosen = (longest,)
                else:
                    break
            for length in chosen:
                stock.take(length)
                placed.append(length)
                room -= length
        ends.append(len(placed))
    return placed, ends


def lower_bound(lengths: np.ndarray, limit: int) -> int:
    """No packing has fewer packs."""
    return -(-int(lengths.sum()) // limit)


def pack_lengths(lengths: np.ndarray, limit: int, seed: int = 0, method: Method = "best") -> Packs:
    """`best` tries both methods and keeps the one with fewer packs. Packs, and the samples in each, are shuffled."""
    if len(lengths) == 0 or lengths.min() < 1 or lengths.max() > limit:
        raise ValueError(f"There must be lengths, all from 1 to {limit}.")
    rng = seeded(seed, "packing")
    fillings = [exact_fit(lengths, limit, rng)] if method == "best" else []
    if not fillings or len(fillings[0][1]) > lower_bound(lengths, limit):
        fillings.append(first_fit_decreasing(lengths, limit))
    placed, ends = min(fillings, key=lambda filling: len(filling[1]))
    shuffled, pack_of = rng.permutation(len(lengths)), np.empty(len(lengths), np.int64)
    places = np.repeat(rng.permutation(len(ends)), np.diff([0, *ends]))
    pack_of[shuffled[np.argsort(lengths[shuffled], kind="stable")]] = places[np.argsort(placed, kind="stable")]
    members = shuffled[np.argsort(pack_of[shuffled], kind="stable")]
    return Packs(members, np.concatenate([[0], np.cumsum(np.bincount(pack_of))]))
