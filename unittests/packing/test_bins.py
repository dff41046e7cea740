import numpy as np
import pytest

from paddle_embodied.packing.bins import first_fit_decreasing, lower_bound, pack_lengths
from unittests.packing.cases import DISTRIBUTIONS


def textbook_first_fit(lengths, limit):
    packs = []
    for length in sorted(lengths, reverse=True):
        if (pack := next((pack for pack in packs if sum(pack) + length <= limit), None)) is None:
            packs.append(pack := [])
        pack.append(length)
    return packs


def random_problem(seed):
    rng = np.random.default_rng(seed)
    limit = int(rng.choice([1, 2, 7, 10, 64, 1000]))
    least, most = sorted(rng.integers(1, limit + 1, 2))
    return rng.integers(least, most + 1, rng.integers(1, 80)), limit


def test_every_sample_comes_out_once_in_no_more_packs_than_first_fit():
    for seed in range(400):
        lengths, limit = random_problem(seed)
        for method in ("best", "ffd"):
            packs = pack_lengths(lengths, limit, seed, method)
            members = [packs[index] for index in range(len(packs))]
            assert sorted(np.concatenate(members)) == list(range(len(lengths)))
            assert all(0 < lengths[pack].sum() <= limit for pack in members)
            assert len(packs) <= len(textbook_first_fit(lengths.tolist(), limit))


def test_first_fit_decreasing_gives_the_textbook_packs():
    for seed in range(200):
        lengths, limit = random_problem(seed)
        placed, ends = first_fit_decreasing(lengths, limit)
        assert [pack.tolist() for pack in np.split(placed, ends[:-1])] == textbook_first_fit(lengths.tolist(), limit)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_fill_is_within_a_hundredth_of_the_lower_bound(name):
    lengths = DISTRIBUTIONS[name](np.random.default_rng(0), 50_000)
    assert lower_bound(lengths, 20480) / len(pack_lengths(lengths, 20480)) >= 0.99


@pytest.mark.parametrize("method", ["best", "ffd"])
def test_the_seed_alone_sets_an_order_that_ignores_length(method):
    lengths = np.random.default_rng(0).integers(300, 16000, 5000)
    packs, again, other = (pack_lengths(lengths, 20480, seed, method) for seed in (1, 1, 2))
    assert np.array_equal(packs.members, again.members) and not np.array_equal(packs.members, other.members)
    longest = [lengths[packs[index]].max() for index in range(len(packs))]
    assert abs(np.corrcoef(longest, np.arange(len(packs)))[0, 1]) < 0.1
