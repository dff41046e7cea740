"""Fits a FAST tokenizer to the action chunks that a run would train on."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_embodied.api.datasets import check_outside_datasets, open_run_data
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import is_free
from paddle_embodied.core.sample import Draw, seeded
from paddle_embodied.data.chains import episodes_in
from paddle_embodied.transforms.fast import FastTokenizer
from paddle_embodied.transforms.pipeline import Pipeline

_MOST_ERROR = 0.1  # root mean square, where actions run from about -1 to 1


class Fitted(NamedTuple):
    """Measured on chunks that the fit has not seen."""

    codes: int
    codes_a_chunk: float
    error: float


def fit_fast(config: RunConfig, out: Path, vocab_size: int, scale: float, chunks: int) -> Fitted:
    require(hasattr(config.model, "fast"), f"{config.model.model_type} learns no FAST tokens. Only pi05 and pi0 do.")
    require(is_free(out), f"{out} exists. Choose another --out.")
    require(chunks >= 4, "--chunks must be at least 4.")
    check_outside_datasets(out.resolve(), "--out", config.data, config.training)
    model: Any = config.model  # it may already name the tokenizer that is about to be made
    config = dataclasses.replace(config, model=dataclasses.replace(model, fast=type(model.fast)()))
    data = open_run_data(config, origin=starting_origin(config))
    source, pipeline = episodes_in(data.train), Pipeline(data.family, data.statistics)
    assert source is not None
    found = []
    for index in seeded("fast").permutation(len(source))[: chunks + chunks // 4].tolist():
        sample = pipeline.apply(source.load(index, Draw(0, 0), with_images=False), None)[0]
        found.append(sample.targets[:, : data.family.robots[sample.embodiment].action_dim])
    require(len(found) >= 5, f"The data has only {len(found)} chunks. Give it at least 5 frames.")
    unseen = found[-(len(found) // 5) :]
    tokenizer = FastTokenizer.fit(found[: -len(unseen)], vocab_size, scale)
    codes = [tokenizer.encode(chunk) for chunk in unseen]
    errors = [tokenizer.decode(own, *chunk.shape) - chunk for own, chunk in zip(codes, unseen, strict=True)]
    error = float(np.sqrt(np.mean([np.square(item).mean() for item in errors])))
    require(error <= _MOST_ERROR, f"Its codes give the actions back with an error of {error:.2g}. Raise --scale.")
    tokenizer.save(out)
    return Fitted(tokenizer.vocab_size, float(np.mean(list(map(len, codes)))), error)
