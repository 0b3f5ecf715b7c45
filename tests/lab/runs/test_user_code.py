"""A result is never reused after anything that a user's scorer reads has changed."""

import importlib
import json
import runpy
import sys
import types

import numpy as np
import pytest

from attention_jax import scorers, sweeps, training
from attention_jax._lab.runs.user_code import Fingerprint
from attention_jax._lab.sweeps import files
from attention_jax._models.nn import registry
from attention_jax.errors import InputError
from tests.commands import forbid_training, tree_of

SCORER = "model.attention.scorer"
HEAD = """
import argparse, collections, functools, os, pathlib, types
import jax, jax.numpy as jnp, numpy as np
from flax import nnx
from attention_jax import nn, scorers
"""
TAIL = "\nnn.register_scorer('idea')(lambda q, k: gain() * scorers.dot(q, k))"
# Each defines `gain`. Its number is at @@, or in a file, a module or the environment, which change with it.
SOURCES = {
    "namespace": "options = types.SimpleNamespace(scale=@@)\ngain = lambda: options.scale",
    "arguments": "options = argparse.Namespace(scale=@@)\ngain = lambda: options.scale",
    "slots": "class O:\n __slots__ = ('x',)\noptions = O()\noptions.x = @@\ngain = lambda: options.x",
    "deque": "options = collections.deque([@@])\ngain = lambda: options[0]",
    "subclass": "class O(dict):\n scale = @@\noptions = O()\ngain = lambda: options.scale",
    "bound method": "get = {'scale': @@}.get\ngain = lambda: get('scale')",
    "attribute": "def gain(): return gain.scale\ngain.scale = @@",
    "globals": "SCALE = @@\ngain = lambda: globals()['SCALE']",
    "variable": "scale = nnx.Variable(jnp.array(@@))\ngain = lambda: scale[...]",
    "gradient": "o = types.SimpleNamespace(x=@@)\n@jax.custom_jvp\ndef same(x): return x\n"
    "same.defjvp(lambda x, dx: (x[0], o.x * dx[0]))\n"
    "gain = lambda: 1\ndot = scorers.dot\nscorers = types.SimpleNamespace(dot=lambda q, k: same(dot(q, k)))",
    "late import": "def gain():\n import settings_of_mine\n return settings_of_mine.SCALE",
    "by name": "import settings_of_mine\ngain = lambda: getattr(settings_of_mine, 'SCALE')",
    "array file": "gain = lambda: np.load('table.npy')[1234]",
    "text file": "path = pathlib.Path('scale.txt')\ngain = lambda: float(path.read_text())",
    "environment": "gain = lambda: float(os.environ['SCALE_OF_MINE'])",
}


@pytest.fixture
def define(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(registry.REGISTERED, "scorer", {})

    def define(source, scale):
        (tmp_path / "settings_of_mine.py").write_text(f"SCALE = {scale}")
        (tmp_path / "scale.txt").write_text(str(scale))
        np.save("table.npy", np.full(5000, scale))
        monkeypatch.setenv("SCALE_OF_MINE", str(scale))
        sys.modules.pop("settings_of_mine", None)
        importlib.invalidate_caches()
        (tmp_path / "idea.py").write_text(HEAD + source.replace("@@", str(scale)) + TAIL)
        runpy.run_path("idea.py")

    yield define
    sys.modules.pop("settings_of_mine", None)


@pytest.mark.parametrize("source", SOURCES)
def test_whatever_a_scorer_reads_makes_another_run(source, define, tiny_config, tmp_path):
    def folder(scale):
        define(SOURCES[source], scale)
        return files.run_folder(tmp_path, tiny_config(**{SCORER: "idea"}), "text")

    first = folder(0.25)
    assert folder(0.2500001) != first
    assert folder(0.25) == first


@pytest.mark.long
def test_a_value_that_is_set_between_two_sweeps_is_trained_with(tiny_config, tmp_path):
    options = types.SimpleNamespace(scale=0.25)

    def loss(scorer):
        (row,) = sweeps.sweep(tiny_config(**{SCORER: scorer}), tmp_path, {}, scores=False)["runs"]
        return row["validation_loss"]

    def scorer(query, key):
        return options.scale * scorers.dot(query, key)

    assert loss(scorer) == pytest.approx(loss("scaled_dot"), rel=1e-4)
    options.scale = 1.0
    assert loss(scorer) == pytest.approx(loss("dot"), rel=1e-4)
    assert loss("dot") != pytest.approx(loss("scaled_dot"), rel=1e-3)


@pytest.mark.long
def test_a_worker_that_sees_another_value_stores_nothing(define, tiny_config, tmp_path):
    define(SOURCES["by name"], 0.25)
    sys.modules["settings_of_mine"].SCALE = 1.0
    (row,) = sweeps.sweep(tiny_config(**{SCORER: "idea"}), tmp_path / "sweep", {}, workers=1)["runs"]
    assert "a worker does not see" in row["error"]
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.long
def test_a_run_resumes_only_with_the_same_computation(define, tiny_config, tmp_path, monkeypatch):
    def train():
        training.train(tiny_config(**{SCORER: "idea"}), tmp_path / "run")

    define(SOURCES["text file"], 0.25)
    train()
    forbid_training(monkeypatch)
    define(SOURCES["namespace"], 0.25)
    train()
    before = tree_of(tmp_path / "run")
    define(SOURCES["namespace"], 0.5)
    with pytest.raises(InputError, match="scorer, idea, computes something else"):
        train()
    assert tree_of(tmp_path / "run") == before

    record = json.loads((tmp_path / "run/run.json").read_bytes())
    del record["user_code"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    train()


def test_a_measure_that_reads_a_file_is_never_stale(tiny_config, tmp_path):
    path = tmp_path / "answer.txt"
    config = tiny_config(training__probe_every=1)
    for answer in ("1", "2"):
        path.write_text(answer)
        results = sweeps.sweep(config, tmp_path, {}, measure=lambda run: {"answer": path.read_text()}, scores=False)
        assert results["runs"][0]["answer"] == answer


@pytest.mark.parametrize(
    ("is_self_contained", "code", "program", "differs"),
    [
        (True, "py1:a", "jax1:other", False),
        (False, "py1:a", "jax1:other", True),
        (True, "py1:other", "jax1:x", False),
        (True, "py1:other", "jax2:x", True),
        (True, "py1:other", "", True),
        (True, "py2:a", "jax1:other", True),
        (False, "py2:other", "jax2:other", False),
    ],
)
def test_which_digest_decides(is_self_contained, code, program, differs):
    assert Fingerprint("py1:a", "jax1:x", is_self_contained).differs_from(code, program) == differs
