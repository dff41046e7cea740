"""How much the batch in hand counts. A script's loader sets it, and its loss and optimizer read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.files import digest
from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.refusals import refuse_unless

Tensor.batch_share = None  # on the tensors of a batch as it came from the loader


@dataclass(frozen=True)
class Share:
    """This rank's share of a batch. `weight` makes up for uneven shares when the ranks' losses are means.

    A rank that has no share is given a filler batch with a weight of 0, so that all ranks take the same steps.
    """

    weight: float = 1.0
    is_whole: bool = False  # every rank has all of the batch
    rows: int | None = field(default=None, compare=False)  # known if we split the batch, and not the script
    is_examined: bool = field(default=False, compare=False)  # its loss must have a form that is known to be right
    shapes: str = field(default="", compare=False)  # of one sample

    @property
    def is_filler(self) -> bool:
        return self.weight == 0


class Shares:
    def __init__(self) -> None:
        self.current = Share()  # of the batch that the model is working on
        self.is_evaluating = False  # on a whole batch, which one rank may do alone
        self.has_had_a_batch = False
        self.forward_passes = self.backward_passes = 0
        self._batches = ""  # a digest of all that were split so far
        self._since_step: list[Share] = []
        self._not_yet_run: set[Share] = set()
        self._awaiting_backward: set[Share] = set()
        self._totals: set[float] = set()
        self._miscounted = 0.0

    def note_batch(self, batch: Any, share: Share, indices: Any = None) -> None:
        for tensor in leaves(batch, Tensor):
            tensor.batch_share = share
        self.is_evaluating, self.has_had_a_batch = share.is_whole, True
        if not share.is_whole:
            self._batches = digest(self._batches, indices)
            self._since_step.append(share)
        if paddle.is_grad_enabled() or not share.is_whole:
            self.current = share
            self._not_yet_run.add(share)
            self._awaiting_backward.clear()

    def end_epoch(self, before: Share) -> None:
        """`before` was current when the epoch began, as when validation runs inside a training step."""
        self.is_evaluating = False
        if not paddle.is_grad_enabled():
            self._since_step = [share for share in self._since_step if share is before]
        if not self._not_yet_run or self.current.is_filler:
            self.current = before

    @property
    def is_alone(self) -> bool:
        return world().is_local or (self.is_evaluating and not paddle.is_grad_enabled())

    def note_forward(self, inputs: Iterable[Tensor]) -> None:
        """A script may fetch batches first and run them later. The model's inputs then tell which one it runs."""
        if self.is_alone:
            return
        marks = [item.batch_share or item.batch_part.share for item in inputs if item.batch_share or item.batch_part]
        refuse_unless(
            marks or len({share.weight for share in self._not_yet_run}) <= 1,
            "Several batches were fetched that the ranks share unevenly, and the model's inputs do not show which one "
            "this is. Pass the model a tensor of the batch as it came from the loader.",
        )
        self._not_yet_run.clear()
        self.forward_passes += 1
        self.current = marks[0] if marks else self.current
        if paddle.is_grad_enabled():
            self._awaiting_backward.add(self.current)

    def note_backward(self) -> None:
        shares, self._awaiting_backward = self._awaiting_backward, set()
        refuse_unless(
            len({share.weight for share in shares if not share.is_examined}) <= 1,
            "This loss covers several batches that the ranks share unevenly. Call backward() after each batch, or use "
            "batch sizes that divide by the number of ranks.",
        )
        self.backward_passes += 1

    @property
    def only_fillers(self) -> bool:
        return bool(self._since_step) and all(share.is_filler for share in self._since_step)

    def note_total(self, count: float, total: float) -> None:
        """A `total` of `global_mean` may have counted a filler among real batches."""
        self._totals.add(total)
        if self.current.is_filler and not self.only_fillers:
            self._miscounted += count

    def check_step(self, rate: float) -> float:
        """Checks that the ranks take the same step. Returns the factor that takes fillers back out of `total`."""
        own: dict[str, Any] = {"miscounted": self._miscounted, "totals": dict.fromkeys(self._totals, 1)}
        report = world().sum_object(
            "optimizer.step()", own | {"batches": {self._batches: 1}, "rates": {float(rate): 1}}
        )
        self._miscounted, self._totals, self._since_step = 0.0, set(), []
        self._not_yet_run, self._awaiting_backward = set(), set()
        refuse_unless(
            len(report["batches"]) == 1,
            "The ranks are at different batches, so some have skipped or drawn one by their own loss, data or random "
            "numbers. Decide from a value that all ranks share, such as the result of dist.global_mean.",
        )
        refuse_unless(
            len(report["rates"]) == 1,
            "The ranks have different learning rates, as when a schedule is given one rank's own loss. Give it a value "
            "that all ranks share, such as the result of dist.global_mean.",
        )
        miscounted, totals = report["miscounted"], set(map(float, report["totals"]))
        if not miscounted:
            return 1.0
        refuse_unless(
            len(totals) == 1,
            "A rank ran out of batches inside an accumulated step that has several `total`s, which cannot be exact. "
            "Give every rank the same number of batches, or use one total.",
        )
        total = totals.pop()
        return total / (total - miscounted) if total > miscounted else 1.0
