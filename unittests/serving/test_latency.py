"""What makes a served chunk faster, apart from the checks that every family gets."""

from unittest.mock import patch

import numpy as np
import paddle
import pytest

from paddle_embodied import load_policy
from paddle_embodied.core.errors import UserError
from paddle_embodied.nn import time_cache
from paddle_embodied.ops import graphs
from paddle_embodied.ops.cpu import native
from unittests.models.test_every_family import chunks_of
from unittests.ops.gpu_stand_ins import pretend_graphs
from unittests.ops.kernels import require_kernels


def test_what_depends_on_the_time_alone_is_computed_once(tiny_run):
    require_kernels()
    policy, counts = load_policy(tiny_run), []
    for _ in range(2):
        with patch.object(native, "call", wraps=native.call) as call:
            chunks_of(policy)
        rows = [made.args[-3] for made in call.call_args_list if made.args[0] == "linear_forward"]
        counts.append(rows.count(1))
    # Of the ten times, each chunk computes one again, to see whether the weights have changed.
    assert counts[0] > 5 * counts[1]


def test_a_full_time_cache_gives_the_same_actions(tiny_run, monkeypatch):
    wanted = chunks_of(load_policy(tiny_run))
    monkeypatch.setattr(time_cache, "MAX_TIMES", 2)
    np.testing.assert_array_equal(chunks_of(load_policy(tiny_run)), wanted)


def test_int8_narrows_the_wide_linear_layers(tiny_run):
    types = {name: item.dtype for name, item in load_policy(tiny_run, dtype="int8").policy.named_parameters()}
    assert types["language.0.mlp.up_proj.weight"] == paddle.int8
    assert types["action_out_proj.weight"] == types["embed_tokens.weight"] == paddle.float32


def test_a_graph_that_ignores_its_inputs_is_not_used(tiny_run, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "record", lambda work: (work(), lambda: None))
    policy, wanted = load_policy(tiny_run, cuda_graphs=True), chunks_of(load_policy(tiny_run))
    for _ in range(2):
        np.testing.assert_array_equal(chunks_of(policy), wanted)
    assert caplog.text.count("a replay differs") == 1


def test_graphs_need_a_gpu(tiny_run):
    with pytest.raises(UserError, match="needs a GPU"):
        load_policy(tiny_run, cuda_graphs=True)
