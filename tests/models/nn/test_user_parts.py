"""Users' scorers and normalizers: their parameters train, are saved and are probed, or they are refused."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from attention_jax import models, nn, normalizers, probes, scorers, training
from attention_jax._cli.main import main
from attention_jax._models.families.sequence_model import named_leaves
from attention_jax._models.nn import registry
from attention_jax.errors import InputError
from attention_jax.loading import load
from tests.commands import assert_same_run, before_step, stored

IDEAS = """
import jax
import jax.numpy as jnp
from flax import nnx
from attention_jax import nn, normalizers, scorers

@nn.register_scorer("bilinear")
class Bilinear(nnx.Module):
    def __init__(self, *, num_heads, head_dim, rngs):
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), (num_heads, head_dim, head_dim)) / head_dim)

    def __call__(self, query, key):
        return jnp.einsum("btnh,nhk,bsnk->bnts", query, self.kernel[...], key)

@nn.register_normalizer("sharpened")
class Sharpened(nnx.Module):
    def __init__(self, *, num_heads, head_dim, rngs):
        self.gain = nnx.Param(jnp.ones((1, num_heads, 1, 1)))

    def __call__(self, logits, mask):
        return normalizers.softmax(self.gain[...] * logits, mask)
"""
OWN = {"model.attention.scorer": "bilinear", "model.attention.normalizer": "sharpened"}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for kind in registry.REGISTERED:
        monkeypatch.setitem(registry.REGISTERED, kind, {})


@pytest.fixture
def ideas():
    names = {"__name__": "ideas"}
    exec(IDEAS, names)
    return names


def layer_of(*parts, **options):
    return nn.Attention(nn.AttentionSpec(*parts), width=16, num_heads=4, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("key_heads", [4, 2])
def test_a_module_gives_the_values_and_gradients_of_the_built_in_scorer(ideas, key_heads):
    own = layer_of("bilinear", "sharpened", key_heads=key_heads)
    built_in = layer_of("general", key_heads=key_heads)
    built_in.scoring.kernel[...] = own.scoring.scorer.kernel[...]
    x = jax.random.normal(jax.random.key(0), (2, 7, 16))
    probed = jax.jit(probes.value_and_grad(lambda layer: jnp.sum(layer(x, is_causal=True) ** 2)))
    (value, gradients, sites), (expected, expected_gradients, expected_sites) = map(probed, (own, built_in))
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(gradients.scoring.scorer.kernel[...], expected_gradients.scoring.kernel[...], atol=1e-4)
    assert np.all(gradients.scoring.normalizer.gain[...] != 0)
    for name in ("entropy", "jacobian_norm", "transmission_quantiles"):
        assert_allclose(*(next(iter(x.values()))[name] for x in (sites, expected_sites)), rtol=1e-3)


def test_the_other_parameters_start_as_the_baseline_does_and_layers_differ(ideas):
    def parameters(scorer):
        config = models.ModelConfig(attention=nn.AttentionSpec(scorer), width=8, mlp_dim=8, encoder_layers=0)
        return named_leaves(models.build(config, vocab_size=5))

    own = parameters(ideas["Bilinear"])
    for name, expected in parameters("scaled_dot").items():
        np.testing.assert_array_equal(own.pop(name), expected)
    first, second = own.values()
    assert not np.allclose(first, second)


@pytest.mark.long
def test_parameters_train_resume_and_decode_only_with_the_import(tiny_config, tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "ideas.py").write_text(IDEAS)
    whole = tmp_path / "whole"
    translate = ["translate", f"--model={whole}", "--text=the dog sees a cat .", "--beam=1", "--max_tokens=3"]
    assert main(["train", f"--workdir={whole}", "--set=model.attention.scorer=bilinear"]) == 2
    assert "--import=FILE.py" in capsys.readouterr().err
    exec(IDEAS, {"__name__": "ideas"})
    config = tiny_config(**OWN, training__probe_every=1)
    training.train(config, whole)
    with monkeypatch.context() as patch:
        before_step(patch, 5, lambda learner: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            training.train(config, tmp_path / "resumed")
    training.train(config, tmp_path / "resumed")
    assert_same_run(whole, tmp_path / "resumed")
    early, late = (stored(whole, step, "model") for step in (3, 6))
    names = [name for name in late if ".scoring." in name]
    assert len(names) == 6
    assert not any(np.array_equal(early[name], late[name]) for name in names)
    assert len(training.read_metrics(whole)[-1]["attention"]) == 3

    registry.REGISTERED["scorer"].clear()
    assert main(translate) == 2
    assert "was trained with the scorer 'bilinear'" in capsys.readouterr().err
    assert main([*translate, f"--import={tmp_path / 'ideas.py'}"]) == 0
    assert "The code of" not in capsys.readouterr().err
    loaded = named_leaves(load(whole, checkpoint="last").model)
    assert all(np.array_equal(loaded[name], late[name]) for name in names)

    exec(IDEAS.replace("self.gain[...] * logits", "2 * self.gain[...] * logits"), {"__name__": "ideas"})
    load(whole)
    assert "The code of model.attention.normalizer, sharpened, is not that" in caplog.text
    assert "model.attention.scorer," not in caplog.text
    assert json.loads((whole / "run.json").read_text())["config"].items() >= OWN.items()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.__call__, functools.partial])
def test_a_module_that_is_already_built_is_refused(ideas, wrap):
    with pytest.raises(InputError, match="a built Bilinear, whose parameters would never train"):
        nn.AttentionSpec(wrap(ideas["Bilinear"](num_heads=4, head_dim=4, rngs=nnx.Rngs(0))))


def test_constants_and_modules_without_parameters_are_still_taken():
    class Plain(nnx.Module):
        def __call__(self, query, key):
            return scorers.dot(query, key)

    x = jax.random.normal(jax.random.key(0), (1, 3, 16))
    fixed = functools.partial(scorers.general, kernel=jnp.tile(jnp.eye(4), (4, 1, 1)))
    for scorer in (Plain(), Plain, fixed):
        assert_allclose(layer_of(scorer)(x), layer_of("dot")(x), atol=1e-5)


def module(parameter, use):
    class Own(nnx.Module):
        def __init__(self, *, num_heads, head_dim, rngs):
            self.gain = parameter(jnp.ones(()))

        def __call__(self, query, key):
            return use(self.gain[...]) * scorers.dot(query, key)

    return Own


class WrongArguments(nnx.Module):
    def __init__(self, size):
        self.size = size


@pytest.mark.parametrize(
    ("kind", "part", "cause"),
    [
        ("scorer", module(lambda x: x, lambda x: x), "holds gain, which is no nnx.Param"),
        ("scorer", module(nnx.BatchStat, lambda x: x), "holds gain, which is no nnx.Param"),
        ("scorer", module(lambda x: nnx.Param(x.astype(int)), lambda x: x), "no nnx.Param of floats"),
        ("scorer", module(nnx.Param, lambda x: 1.0), "no gradient reaches the parameter gain"),
        ("scorer", module(nnx.Param, jax.lax.stop_gradient), "no gradient reaches the parameter gain"),
        ("scorer", WrongArguments, "needs __init__"),
        ("scorer", dict, "must be an nnx.Module"),
        ("scorer", lambda query, key: query[..., 0], "must return one array"),
        ("normalizer", lambda logits, mask: jax.nn.softmax(logits), "ignores its mask"),
        ("normalizer", lambda logits, mask: normalizers.softmax(logits), "ignores its mask"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(kind, part, cause):
    getattr(nn, f"register_{kind}")("own")(part)
    with pytest.raises(InputError, match=cause):
        nn.Attention(nn.AttentionSpec(**{kind: "own"}), width=8, num_heads=2, rngs=nnx.Rngs(0))


def test_a_normalizer_that_is_given_directly_may_not_ignore_its_mask_either():
    def careless(logits, mask):
        return jax.nn.softmax(logits)

    with pytest.raises(InputError, match="the normalizer 'careless' ignores its mask"):
        layer_of("dot", careless)


def test_a_function_that_is_given_directly_may_fix_its_lengths():
    x = jax.random.normal(jax.random.key(0), (1, 7, 16))
    layer = layer_of(lambda query, key: scorers.dot(query, key) + jnp.ones((1, 1, 7, 7)))
    assert_allclose(layer(x), layer_of("dot")(x), atol=1e-5)


def test_weight_decay_refuses_a_gain_that_it_would_take_for_a_matrix(ideas, tiny_config, tmp_path, monkeypatch):
    config = tiny_config(**OWN, training__weight_decay=0.1)
    with pytest.raises(InputError, match=r"shrink the gain .*normalizer\.gain, .* the shape \(2,\)"):
        training.train(config, tmp_path)
    # Neither a matrix nor a gain with one axis is refused.
    exec(IDEAS.replace("(1, num_heads, 1, 1)", "num_heads").replace("gain[...]", "gain[None, :, None, None]"), {})
    before_step(monkeypatch, 1, lambda learner: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training.train(config, tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("dot", "built-in"), ("a,b", "only letters"), (len, "takes a name")])
def test_a_bad_name_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        nn.register_scorer(name)


def test_a_name_that_is_registered_again_is_compiled_again():
    run = jax.jit(lambda layer: layer(jnp.arange(48.0).reshape(1, 3, 16) / 48))
    for scorer, name in ((scorers.dot, "dot"), (scorers.cosine, "cosine")):
        nn.register_scorer("own")(scorer)
        assert_allclose(run(layer_of("own")), run(layer_of(name)), atol=1e-5)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("x = (\n", "line 1: '(' was never closed"), ("\nx = y\n", "line 2: NameError"), (None, "does not exist")],
)
def test_a_fault_in_the_imported_file_gets_one_line(tmp_path, capsys, code, cause):
    if code:
        (tmp_path / "ideas.py").write_text(code)
    assert main(["report", "run", "--output=x.html", f"--import={tmp_path / 'ideas.py'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "ideas.py" in line
