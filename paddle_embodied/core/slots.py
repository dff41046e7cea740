"""Which embodiment's weights each token uses, when many samples' tokens are laid end to end."""

from collections.abc import Sequence

import numpy as np


class Slots:
    """Sample i has `lengths[i]` tokens (or `lengths`, if that is one number) and uses slot `ids[i]`.

    Like `Ranges`, it is made in `collate` and stays on the host.
    """

    def __init__(self, ids: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray | int = 1) -> None:
        of_token = np.repeat(np.asarray(ids, np.int64), lengths)
        if not len(of_token) or of_token.min() < 0:
            raise ValueError("Slots need at least one token, and no id below 0.")
        self.tokens = len(of_token)
        self.used, counts = np.unique(of_token, return_counts=True)
        self.counts: list[int] = counts.tolist()
        # Brings the tokens of each slot together. None if they already are.
        self.order = None if (np.diff(of_token) >= 0).all() else np.argsort(of_token, kind="stable")
