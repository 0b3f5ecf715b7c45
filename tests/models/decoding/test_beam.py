import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_jax import models
from attention_jax._models.decoding import beam, pool
from attention_jax.nn import Sequences

END = 1


class Bigram(NamedTuple):
    table: np.ndarray

    def start(self, source, beams, max_steps):
        return ()

    def step(self, state, tokens, steps):
        return jnp.log(self.table[tokens]), state

    def reorder(self, state, parents):
        return state


def search(model, jobs, width, n_best=1, length_penalty=1.0):
    return pool.search(model, jobs, beam.SearchSettings(width, n_best, length_penalty, (END,)))


def test_the_search_goes_on_after_the_top_hypothesis_ends():
    model, jobs = Bigram(np.array([[0, 0.55, 0.45], [0, 1, 0], [0, 1, 0]])), [pool.SearchJob([1], 0, 5)]
    assert search(model, jobs, 1)[0][0].ids == [END]
    ((best,),) = search(model, jobs, 2)
    assert (best.ids, best.score) == ([2, END], pytest.approx(np.log(0.45) / 2))


@pytest.mark.parametrize(("end_ids", "expected"), [((1, 2), [[2], [1], [3, 2]]), ((), [[2, 0], [1, 0], [3, 2]])])
def test_each_end_token_ends_a_hypothesis_and_there_may_be_none(end_ids, expected):
    model = Bigram(np.array([[0, 0.3, 0.5, 0.2], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0.4, 0.6, 0]]))
    (found,) = pool.search(model, [pool.SearchJob([1], 0, 2)], beam.SearchSettings(3, 3, 0.0, end_ids))
    assert [hypothesis.ids for hypothesis in found] == expected
    assert [hypothesis.score for hypothesis in found] == pytest.approx(np.log([0.5, 0.3, 0.12]))


def test_a_wide_beam_with_no_ending_gives_the_best_unfinished_hypothesis():
    """The output also outgrows the room of the first attempt."""
    ((best,),) = search(Bigram(np.array([[0.1, 0, 0.9]] * 3)), [pool.SearchJob([1], 0, 50)], 8)
    assert best.ids == [2] * 50


def test_a_long_search_reports_its_tokens_as_it_goes():
    model = Bigram(np.array([[1.0, 0, 0], [0, 1, 0], [0, 1, 0]]))
    counts = []
    jobs = [pool.SearchJob([1], 0, 70), pool.SearchJob([1], 2, 10)]
    found = pool.search(model, jobs, beam.SearchSettings(1, 1, 1.0, (END,)), on_tokens=counts.append, room=70)
    assert [best.ids for (best,) in found] == [[0] * 70, [END]]
    assert counts == [32 + 10, 32, 6]


@pytest.mark.parametrize(("architecture", "length_penalty"), [("transformer", 1.0), ("rnn_luong", 0.5)])
def test_a_full_beam_equals_exhaustive_search(architecture, length_penalty):
    config = models.ModelConfig(architecture, width=8, mlp_dim=8, num_heads=2, encoder_layers=1, decoder_layers=1)
    model, sources = models.build(config, vocab_size=3), [[2, 0, 1], [1], [0, 0, 2, 2, 1]]
    endings = [[*ids, END] for length in range(4) for ids in itertools.product((0, 2), repeat=length)]
    targets = Sequences.pad(endings)
    found = search(model, [pool.SearchJob(source, 0, 4) for source in sources], 24, 3, length_penalty)
    forced = jax.jit(lambda model, source: jax.nn.log_softmax(model(source, targets.shift_right(0))))
    for source, hypotheses in zip(sources, found, strict=True):
        by_token = np.take_along_axis(forced(model, Sequences.pad([source] * 15, 5)), targets.ids[..., None], -1)
        scores = (by_token[..., 0] * targets.is_real).sum(-1) / targets.is_real.sum(-1) ** length_penalty
        best = np.argsort(-scores)[:3]
        assert [hypothesis.ids for hypothesis in hypotheses] == [endings[i] for i in best]
        assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(scores[best].tolist(), abs=1e-5)


def test_a_refilled_pool_gives_each_sentence_what_it_gets_alone(monkeypatch):
    monkeypatch.setattr(pool, "_MAX_SENTENCES", 4)
    config = models.ModelConfig(width=8, mlp_dim=8, num_heads=2, encoder_layers=1, tie_embeddings=False)
    model, rng = models.build(config, vocab_size=12), np.random.default_rng(0)
    jobs = [pool.SearchJob(rng.integers(12, size=rng.integers(1, 9)), 0, int(rng.integers(2, 8))) for _ in range(11)]
    together = [found[0].ids for found in search(model, jobs, 2)]
    assert together == [search(model, [job], 2)[0][0].ids for job in jobs]
    assert len(set(map(tuple, together))) > 5


def test_the_chunked_top_k_is_exact_with_ties_and_a_ragged_end():
    x = np.random.default_rng(0).integers(2000, size=(6, 3001)).astype(np.float32)
    x[0, -1], x[1, 300:305], x[2] = 9e9, 9e9, -np.inf
    np.testing.assert_array_equal(beam.top_k(x, 5)[1], np.argsort(-x, kind="stable")[:, :5])
