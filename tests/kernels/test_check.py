"""`attention-jax check` passes sound back ends, fails broken ones, and has a reference that is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from numpy.testing import assert_allclose

from attention_jax import dot_product_attention
from attention_jax._cli.main import main
from attention_jax._kernels import check, reference, support
from tests import oracle


@pytest.fixture
def run_check(small_blocks, monkeypatch, capsys):
    """Checks one type on a small shape, with given times. Returns the status, the output and the errors."""
    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)
    monkeypatch.setattr(check, "timed_shape", lambda: (2, 40, 2, 16))

    def run(dtype="float32", seconds=(1, 1, 1, 1)):
        times = iter(seconds)
        monkeypatch.setattr(check, "TYPES", (dtype,))
        monkeypatch.setattr(check, "_seconds", lambda *_: next(times))
        return main(["check"]), *capsys.readouterr()

    return run


def test_the_reference_agrees_with_the_oracle():
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape) for shape in ((5, 4, 3), (6, 2, 3), (6, 2, 7))]
    upstream = rng.normal(size=(5, 4, 7))
    inputs.append(np.where(rng.random((4, 5, 6)) < 0.3, -np.inf, rng.normal(size=(4, 5, 6))))
    inputs[3][:, 2] = -np.inf
    output, *gradients = reference.output_and_gradients(*inputs[:3], upstream, inputs[3])
    assert_allclose(output, oracle.attention(*inputs[:3], bias=inputs[3]), atol=1e-14)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)

        def loss(t, index=index, direction=direction):
            *moved, bias = [x + t * direction if i == index else x for i, x in enumerate(inputs)]
            return np.sum(oracle.attention(*moved, bias=bias) * upstream)

        assert np.sum(gradient * direction) == pytest.approx(oracle.slope(loss), rel=1e-6)


@pytest.mark.long
def test_every_back_end_passes_and_the_faster_one_is_named(run_check):
    status, output, _ = run_check("bfloat16", seconds=(0.001, 0.003, 0.002, 0.004))
    assert status == 0
    assert [line.split()[1] for line in output.splitlines() if "  ok" in line] == support.offering()
    assert 'bfloat16: implementation="dense" has 3.0 times the speed of the default, blockwise' in output
    assert ("cudnn was not checked" in output) == ("cudnn" not in support.offering())


def without_a_mask_unless_biased(query, key, value, bias, mask=None, **options):
    return dot_product_attention(query, key, value, bias, None if bias is None else mask, **options)


def without_segments(*inputs, query_segments=None, **options):
    return dot_product_attention(*inputs, **options)


def without_a_key_gradient(query, key, value, bias, **options):
    return dot_product_attention(query, jax.lax.stop_gradient(key), value, bias, **options)


def without_a_bias_gradient(query, key, value, bias, **options):
    return dot_product_attention(query, key, value, jax.lax.stop_gradient(bias), **options)


def with_nan_in_the_first_example(*inputs, **options):
    return dot_product_attention(*inputs, **options).at[0, 0, -1].set(jnp.nan)


def without_its_library(*inputs, **options):
    raise RuntimeError("the kernel is not installed\nand more")


def with_a_tpu_kernel_for_one_query(query, *inputs, **options):
    """Pallas refuses to lower it on a CPU, with an error of its own."""
    if query.shape[1] == 1:
        query = pallas.pallas_call(lambda x, y: y.set(x[...]), out_shape=query)(jax.lax.stop_gradient(query))
    return dot_product_attention(query, *inputs, **options)


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("faulty", "verdict"),
    [
        (with_a_tpu_kernel_for_one_query, "FAILED: decoding: ValueError: Only interpret mode"),
        (without_a_mask_unless_biased, "MISSED: masked must be"),
        (without_segments, "MISSED: packed must be"),
        (without_a_bias_gradient, "MISSED: biased must be"),
        (without_a_key_gradient, "MISSED: causal must be"),
        (with_nan_in_the_first_example, "MISSED: causal must be"),
        (without_its_library, "FAILED: causal: RuntimeError: the kernel is not installed"),
    ],
)
def test_a_faulty_back_end_fails_and_another_is_advised(run_check, monkeypatch, faulty, verdict):
    def attention(*inputs, implementation, **options):
        function = faulty if implementation == "blockwise" else dot_product_attention
        return function(*inputs, **options, implementation="dense")

    monkeypatch.setattr(check, "dot_product_attention", attention)
    status, output, errors = run_check()
    assert (status, errors) == (1, "attention-jax: these did not pass the check: blockwise in float32\n")
    assert output.count(verdict) == 1
    assert [line.split()[1] for line in output.splitlines() if "  ok" in line][:2] == ["dense", "blockwise_jvp"]
    assert 'float32: choose implementation="dense", because the default, blockwise, did not pass.' in output


def test_the_command_takes_no_arguments(capsys):
    assert main(["check", "cudnn"]) == 2
    assert "check takes no arguments, but got 'cudnn'" in capsys.readouterr().err
