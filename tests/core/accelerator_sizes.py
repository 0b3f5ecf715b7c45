"""Programs of an accelerator's size, with its tiles, compiled for one chip and for four. Nothing is run.

With TPU_ACCELERATOR_TYPE set, libtpu compiles for TPU v5e chips, which need not exist; .ci/compile-for-tpu does that.
Otherwise four CPU devices stand in, which checks the partitioning but not the TPU compiler:

JAX_NUM_CPU_DEVICES=4 python -m pytest tests/core/accelerator_sizes.py
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from attention_jax import dot_product_attention, models, probes
from attention_jax._lab.data.batches import Batch
from attention_jax._lab.training import step
from attention_jax.nn import Attention, AttentionSpec, Sequences
from attention_jax.training import load_config
from tests.core.collectives import assert_only_sums_cross_devices


@pytest.fixture(scope="module")
def chips():
    if "TPU_ACCELERATOR_TYPE" in os.environ:
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    return jax.devices()


@pytest.fixture(autouse=True)
def _as_on_a_tpu(monkeypatch):
    """The package chooses its tiles and products by this name."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.default_matmul_precision(None):
        yield


def check(chips, fn, arguments, specs, *, largest_sum, grid=(2, 2)):
    """Four chips gather nothing, and each needs well under one chip's memory."""
    memory = []
    for devices in (np.array(chips[:1]).reshape(1, 1), np.array(chips).reshape(grid)):
        shardings = jax.tree.map(functools.partial(NamedSharding, Mesh(devices, ("batch", "heads"))), specs)
        abstract = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            arguments,
            jax.tree.broadcast(shardings, arguments),
        )
        compiled = jax.jit(fn).lower(*abstract).compile()
        assert_only_sums_cross_devices(compiled, fewer_than=largest_sum + 1)
        memory.append(compiled.memory_analysis().temp_size_in_bytes)
    print(f"temporary GB on each {chips[0].device_kind}: {memory[0] / 1e9:.2f} of one, {memory[1] / 1e9:.2f} of four")
    assert memory[1] < 0.9 * memory[0]


@pytest.mark.parametrize(("implementation", "length"), [("dense", 1024), ("blockwise", 8192), ("blockwise_jvp", 4096)])
def test_attention_forward_and_backward(chips, implementation, length):
    def gradients(upstream, *inputs):
        attention = functools.partial(dot_product_attention, is_causal=True, implementation=implementation)
        output, pull_back = jax.vjp(attention, *inputs)
        return output, pull_back(upstream)

    x = jax.ShapeDtypeStruct((8, length, 8, 128), jnp.bfloat16)
    check(chips, gradients, (x,) * 4, P("batch", None, "heads"), largest_sum=1)


def test_a_probed_step(chips):
    layer = nnx.eval_shape(lambda: Attention(AttentionSpec(), width=1024, num_heads=8, rngs=nnx.Rngs(0)))
    probed = probes.value_and_grad(lambda layer, x: jnp.mean(layer(x, is_causal=True) ** 2))
    x = jax.ShapeDtypeStruct((8, 8192, 1024), jnp.float32)
    check(chips, probed, (layer, x), (P(), P("batch")), largest_sum=1024**2, grid=(4, 1))


@pytest.mark.parametrize("probed", [False, True])
def test_a_training_step(chips, probed):
    sizes = {"model.width": 512, "model.num_heads": 8, "model.encoder_layers": 1, "model.decoder_layers": 1}
    config = load_config("transformer_small", sizes | {"training.dtype": "bfloat16"})
    state = jax.eval_shape(lambda: step.initial_state(models.build(config.model, vocab_size=4096), config))
    tokens = jax.eval_shape(lambda: Sequences.pad(np.ones((16, 4096), int)))
    arguments = state, Batch(tokens, tokens), np.int32(1), np.uint32(0), np.float32(1e-3)
    train_step = functools.partial(step.train_step, config=config, probed=probed)
    check(chips, train_step, arguments, (P(), P("batch"), P(), P(), P()), largest_sum=4096 * 512, grid=(4, 1))
