"""The closed list of operations that keep samples apart, and where each leaves their axis.

A rule gives, for each axis of each operand, the result's axis that it becomes, or None where elements along it are
mixed. An operand that is left out is mixed along every axis, as a weight is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.scripts.parts import Own, Part, Rows

Axes = Sequence[int | None]
Mapping = Sequence[tuple[Tensor, Axes]]


class Call:
    """An operation, made before it runs: one that works in place may change its operand's shape."""

    results: list[Tensor]

    def __init__(self, name: str, args: tuple, kwargs: dict, tensors: list[Tensor]) -> None:
        self.name, self.args, self.kwargs, self.tensors = name, args, kwargs, tensors
        self.shapes = {id(tensor): list(tensor.shape) for tensor in tensors}

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        given = (
            self.args[place]
            if place < len(self.args)
            else next((self.kwargs[n] for n in names if n in self.kwargs), None)
        )
        return default if given is None else given

    def shape(self, tensor: Tensor) -> list[int]:
        return self.shapes[id(tensor)]

    def ndim(self, tensor: Tensor) -> int:
        return len(self.shapes[id(tensor)])

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def first(self) -> Tensor:
        return leaves(self.argument(0, "x", "input"), Tensor)[0]

    def axes(self, place: int, ndim: int | None = None) -> list[int]:
        """Those that the argument names. None or an empty list names all."""
        ndim = self.ndim(self.first) if ndim is None else ndim
        named = np.ravel(self.argument(place, "axis", "dim", "dims", default=[])).tolist()
        return [axis % max(ndim, 1) for axis in named] or list(range(ndim))


def _without(ndim: int, mixed: Iterable[int], are_removed: bool = False) -> Axes:
    mixed = set(mixed)
    return [None if axis in mixed else axis - are_removed * sum(item < axis for item in mixed) for axis in range(ndim)]


def _broadcast(call: Call) -> Mapping:
    return [(item, range(call.result.ndim - call.ndim(item), call.result.ndim)) for item in call.tensors]


def _batch_first(operands: int, call: Call) -> Mapping:
    return [(item, _without(call.ndim(item), range(1, 9))) for item in call.tensors[:operands]]


def _but_last(mixed: int, operands: int, call: Call) -> Mapping:
    return [(item, _without(ndim := call.ndim(item), range(ndim - mixed, ndim))) for item in call.tensors[:operands]]


def _along(place: int, call: Call) -> Mapping:
    is_flattened = {"p_norm": 5, "cumsum": 2, "logcumsumexp": 2, "prod": 3}.get(call.name)
    if is_flattened and call.argument(is_flattened):
        return []
    ndim = call.ndim(call.first)
    axes = _without(ndim, call.axes(place), call.result.ndim < ndim)
    return [(item, axes) for item in call.tensors if call.ndim(item) == ndim]


def _gather(call: Call) -> Mapping:
    (axis,), index, ndim = call.axes(2), call.tensors[1], call.ndim(call.first)
    return [(call.first, _without(ndim, [axis], call.result.ndim < ndim)), (index, [axis, None][: call.ndim(index)])]


def _new_axes(call: Call) -> Mapping:
    order: list[int | None] = list(range(call.ndim(call.first)))
    for axis in np.ravel(call.argument(1, "axis", "dim", default=0)).tolist():
        order.insert(axis % (len(order) + 1), None)
    axes = [place for place, axis in enumerate(order) if axis is not None]
    return [(item, axes) for item in leaves(call.argument(0, "x"), Tensor)]


def _transpose(call: Call) -> Mapping:
    ndim = call.ndim(call.first)
    order = [axis % ndim for axis in call.args[1]]
    return [(call.first, [order.index(axis) if axis in order else axis for axis in range(ndim)])]


def _product(call: Call) -> Mapping:
    mapping, ndim = [], call.result.ndim
    x, y = call.first, call.argument(1, "y", "other", "mat2")
    for side, (item, other) in enumerate([(x, y), (y, x)]):
        matrix: list[int | None] = [ndim - 1 if side or call.ndim(other) == 1 else ndim - 2, None]
        if bool(call.argument(2 + side, f"transpose_{'xy'[side]}")) != bool(side):
            matrix.reverse()
        stack = ndim - 1 - (call.ndim(other) > 1)
        mapping.append((item, [*range(stack - call.ndim(item) + 2, stack), *matrix] if call.ndim(item) > 1 else [None]))
    return mapping


def _einsum(call: Call) -> Mapping:
    inputs, _, output = call.args[1].partition("->")
    return [
        (item, [output.index(axis) if axis in output and letters.count(axis) == 1 else None for axis in letters])
        for item, letters in zip(call.args[0], inputs.split(","), strict=True)
    ]


def _recurrent(call: Call) -> Mapping:
    lengths = [] if call.args[3] is None else [(call.args[3], [1])]
    return [*((item, [None, 1, None]) for item in (call.args[0], *call.args[1])), *lengths]


def _index(call: Call, ndim: int) -> Mapping:
    """Of `x[index]`, which has `ndim` axes. An axis is kept by `:`, and the places of one run of arrays by those."""
    x, items = call.first, list(call.args[1])
    items += [Ellipsis] * (not any(item is Ellipsis for item in items))
    used = sum(item is not None and item is not Ellipsis for item in items)
    arrays = [place for place, item in enumerate(items) if isinstance(item, Tensor | np.ndarray | bool)]
    if arrays and (arrays[-1] - arrays[0] >= len(arrays) or any(isinstance(item, int) for item in items)):
        return []
    added = max((np.ndim(items[place]) for place in arrays), default=0)
    mapping, axes, place = list[tuple[Tensor, Axes]](), list[int | None](), 0
    for number, item in enumerate(items):
        if number in arrays:
            if "bool" in str(getattr(item, "dtype", bool)):
                return []
            mapping += [(item, range(place + added - item.ndim, place + added))] * isinstance(item, Tensor)
            # `x[arange(len(x)), labels]` takes one value of each row.
            is_each_row = len(arrays) > 1 and added == 1 and getattr(item, "batch_part", None) is None
            if is_each_row and np.array_equal(item, np.arange(call.shape(x)[len(axes)])):
                axes, mapping = [*axes, place], mapping[: len(mapping) - isinstance(item, Tensor)]
            else:
                axes.append(None)
            place += added * (number == arrays[-1])
        elif item is Ellipsis:
            kept = call.ndim(x) - used
            axes, place = [*axes, *range(place, place + kept)], place + kept
        else:
            axes += [] if item is None else [place if item == slice(None) else None]
            place += item is None or isinstance(item, slice)
    return [(x, axes), *mapping] if place == ndim else []


def _assignment(call: Call) -> Mapping:
    """Of `x[index] = value`: the value's axes become those of `x` that `x[index]` keeps."""
    x, index, value = call.args
    if _mask_of(call) is not None and getattr(value, "size", 1) == 1:
        return [(x, range(x.ndim)), (index[0], range(index[0].ndim))]
    ndim = x.detach()[index].ndim
    (_, kept), *arrays = _index(call, ndim) or [(x, [])]
    if isinstance(value, Tensor):
        arrays.append((value, range(ndim - value.ndim, ndim)))
    back: dict[int | None, int] = {place: axis for axis, place in enumerate(kept) if place is not None}
    return [(item, [back.get(place) for place in places]) for item, places in [(x, kept), *arrays]] if kept else []


_ELEMENT_WISE = """abs acos acosh add add_n angle asin asinh assign atan atan2 atanh bce_loss bernoulli bitwise_and
    bitwise_not bitwise_or bitwise_xor cast ceil celu clip clone complex conj contiguous copy copy_to copysign cos cosh
    data detach digamma div divide dropout elementwise_pow elu empty_like eq equal erf erfinv exp expand expand_as expm1
    exponential fill floor floor_divide floordiv fmax fmin full_like gaussian_inplace ge gelu greater_equal greater_than
    gt hardshrink hardsigmoid hardswish hardtanh heaviside huber_loss imag isclose isfinite isinf isnan kldiv_loss le
    leaky_relu lerp less_equal less_than lgamma log log10 log1p log2 log_loss logical_and logical_not logical_or
    logical_xor logit logsigmoid lt masked_fill maximum minimum mish mod mul multiply ne new_shared_tensor
    not_equal ones_like poisson pow radd rdiv real reciprocal relu relu6 remainder rfloordiv rmod rmul round rpow rrelu
    rsqrt rsub rtruediv scale selu sigmoid sigmoid_cross_entropy_with_logits sign silu sin sinh softplus softshrink
    softsign sqrt square stanh sub subtract swish tan tanh tanh_shrink tensor_use_gpudnn thresholded_relu tile
    truediv trunc uniform_inplace where zeros_like"""
_IMAGE_WISE = """affine_grid batch_norm bicubic_interp bilinear_interp channel_shuffle conv2d conv2d_transpose conv3d
    conv3d_transpose depthwise_conv2d depthwise_conv2d_transpose fold group_norm instance_norm linear_interp lp_pool2d
    max_pool2d_with_index max_pool3d_with_index nearest_interp pad3d pixel_shuffle pixel_unshuffle pool2d pool3d prelu
    sync_batch_norm trilinear_interp unfold"""
_ALONG_SECOND_ARGUMENT = """all amax amin any argmax argmin argsort concat cummax cummin cumprod cumsum fft_c2c fft_c2r
    fft_r2c flip frobenius_norm log_softmax logcumsumexp logsumexp max mean mean_all median min mode prod slice softmax
    strided_slice sum unbind unstack"""
_RULES: list[tuple[str, Callable[[Call], Mapping]]] = [
    (_ELEMENT_WISE, _broadcast),
    (_IMAGE_WISE, functools.partial(_batch_first, 1)),
    ("grid_sample nll_loss index_sample", functools.partial(_batch_first, 2)),
    ("flash_attn memory_efficient_attention", functools.partial(_batch_first, 4)),
    ("embedding one_hot as_real sequence_mask", functools.partial(_but_last, 0, 1)),
    ("linear linear_v2 label_smooth multinomial as_complex", functools.partial(_but_last, 1, 1)),
    ("dot swiglu", functools.partial(_but_last, 1, 2)),
    ("tril triu", functools.partial(_but_last, 2, 1)),
    (_ALONG_SECOND_ARGUMENT, functools.partial(_along, 1)),
    ("kthvalue p_norm repeat_interleave roll split split_with_num take_along_axis topk", functools.partial(_along, 2)),
    ("gumbel_softmax put_along_axis", functools.partial(_along, 3)),
    ("cross_entropy_with_softmax", functools.partial(_along, 6)),
    ("gather index_select", _gather),
    ("gather_nd", lambda call: _but_last(1, 2, call)[1:]),
    ("layer_norm", lambda call: _but_last(call.ndim(call.first) - call.args[4], 1, call)),
    ("pad", lambda call: [(call.first, _without(call.result.ndim, np.flatnonzero(call.args[1]) // 2))]),
    ("stack unsqueeze", _new_axes),
    ("transpose", _transpose),
    ("matmul bmm", _product),
    ("einsum", _einsum),
    ("rnn", _recurrent),
    ("getitem_dygraph", lambda call: _index(call, call.result.ndim)),
    ("setitem_dygraph", _assignment),
]
RULES = {name: rule for names, rule in _RULES for name in names.split()}
RESHAPES = ("reshape", "flatten", "view_shape", "squeeze")


def rows_after(call: Call) -> Part | None:
    """What the result holds, for operands of which some hold `Rows`. None if samples affect each other in it."""
    part, mask = call.first.batch_part, _mask_of(call)
    if call.name in RESHAPES:
        return _reshaped(call, part) if isinstance(part, Rows) else None
    if mask is not None and call.name != "setitem_dygraph":
        places = [(item, range(call.ndim(item))) for item in (call.first, mask)]
        rows = _followed(call, _broadcast_together(call) if call.name == "masked_select" else places)
        is_picked = rows is not None and (call.name == "masked_select" or rows.axis < call.ndim(mask))
        return Rows(rows.share, 0, call.result.shape[0]) if rows and is_picked else None
    rows = _followed(call, RULES[call.name](call)) or _in_whole_turns(call)
    is_kept = (
        rows and rows.axis < call.result.ndim and call.result.shape[rows.axis] % max(rows.count * rows.run, 1) == 0
    )
    return rows if is_kept else None


def _broadcast_together(call: Call) -> Mapping:
    ndim = max(map(call.ndim, call.tensors))
    return [(item, range(ndim - call.ndim(item), ndim)) for item in call.tensors]


def _mask_of(call: Call) -> Tensor | None:
    is_indexed = call.name.endswith("item_dygraph") and len(call.args[1]) == 1
    mask = call.tensors[1] if call.name == "masked_select" else call.args[1][0] if is_indexed else None
    return mask if isinstance(mask, Tensor) and "bool" in str(mask.dtype) and mask.batch_part else None


def _followed(call: Call, mapping: Mapping) -> Rows | None:
    """All operands must bring their samples to the same places, and the others must be alike for every sample."""
    tagged = [(item, axes) for item, axes in mapping if isinstance(item.batch_part, Rows)]
    if len(tagged) < sum(isinstance(item.batch_part, Rows) for item in call.tensors):
        return None
    places = {
        (axes[rows.axis], call.shape(item)[rows.axis], rows.count, rows.run, rows.share)
        for item, axes in tagged
        for rows in [item.batch_part]
    }
    if len(places) > 1 or (axis := next(iter(places))[0]) is None:
        return None
    rows = dataclasses.replace(tagged[0][0].batch_part, axis=axis)
    is_stretched = RULES.get(call.name) is _broadcast and call.name != "tile"
    if is_stretched and call.result.shape[axis] != places.pop()[1]:
        return None
    others = [(item, list(axes).index(axis)) for item, axes in mapping if item.batch_part is None and axis in axes]
    is_assigned = call.name == "setitem_dygraph"  # what was there before may have been
    return (
        rows if all((is_assigned and item is call.first) or _is_alike(item, at, rows) for item, at in others) else None
    )


def _is_alike(tensor: Tensor, axis: int, rows: Rows) -> bool:
    """Such as zeros or positions that were made for this many rows, and unlike `arange(len(x))`."""
    shape = tensor.shape
    if shape[axis] == 1 or rows.count <= 1:
        return True
    turns = tensor.detach().reshape([-1, rows.count, rows.run * math.prod(shape[axis + 1 :])])
    return bool((turns == turns[:, :1]).all())


def _in_whole_turns(call: Call) -> Rows | None:
    """Along the samples' own axis: joining two views of the batch, taking them apart, and repeating each sample."""
    rows, shape = call.first.batch_part, call.shape(call.first)
    if not isinstance(rows, Rows):
        return None
    turn = max(rows.count * rows.run, 1)
    if call.name == "concat" and call.axes(1) == [rows.axis]:
        kinds = {
            (p.axis, p.count, p.run, p.share) if isinstance(p := t.batch_part, Rows) else None for t in call.tensors
        }
        return rows if len(kinds) == 1 else None
    if call.name == "repeat_interleave" and call.axes(2) == [rows.axis]:
        return dataclasses.replace(rows, run=rows.run * call.args[1])
    if call.name.startswith("split") and shape[rows.axis] > turn:
        return rows if call.name == "split_with_num" or not np.any(np.maximum(call.args[1], 0) % turn) else None
    if call.name == "getitem_dygraph" and rows.axis == 0 and shape[0] > turn and len(call.tensors) == 1:
        (item, *rest) = call.args[1]
        start, _, step = item.indices(shape[0]) if isinstance(item, slice) and not rest else (1, 0, 0)
        return rows if step == 1 and start % turn == 0 else None
    return None


def _reshaped(call: Call, rows: Rows) -> Part | None:
    """The elements keep their order, so a sample's run of them is as long as before."""
    before, after = call.shape(call.first), call.result.shape
    if call.name == "squeeze":
        removed = [axis for axis in call.axes(1) if before[axis] == 1]
        axis = _without(len(before), removed, True)[rows.axis]
        return Own(rows.share) if axis is None else dataclasses.replace(rows, axis=axis)
    if 0 in before:
        return Rows(rows.share, after.index(0), 0)
    stride, found = rows.run * math.prod(before[rows.axis + 1 :]), []
    for axis, length in enumerate(after):
        run, rest = divmod(stride, math.prod(after[axis + 1 :]))
        if not rest and length % (rows.count * run) == 0:
            # A single sample fits several axes. It is that of length 1, or else the first that it fills.
            found.append((length != 1, length != run or axis == len(after) - 1, axis, run))
    return dataclasses.replace(rows, axis=min(found)[2], run=min(found)[3]) if found else None
