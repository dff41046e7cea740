"""What users and tests are told when the C++ kernels cannot be had."""

import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.ops.cpu import build, native
from unittests.named_values import normal
from unittests.ops.kernels import both_forms_agree

BROKEN_COMPILER = "sh -c 'echo fatal error: omp.h is missing >&2; exit 1'"


@pytest.fixture
def use_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_EMBODIED_CACHE", str(tmp_path))
    monkeypatch.delenv("PADDLE_EMBODIED_KERNELS", raising=False)
    native.library.cache_clear()
    yield lambda command: monkeypatch.setenv("CXX", command)
    native.library.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "no compiler named no-such-compiler"), (BROKEN_COMPILER, "omp.h is missing")],
)
def test_one_warning_gives_the_cause_and_plain_paddle_runs(use_compiler, caplog, compiler, cause):
    use_compiler(compiler)
    assert [ops.rms_norm(paddle.ones([4]))[0].item() for _ in range(2)] == pytest.approx([1, 1])
    (warning,) = caplog.messages
    assert "No C++ kernels" in warning and cause in warning
    assert ("Install g++" in warning) == (compiler == "no-such-compiler")


@pytest.mark.parametrize(
    ("compiler", "outcome"), [("no-such-compiler", pytest.skip.Exception), (BROKEN_COMPILER, build.BuildError)]
)
def test_kernel_tests_skip_with_no_compiler_and_fail_with_a_failed_compile(use_compiler, compiler, outcome):
    use_compiler(compiler)
    with pytest.raises((pytest.skip.Exception, build.BuildError)) as caught:
        both_forms_agree(ops.rms_norm, normal("x", 2, 4))
    assert caught.type is outcome


def test_plain_is_never_compared_with_plain():
    with pytest.raises(AssertionError, match="no kernel ran"):
        both_forms_agree(paddle.tanh, normal("x", 2, 4))
