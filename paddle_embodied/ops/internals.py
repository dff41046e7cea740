"""Every private name of Paddle that we use. unittests/ops/test_internals.py fails if a release changes one."""

import contextlib
import copy
import ctypes
import functools
import math
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.distributed.auto_parallel import auto_dp_utils
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddle.jit.dy2static.program_translator import StaticFunction

SUM = core.ReduceOp.SUM
# The owners of functions that `enable_auto_dp()` wraps.
KERNELS, AUTOGRAD = paddle._C_ops, core.eager
PROCESS_GROUP = paddle.base.core.ProcessGroup  # whose methods take any tensor for a dense one, and crash on a dtensor
COLLECTIVES = [
    name for name in vars(PROCESS_GROUP) if re.match("all|b(arrier|roadcast)|gather|re(duce|cv)|s(catter|end)", name)
]
UNSCALE = (paddle.amp.AmpScaler, "_unscale")
FLEETS_AVERAGING = (hybrid_parallel_util, "fused_allreduce_gradients_with_group")
MODELS_EPOCH = (paddle.Model, "_run_one_epoch")
COMPILED_FUNCTION, PY_LAYER = StaticFunction, core.eager.PyLayer
# Python code that would take another path for a dtensor.
ASK_FOR_DTENSORS = [(Tensor, "set_value"), (Tensor, "__str__"), (paddle.nn.initializer.Initializer, "__call__")]
DEFAULT_COLLATE = paddle.io.dataloader.collate.default_collate_fn
paddles_iterator = paddle.io.DataLoader.__iter__
Parameter = framework.EagerParamBase
_CPU, _NO_AUTOCAST = paddle.CPUPlace(), core.AmpLevel.O0
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
_DETACH, _SET_CONTENTS, BATCH_NORM = Tensor.detach, Tensor._set_impl, paddle._C_ops.batch_norm  # before any patch


def empty_on_cpu(shape: Sequence[int]) -> Tensor:
    """`paddle.empty` without its argument checks, which cost more than a small kernel."""
    return paddle._C_ops.empty(list(shape), paddle.float32, _CPU)


def empty_beside(other: Tensor, count: int, dtype: Any) -> Tensor:
    """The same for a flat buffer on the device of `other`."""
    return paddle._C_ops.empty([count], dtype, other.place)


def copy_of_array(array: Any) -> Tensor:
    """A CPU tensor with a NumPy array's values. `paddle.to_tensor` would leak about a hundred bytes on every call."""
    tensor = empty_on_cpu([0])
    tensor.get_tensor().set(array, _CPU)
    return tensor


def view_of_array(array: Any) -> Tensor:
    """A CPU tensor on a NumPy array's memory. `paddle.from_dlpack` would leak 80 bytes on every call."""
    tensor = empty_on_cpu([0])
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def bytes_on_cpu(length: int) -> Tensor:
    """A buffer in the host's memory, whatever the current device is."""
    return paddle._C_ops.empty([length], paddle.uint8, _CPU)


def from_local(tensor: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Labels this rank's tensor as a dtensor. Nothing is copied or sent."""
    return core.dtensor_from_local(tensor, mesh, placements)


def same_contents(tensor: Tensor) -> Tensor:
    """Another object for the same dense tensor, outside autograd. It follows `free` and `refill` of the first."""
    return _DETACH(tensor)


def own_view(tensor: Tensor) -> Tensor:
    """The same memory outside autograd. Unlike a result of `detach`, it keeps that memory when `tensor` is freed."""
    return paddle._C_ops.view_shape(_DETACH(tensor), tensor.shape)


def hold(tensor: Tensor, source: Tensor) -> None:
    """Makes the same Python object, with its place in the autograd graph, hold `source`, which may have no memory."""
    _SET_CONTENTS(tensor, source)


def local(tensor: Tensor) -> Tensor:
    """This rank's memory of a dtensor, outside autograd. A dense tensor is returned as it is."""
    return tensor._local_value() if tensor.is_dist() else tensor


def window(flat: Tensor, start: int, end: int) -> Tensor:
    """Elements [start, end) of a dense flat tensor, sharing its memory. `Tensor._slice` would leak on every call."""
    return paddle._C_ops.view_slice(flat, start, end)


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of a contiguous tensor. A step takes thousands, and `reshape` costs several times as much."""
    return paddle._C_ops.view_shape(tensor, shape)


def has_memory(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor._is_initialized()


def have_memory(tensors: Sequence[Tensor]) -> bool:
    return all(map(Tensor._is_initialized, tensors))


def free(tensor: Tensor) -> None:
    """Drops the memory and keeps the shape."""
    tensor.get_tensor()._clear()


def refill(tensor: Tensor, source: Tensor) -> None:
    """Points `tensor`, and what the autograd graph saved of it, at the memory of `source`."""
    tensor.get_tensor()._share_data_with(source.get_tensor())


def become(tensor: Tensor, source: Tensor) -> None:
    """Makes the same Python object hold `source`."""
    source._share_underline_tensor_to(tensor)


def after_gradient(parameter: Tensor, callback: Callable[[], None]) -> None:
    """Calls back each time a backward pass has added to `parameter.grad`."""
    parameter._register_backward_hook(callback)


def gradient(parameter: Tensor) -> Tensor | None:
    """This rank's own gradient, even if the parameter's class gives `grad` another meaning."""
    value = Tensor.grad.__get__(parameter)
    return value if has_memory(value) else None


def drop_gradient(parameter: Tensor) -> None:
    Tensor.clear_gradient(parameter, False)


def add_gradient(parameter: Tensor, addend: Tensor) -> None:
    """Adds to the parameter's gradient, also while the parameter itself has no memory. No hook runs."""
    own = gradient(parameter)
    if own is None:
        parameter._copy_gradient_from(addend)
    else:
        own.add_(addend)


# Besides `grad`, these give a parameter's gradient.
GRADIENT_PROPERTIES = ("grad_",)
GRADIENT_METHODS = ("gradient", "_grad_ivar")


def dense_parameter(like: Tensor, value: Tensor, settings: dict[str, Any]) -> Tensor:
    """A new parameter that holds `value`, and is trainable if `like` is."""
    parameter = Parameter(value.shape, value.dtype, name=paddle.utils.unique_name.generate(f"{like.name}_deepcopy"))
    become(parameter, value)
    parameter.stop_gradient = like.stop_gradient
    vars(parameter).update(settings)
    return parameter


def current_tracer() -> Any:
    """What records operations for autograd. Reentrant recomputation runs its inner backward pass under a new one."""
    return framework._dygraph_tracer()


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back once, when the running backward pass ends. That may be an inner pass: see `current_tracer`."""
    core.eager._add_backward_final_hook(callback)


def fused_adamw(
    buffers: Sequence[Tensor], step: int, rate: float, betas: tuple[float, float], epsilon: float, decay: float
) -> None:
    """The kernel of `paddle.optimizer.AdamW`, which has no public form for buffers of one's own."""
    weight, gradient, first, second = buffers
    rates, *powers = _scalars((rate, betas[0] ** step, betas[1] ** step), paddle.get_device())
    tensors = (weight, gradient, rates, first, second, None, *powers, None, None)
    paddle._C_ops.adamw_(*tensors, *betas, epsilon, 1.0, decay, True, False, 1000, False, True, False)


@functools.lru_cache(16)
def _scalars(values: tuple[float, ...], device: str) -> list[Tensor]:
    """All the buckets of a step share them."""
    return [paddle.full([1], value, "float32") for value in values]


def normalized(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, shift: Tensor | None, epsilon: float, layout: str
) -> Tensor:
    """Batch norm's kernel with given statistics, which it takes as constants."""
    return BATCH_NORM(x, mean, variance, scale, shift, False, 1.0, epsilon, layout, True, False)[0]


def autocast_in_force() -> str | None:
    """Its type, or None. Every operation asks, and Paddle's public functions take several times as long."""
    tracer = current_tracer()
    return None if tracer._amp_level == _NO_AUTOCAST else tracer._amp_dtype


class AutocastType:
    """A block with another type of autocast, or none, and the same lists. `auto_cast` would build them again."""

    def __init__(self, dtype: str | None) -> None:
        self.dtype, self.tracer = dtype, current_tracer()

    def __enter__(self) -> None:
        tracer = self.tracer
        self.before = tracer._amp_level, tracer._amp_dtype
        tracer._amp_level = core.AmpLevel.O1 if self.dtype else _NO_AUTOCAST
        if self.dtype:
            tracer._amp_dtype = self.dtype

    def __exit__(self, *_: object) -> None:
        self.tracer._amp_level, self.tracer._amp_dtype = self.before


def product_with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One kernel. `paddle.nn.functional.linear` takes it only in a CUDA build, after reading two flags."""
    return paddle._C_ops.linear_v2(x, weight, bias, False)


def gelu_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With GELU's tanh form in the product's own kernel. The public function goes through Paddle's old operators."""
    return paddle._C_ops.fused_gemm_epilogue(x, weight, bias, False, False, "gelu")[0]


def layer_norm_kernel(x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float) -> Tensor:
    """Over the last axis, without the checks that cost the public function more than the launch."""
    return paddle._C_ops.layer_norm(x, gain, shift, epsilon, x.ndim - 1)


def squared_norm(x: Tensor) -> Tensor:
    """The kernel of Paddle's own clipping by norm, which reads x once."""
    return paddle._C_ops.squared_l2_norm(x)


def flashmask_kernel(q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> Tensor:
    """Version 2, with no dropout and not causal."""
    return paddle._C_ops.flashmask_attention(q, k, v, columns, None, 0.0, False, False, False, "")[0]


def launch_without_devices() -> None:
    """In a process that is about to run Paddle's launcher, which has no option for CPU ranks beside an accelerator."""
    from paddle.distributed.launch.context.device import Device, DeviceType

    Device.parse_device = Device.detect_device = classmethod(lambda kind: kind(DeviceType.CPU))


def store() -> Any:
    """The key-value store through which the launcher's ranks first meet."""
    return core.create_or_get_global_tcp_store()


def after_opening_store(then: Callable[[], None]) -> None:
    """Calls `then` as soon as that store listens, whoever opens it. Its host would first wait for every rank."""
    opened = core.create_or_get_global_tcp_store

    @functools.cache
    def open_at_once() -> Any:
        ranks, os.environ["PADDLE_TRAINERS_NUM"] = os.environ["PADDLE_TRAINERS_NUM"], "0"
        try:
            result = opened()
        finally:
            os.environ["PADDLE_TRAINERS_NUM"] = ranks
        then()
        return result

    core.create_or_get_global_tcp_store = open_at_once


def bind_launcher_to(host: str) -> None:
    """In a process that is about to run Paddle's launcher, whose nodes meet at a server on every interface."""
    from paddle.distributed.launch.utils.kv_server import KVServer

    bind = KVServer.server_bind

    def bind_to_host(server: Any) -> None:
        server.server_address = host, server.server_address[1]
        bind(server)

    KVServer.server_bind = bind_to_host


def open_store(host: str, port: int, is_host: bool) -> Any:
    return core.TCPStore(host, port, is_host, 0, 900)  # for 0 ranks, so that the host does not wait for the others


def gloo_group(store: Any, rank: int, size: int, group_id: int) -> Any:
    return core.ProcessGroupGloo.create(store, rank, size, group_id)


def set_gloo_timeout(group: Any, seconds: float) -> bool:
    """Replaces the 30 s after which a collective gives up. Returns False if this build of Paddle does not allow it.

    Paddle has no binding for it, so this calls the C++ functions that its library exports.
    """
    library, pointer = ctypes.CDLL(paddle.base.libpaddle.__file__), ctypes.c_void_p
    try:
        context_of = library["_ZN6paddle11distributed16ProcessGroupGloo14GetCommContextEv"]
        set_timeout = library["_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"]
    except AttributeError:
        return False
    context_of.restype, context_of.argtypes, set_timeout.argtypes = pointer, [pointer], [pointer, ctypes.c_int64]
    # A pybind11 object holds its C++ pointer after the Python header.
    context = context_of(pointer.from_address(id(group) + object.__basicsize__))
    # A GlooCommContext is a table of virtual functions, the rank, the size, and then a pointer to Gloo's own context.
    if list((ctypes.c_int32 * 2).from_address(context + 8)) != [group.rank(), group.size()]:
        return False
    set_timeout(pointer.from_address(context + 16), int(1000 * seconds))
    return True


def set_paddle_auto_dp(enabled: bool) -> None:
    auto_dp_utils._enable_auto_dp_mode = enabled


def redirect_paddle_auto_dp(function: Callable[[], None]) -> None:
    """Makes `paddle.distributed.enable_auto_dp()` call this, however a script has imported it."""
    paddle.distributed.auto_parallel.api._enable_auto_dp = function


def operations() -> Iterator[tuple[Any, str, Any]]:
    """Each owner, name and function through which Python reaches a kernel or a tensor's values."""
    kernels = [item for module in (paddle._C_ops, paddle._legacy_C_ops) for item in vars(module).values()]
    ids = {id(item) for item in kernels if isinstance(item, types.BuiltinFunctionType | types.FunctionType)}
    ids -= {id(paddle._C_ops.dtensor_from_local), id(paddle._C_ops.dtensor_to_local)}
    for name, module in list(sys.modules.items()):
        if name.startswith("paddle.") and "libpaddle" not in name:  # some import kernels by name
            yield from ((module, key, item) for key, item in list(vars(module).items()) if id(item) in ids)
    about_the_object = re.compile("is_d|_is_init|_local_value|_set_impl|data_ptr|element_size|.*(grad|hook)")
    for name, item in list(vars(Tensor).items()):
        if isinstance(item, types.MethodDescriptorType) and not about_the_object.match(name):
            yield Tensor, name, item


def paddle_seed() -> int:
    """Of the CPU's generator. Unless a script has set it, it is a random number of 53 bits."""
    return core.default_cpu_generator().initial_seed()


def generator_states() -> dict[str, Any]:
    return {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}


def set_generator_states(states: dict[str, Any]) -> None:
    for device, state in states.items():
        paddle.set_rng_state(state, device)


def make_passive_wrapper(wrapper: Any, layers: Any) -> None:
    """Fills a DataParallel that has no reducer."""
    paddle.nn.Layer.__init__(wrapper, f"{layers.full_name()}_data_parallel")
    wrapper._layers, wrapper._strategy = layers, paddle.distributed.parallel._build_default_parallel_strategy()
    wrapper.grad_need_sync, wrapper.find_unused_parameters, wrapper.group = True, False, None


def without_fleets_wrapper(optimizer: Any) -> Any:
    return vars(optimizer).get("_inner_opt", optimizer)


@contextlib.contextmanager
def as_one_rank(model: Any) -> Iterator[None]:
    """In this block a `paddle.Model` gathers nothing from other ranks."""
    ranks, model._adapter._nranks = model._adapter._nranks, 1
    try:
        yield
    finally:
        model._adapter._nranks = ranks


def save_for_training(model: Any, path: str) -> None:
    """What `paddle.Model.save` does on rank 0."""
    model._adapter.save(path)


def optimizer_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Each parameter group with every option filled in, under the names of the optimizer's own attributes."""
    names = ["beta1", "beta2", "epsilon", "weight_decay", "momentum", "use_nesterov", "rescale_grad", "amsgrad"]
    names += ["lazy_mode", "regularization_coeff", "apply_decay_param_fun", "lr_ratio", "grad_clip"]
    defaults = {name: getattr(optimizer, f"_{name}", None) for name in names}
    defaults["regularization"] = getattr(optimizer, "regularization", None)
    return [{**defaults, **group} for group in _groups(optimizer)]


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    listed = optimizer._parameter_list or []
    return optimizer._param_groups if listed and isinstance(listed[0], dict) else [{"params": listed}]


def optimizer_parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in _groups(optimizer) for parameter in group["params"]]


class ParameterWiseOptimizer(paddle.optimizer.Optimizer):
    """Leaves groups, clipping, schedules, loss scaling and state dicts to Paddle. A subclass updates one parameter."""

    def update_parameter(self, parameter: Tensor, gradient: Tensor, rate: float) -> None:
        raise NotImplementedError

    def accumulator(self, name: str, parameter: Tensor, shape: Sequence[int]) -> Tensor:
        """State that starts as zeros, and is part of `state_dict`."""
        dtype = "float64" if parameter.dtype == paddle.float64 else "float32"
        return self._add_accumulator(name, parameter, dtype=dtype, shape=list(shape))

    def _append_optimize_op(self, block: Any, pair: Any) -> None:
        parameter, gradient = pair["params"] if isinstance(pair, dict) else pair
        self.update_parameter(parameter, gradient, float(self._create_param_lr((parameter, gradient))))


def first_accumulators(optimizer: Any, length: int) -> dict[str, Tensor]:
    """The state with which one of Paddle's optimizers would start a vector of this length."""
    probe = Parameter.from_tensor(paddle.zeros([length]))
    optimizer._create_accumulators(framework.default_main_program().global_block(), [probe])
    return {name: table.pop(probe.name) for name, table in optimizer._accumulators.items()}


def run_optimizer_kernel(
    optimizer: Any, group: int, like: Tensor, weight: Tensor, gradient: Tensor, state: dict[str, Tensor]
) -> None:
    """Has one of Paddle's optimizers update `weight` and `state` in place, with the settings of parameter `like`."""
    stand_in = Parameter(weight.shape, weight.dtype, name=like.name, optimize_attr=like.optimize_attr)
    become(stand_in, weight)
    for name, value in state.items():
        optimizer._accumulators[name][like.name] = value
    options = {key: value for key, value in _groups(optimizer)[group].items() if key != "params"}
    pairs = [(stand_in, gradient)]
    optimizer._use_multi_tensor = False
    optimizer._create_optimization_pass({**options, "params": pairs} if options else pairs)
    for name, value in state.items():
        result = optimizer._accumulators[name].pop(like.name)
        if result.data_ptr() != value.data_ptr():
            copy_into(value, result)


def unscale_by(scaler: Any, optimizer: Any, unscale: Callable[[float], bool]) -> None:
    """A loss scaler's `unscale_`, done by a function that divides by the scale and says whether anything overflowed."""
    if scaler.is_enable():
        states, record = paddle.amp.grad_scaler.OptimizerState, scaler._optimizer_states[id(optimizer)]
        if record["state"] is not states.INIT:
            raise RuntimeError("unscale_() was already called on this optimizer since the last update().")
        scaler._found_inf = paddle.to_tensor([unscale(scaler._scale.item())])
        record["state"] = states.UNSCALED


def was_told_of_overflow(optimizer: Any) -> bool:
    """Whether a loss scaler has asked it to skip this step."""
    return bool(getattr(optimizer, "_auxiliary_vars", {}).get("found_inf"))


def regularizer_strength(regularizer: Any) -> float:
    return float(regularizer._coeff)


def scheduler(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def has_stepped(optimizer: Any) -> bool:
    """Whether Paddle's optimizer holds moments of its own, from steps or from `set_state_dict`."""
    return any(optimizer._accumulators.values()) or bool(optimizer._accumulators_holder)


def sharding_of(stage: Any) -> tuple[Any, Any]:
    """The mesh and the dimension that one of Paddle's ShardingStage objects was given."""
    return stage._mesh, stage._sharding_mesh_dim


def runs_as_written(layer: Any) -> bool:
    """Whether calling the layer would run its class's `forward` alone."""
    return "forward" not in vars(layer) and not has_hooks(layer)


def has_hooks(layer: Any) -> bool:
    """Apart from those that gather its weights."""
    before, after = layer._forward_pre_hooks, layer._forward_post_hooks
    return bool(before or after) and not all(
        hasattr(hook, "only_gathers") for hook in (*before.values(), *after.values())
    )


def contents(layer: Any) -> tuple[list[tuple[str, Any]], dict[str, Tensor], dict[str, Any]]:
    """A layer's public attributes, and by name its own parameters and its sublayers."""
    own = vars(layer)
    return [item for item in own.items() if item[0][0] != "_"], own["_parameters"], own["_sub_layers"]


def tables_of(layer: Any) -> tuple[dict[Any, Any], ...]:
    """Its parameters, sublayers and hooks."""
    return layer._parameters, layer._sub_layers, layer._forward_pre_hooks, layer._forward_post_hooks


def replace_tensors(layer: Any, replacement: Callable[[Tensor], Any]) -> None:
    """Its own parameters and buffers. Paddle would refuse to assign anything but a tensor."""
    for own in (layer._parameters, layer._buffers):
        own.update({name: replacement(tensor) for name, tensor in own.items() if tensor is not None})


def bare_layer(kind: type, attributes: dict[str, Any], sublayers: dict[str, Any]) -> Any:
    """A layer that can be called, and has only these contents. Its constructor does not run."""
    layer: Any = object.__new__(kind)
    vars(layer).update(attributes, _sub_layers=sublayers, _forward_pre_hooks={}, _forward_post_hooks={}, _built=True)
    return layer


def statistics_of(layer: Any) -> dict[str, Tensor]:
    """The frozen parameters that the layer's forward pass writes into: a batch norm's, or a spectral norm's."""
    return {name: layer._parameters[name] for name in _STATISTICS if layer._parameters.get(name) is not None}


def batch_norm_options(layer: Any) -> tuple[float, float, str, str | None] | None:
    """The momentum, epsilon, data format and activation, if the layer normalises by the batch in training."""
    if isinstance(layer, paddle.nn.BatchNorm) and not layer._use_global_stats:
        return layer._momentum, layer._epsilon, layer._data_layout, layer._act
    if isinstance(layer, paddle.nn.layer.norm._BatchNormBase) and not layer._use_global_stats:
        return layer._momentum, layer._epsilon, layer._data_format, None
    return None


def loader_copy(loader: Any) -> Any:
    """A DataLoader with the same settings and no workers of its own yet."""
    twin = copy.copy(loader)
    twin._iterator, twin._persistent_workers = None, False
    return twin


def copy_into(target: Tensor, source: Tensor) -> None:
    """Overwrites the memory of a dense window. `copy_` and `set_value` may give it new memory instead."""
    if target.place.is_cpu_place() and source.place.is_cpu_place():
        source = source.contiguous()
        if source.shape != target.shape or source.dtype != target.dtype:
            raise ValueError(f"Cannot copy {source.shape} {source.dtype} into {target.shape} {target.dtype}.")
        ctypes.memmove(target.data_ptr(), source.data_ptr(), math.prod(source.shape) * source.element_size())
    elif not target.ndim:
        paddle.assign(source, target)
    elif not _copy_in_one_pass(target, source):
        target[:] = source  # which goes through a temporary of the same size


def _copy_in_one_pass(target: Tensor, source: Tensor) -> bool:
    """Copies into a second view of the target, so that nothing is lost if Paddle gives that view new memory."""
    if source.shape != target.shape or source.dtype != target.dtype or not target.is_contiguous():
        return False
    view = target.detach().view(target.shape)
    view.copy_(source.detach().contiguous(), False)
    return view.data_ptr() == target.data_ptr()
