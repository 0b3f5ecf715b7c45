"""A run that was trained with a kernel opens and resumes on a device that cannot run it."""

import json
import shutil

import pytest

from attention_jax import training
from attention_jax._cli.main import main
from attention_jax._kernels import support
from attention_jax.errors import InputError
from attention_jax.loading import load

KEY = "model.attention.implementation"
SENTENCES = ["the dog sees a cat ."]


@pytest.fixture(params=["cudnn", "splash"])
def kernel(request, run_copy):
    """The name of the kernel that `run_copy` now says it was trained with."""
    if request.param in support.offering():
        pytest.skip("needs a device without the kernel")
    record = json.loads((run_copy / "run.json").read_text())
    record["config"][KEY] = request.param
    (run_copy / "run.json").write_text(json.dumps(record))
    return request.param


def test_it_translates_unless_the_kernel_is_asked_for(kernel, run_copy, tiny_run):
    options = {"beam": 1, "max_tokens": 4}
    assert load(run_copy).n_best(SENTENCES, 1, **options) == load(tiny_run).n_best(SENTENCES, 1, **options)
    with pytest.raises(InputError, match=f"implementation '{kernel}' needs a"):
        load(run_copy, {KEY: kernel}).translate(SENTENCES, **options)


@pytest.mark.mostly_long
def test_it_resumes_and_its_record_keeps_the_kernel(kernel, run_copy, tiny_run, capsys):
    shutil.rmtree(run_copy / "checkpoints" / "6")
    assert main(["train", f"--workdir={run_copy}"]) == 0
    assert f"This device cannot run {kernel}" in capsys.readouterr().err
    assert training.read_metrics(run_copy) == training.read_metrics(tiny_run)
    assert json.loads((run_copy / "run.json").read_text())["config"][KEY] == kernel
