"""Random arrays that depend only on a name, so tests and reference scripts agree without storing them."""

import math
import zlib

import numpy as np


def named_rng(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def normal(name, *shape):
    return named_rng(name).standard_normal(shape).astype(np.float32)


def pixels(name, *shape):
    return named_rng(name).integers(0, 256, shape, dtype=np.uint8)


def random_weight(name, shape, centre=0.0):
    values = normal(name, *shape)
    if sum(size > 1 for size in shape) <= 1 or shape[0] == 1:
        return 0.1 * values + np.float32(centre)
    return values * np.float32(math.prod(shape[1:]) ** -0.5)
