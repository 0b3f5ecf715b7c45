"""The pass that runs as users do: TEST_DEFAULT_FLAGS=1 python -m pytest tests/test_default_flags.py"""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from attention_jax import training

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_DEFAULT_FLAGS"), reason="needs TEST_DEFAULT_FLAGS=1")


def test_the_flags_are_those_of_a_fresh_process(products):
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    program = "import jax, json; print(json.dumps({name: repr(x) for name, x in jax.config.values.items()}))"
    fresh = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))
    changed = {name for name, x in fresh.items() if repr(jax.config.values[name]) != x}
    assert changed == {"jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"}
    assert "XLA_FLAGS" not in os.environ


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_probed_model_learns_to_continue_a_text(dtype, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n" * 200)
    changes = {"data.path": str(tmp_path / "text.txt"), "data.tokens": "bytes", "data.max_length": 48}
    changes |= {"model.decoder_layers": 1, "training.dtype": dtype, "training.batch_tokens": 384}
    changes |= {"training.steps": 120, "training.learning_rate": 1e-2, "training.probe_every": 1}
    trained = training.train(training.load_config("lm_tiny", changes), tmp_path / "run")
    last = training.read_metrics(tmp_path / "run")[-1]
    assert last["validation_loss"] < 0.2
    (site,) = last["attention"].values()
    assert np.all((np.array(site["entropy"]) > 0) & (np.array(site["entropy"]) < np.log(48)))
    assert trained.complete(["To be, or not to be, that"], max_tokens=7) == [" is the"]
