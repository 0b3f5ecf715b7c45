import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import analysis, models, probes
from attention_jax._lab.analysis import tracing
from attention_jax.errors import InputError
from attention_jax.loading import load

CROSS = "decoder.blocks.0.cross_attention"


@pytest.fixture(scope="module")
def translator(tiny_run):
    return load(tiny_run)


@pytest.fixture(scope="module")
def trace(translator):
    return analysis.trace(translator, ["the dog sees a cat ."], ["le chien voit un chat ."])[0]


@jax.jit
def predict(model, source, inputs):
    return jax.nn.softmax(model(source, inputs)[0])


def test_a_trace_is_the_same_alone_and_in_a_batch(translator, trace):
    batch = analysis.trace(translator, ["a", "the dog sees a cat ."], ["un " * 20, "le chien voit un chat ."])
    assert "".join(trace.source) == " the dog sees a cat . </s>"
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), batch[1].maps, trace.maps)


def test_a_trace_past_the_limit_is_refused(translator, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_WEIGHTS", 100)
    with pytest.raises(InputError, match="over the limit of 100"):
        analysis.trace(translator, ["the dog sees a cat behind the house ."])


@pytest.mark.parametrize(("source", "target"), [("the " * 400, "le"), ("the", "le " * 400)])
def test_a_text_over_the_models_length_is_refused_and_not_cut(translator, source, target):
    with pytest.raises(InputError, match="longer than the model's limit of 256 tokens"):
        analysis.trace(translator, [source], [target])


def test_a_sink_is_found_and_a_sharp_diagonal_is_not_one():
    weights = np.tile(0.5 * np.eye(8) + 0.5 * np.eye(8)[5], (2, 3, 1, 1))
    assert analysis.find_sinks(weights) == [5]
    assert analysis.find_sinks(np.eye(8)) == []
    assert_allclose(analysis.sink_mass(weights, [5, 0]), np.full((2, 3), 0.5 + 1 / 8))


def causal_map(scores):
    weights = np.tril(scores)
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("length", "key"), [(100, 0), (100, 51), (100, 90), (13, 0), (13, 6), (5, 0)])
def test_a_causal_sink_is_judged_by_the_queries_that_can_see_it(length, key):
    weights = causal_map(np.ones((length, length)))
    weights[key + 1 :] = 0.1 * weights[key + 1 :] + 0.9 * np.eye(length)[key]
    assert analysis.find_sinks(weights) == [key]


@pytest.mark.parametrize("length", [1, 2, 13, 100])
def test_uniform_recent_and_previous_token_heads_have_no_sink(length):
    distance = np.abs(np.subtract.outer(np.arange(length), np.arange(length)))
    for scores in (1 + 0 * distance, 1 / (1 + distance), 0.9**distance, distance < 20, 0.01 + (distance == 1)):
        assert analysis.find_sinks(causal_map(scores)) == []


def test_sink_mass_leaves_out_the_query_that_has_no_choice():
    uniform = causal_map(np.ones((13, 13)))
    assert analysis.sink_mass(uniform, [0], first_query=0) == pytest.approx(0.2446, abs=1e-4)
    assert analysis.sink_mass(uniform, [0]) == pytest.approx(np.mean(1 / np.arange(2, 14)))
    with pytest.raises(ValueError, match="first_query is 13"):
        analysis.sink_mass(uniform, [0], first_query=13)


def test_rollout_worked_by_hand():
    maps = {"encoder": [[[[0, 1], [0, 1]]]], "decoder": [[[[1]]]], "cross": [[[[1, 0]]]]}
    result = analysis.rollout({kind: np.array(x) for kind, x in maps.items()})
    assert_allclose(result["encoder"], [[0.5, 0.5], [0, 1]])
    assert_allclose(result["cross"], [[0.25, 0.25]])
    assert_allclose(result["decoder"], [[0.5]])


def test_alignment_error_rate_worked_by_hand():
    sure, possible = analysis.parse_links("1-1 2-2 3p2")
    assert analysis.alignment_error_rate([{(0, 0), (2, 1), (2, 2)}], [sure], [possible]) == pytest.approx(1 - 3 / 5)
    with pytest.raises(InputError, match="'0-1'"):
        analysis.parse_links("0-1")


def test_alignment_merges_subwords_skips_the_prefix_and_finds_the_right_head(trace):
    right = [[0.4, 0.1, 0.1, 0.3, 0.1], [0.1, 0.15, 0.15, 0.2, 0.4], [0.2] * 5]
    tokens = {"source": [" go:", " re", "d", " cat", " </s>"], "outputs": [" chat", " rouge", " </s>"]}
    made = dataclasses.replace(trace, **tokens, prefix_words=1, maps={"cross": np.array([[np.eye(5)[1:4], right]])})
    rows, columns, weights = made.by_word("cross", head=1)
    assert (rows, columns) == (["chat", "rouge", "</s>"], ["go:", "red", "cat", "</s>"])
    assert_allclose(weights[0], [0.4, 0.2, 0.3, 0.1])
    assert analysis.word_alignment(made, head=1) == {(1, 0), (0, 1)}
    assert analysis.choose_alignment([made], [{(1, 0), (0, 1)}]) == {"layer": 0, "head": 1, "shift": False}


@pytest.mark.parametrize("change", ["uniform", "permuted", "hard", "removed"])
def test_an_intervention_changes_the_chosen_head_alone(translator, trace, change):
    changed = analysis.intervene(translator.model, {"decoder.blocks.0.self_attention": [1]}, change)
    _, maps = jax.jit(probes.attention_maps(lambda model: model(*trace.model_inputs())))(changed)
    before, after = trace.maps["decoder"][0], np.asarray(maps["decoder.blocks.0.self_attention"][0])
    causal = np.tri(before.shape[-1])
    assert_allclose(after[0], before[0], atol=1e-6)
    assert not np.allclose(after[1], before[1])
    assert not after[1][causal == 0].any()
    if change == "permuted":
        assert_allclose(np.sort(after[1]), np.sort(before[1]), atol=1e-6)
    else:
        hard = before[1] == before[1].max(-1, keepdims=True)
        assert_allclose(
            after[1], {"uniform": causal / causal.sum(-1)[:, None], "hard": hard, "removed": 0}[change], 1e-6
        )


def test_removing_all_heads_equals_zeroing_their_values(translator, trace):
    silenced = jax.tree.map(lambda x: x, translator.model)
    silenced.decoder.blocks[0].cross_attention.value.kernel[...] *= 0
    before, after = (predict(model, *trace.model_inputs()) for model in (translator.model, silenced))
    effect = analysis.intervention_effect(translator.model, trace, {CROSS: None}, "removed")
    assert_allclose(effect["total_variation"], np.abs(before - after).sum(-1) / 2, atol=1e-5)


def test_importance_against_direct_computation(translator, trace):
    model, (source, inputs) = translator.model, trace.model_inputs()
    result, whole = analysis.importance(model, trace), predict(model, source, inputs)
    without = source._replace(is_real=np.arange(source.ids.shape[1])[None] != 2)
    assert_allclose(result["leave_one_out"][:, 2], np.abs(predict(model, without, inputs) - whole).sum(-1) / 2, 0, 1e-5)
    probe = probes.position_gradients(lambda model, source: jax.numpy.log(predict(model, source, inputs)[3].max()))
    assert_allclose(result["gradient"][3], jax.jit(probe)(model, source)[1][0], rtol=1e-3)
    a, b = result["attention"][3], result["gradient"][3]
    concordance = np.sign(a[:, None] - a) * np.sign(b[:, None] - b)
    assert result["gradient_correlation"][3] == pytest.approx(concordance.sum() / (len(a) * (len(a) - 1)))


def test_adversarial_weights_differ_and_keep_the_prediction(translator, trace):
    found = analysis.adversarial_weights(translator.model, trace, CROSS, steps=30)
    assert_allclose(found["original"], trace.maps["cross"][0], atol=1e-6)
    assert_allclose(found["weights"].sum(-1), 1, rtol=1e-5)
    assert found["divergence"].mean() > 0.01
    assert 0 < found["total_variation"].max() <= 0.05


def test_a_recurrent_models_steps_are_joined_into_one_map(translator):
    config = models.ModelConfig("rnn_luong", width=8, num_heads=1, encoder_layers=1, decoder_layers=1)
    recurrent = dataclasses.replace(translator, model=models.build(config, vocab_size=translator.tokenizer.vocab_size))
    (trace,) = analysis.trace(recurrent, ["the dog"], ["le chien"])
    assert {kind: x.shape for kind, x in trace.maps.items()} == {"cross": (1, 1, len(trace.outputs), len(trace.source))}
    found = analysis.adversarial_weights(recurrent.model, trace, "cross_attention", steps=3)
    assert_allclose(found["original"], trace.maps["cross"][0], atol=1e-6)
