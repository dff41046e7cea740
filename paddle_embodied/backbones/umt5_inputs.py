"""UMT5's sizes and its tokens. Apart from the layers, so that configs and loading workers need no Paddle."""

import html
import sys
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.processors import Limit
from paddle_embodied.core.settings import setting
from paddle_embodied.core.text import Tokenizer

BUCKETS = 32
FARTHEST = 128


@dataclass(frozen=True)
class Umt5Size:
    """The defaults are UMT5-XXL."""

    layers: int = setting(24, "Encoder layers.", least=1)
    width: int = setting(4096, "Width of a token.", least=1)
    heads: int = setting(64, "Attention heads.", least=1)
    head_size: int = setting(64, "Width of a head.", least=1)
    mlp: int = setting(10240, "Width of the MLP.", least=1)
    vocab_size: int = setting(256_384, "Rows of the token embedding.", least=1)


def clean_text(text: str) -> str:
    """As Wan does before tokenizing: broken Unicode is repaired, HTML unescaped and white space collapsed."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


def prompt_tokens(tokenizer: Tokenizer, text: str, limit: int, clean: bool = True) -> np.ndarray:
    """The ids of the text, unpadded. Like Wan, it cuts a text to `limit` tokens and keeps the end mark."""
    ids = tokenizer.encode(clean_text(text) if clean else text)
    return np.array(ids if len(ids) <= limit else ids[: limit - 1] + ids[-1:], np.int64)


def text_limit(tokenizer: Tokenizer, text: str, limit: int, setting: str, clean: bool = True) -> Limit:
    return Limit(len(prompt_tokens(tokenizer, text, sys.maxsize, clean)), limit, setting, cuts=True)


def distance_buckets(length: int) -> np.ndarray:
    """[queries, keys]. Each direction has 16 buckets: 8 for exact distances, and 8 that widen up to 128 tokens."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    side, exact = BUCKETS // 2, BUCKETS // 4
    # Squared, the edges are whole numbers, so no rounding moves a distance into its neighbour's bucket.
    wide_edges = exact**2 * (FARTHEST / exact) ** (2 * np.arange(exact) / exact)
    edges = np.concatenate([np.arange(1, exact) ** 2, np.rint(wide_edges)])
    return side * (ahead > 0) + np.digitize(ahead**2, edges)
