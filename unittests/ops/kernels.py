"""What tests of the C++ kernels share."""

from unittest.mock import patch

import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.ops.cpu import build, native
from unittests.named_values import normal
from unittests.parity import assert_close


def require_kernels():
    """Skips the test where the kernels are turned off or there is no compiler. A compile that fails, fails it."""
    if native.library() is not None:
        return
    if native.instruction_set() == "plain":
        pytest.skip("PADDLE_EMBODIED_KERNELS=plain")
    try:
        library = build.build_kernels(native.instruction_set())
    except build.NoCompiler as error:
        pytest.skip(str(error))
    pytest.fail(f"{library} does not load")


def agrees_with_plain(function, *arrays):
    """Compares the result and the gradients of whichever form runs here with the plain form's."""
    results = []
    for plain in (False, True):
        inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
        with ops.plain_forms(plain):
            output = function(*inputs)
        (output * paddle.to_tensor(normal("upstream", *output.shape))).sum().backward()
        results.append([output, *(item.grad for item in inputs)])
    for index, (fast, plain) in enumerate(zip(*results, strict=True)):
        assert_close(fast, plain, 2e-5, name=f"result {index}")


def both_forms_agree(function, *arrays):
    """As `agrees_with_plain`, and a C++ kernel must really have run."""
    require_kernels()
    with patch.object(native, "call", wraps=native.call) as call:
        agrees_with_plain(function, *arrays)
    assert call.called, "no kernel ran, so plain was compared with plain"
