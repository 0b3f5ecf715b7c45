import json
import re

import jax
import numpy as np
import pytest

from attention_jax import training
from attention_jax._lab.training import divergence
from attention_jax._lab.training.step import Examination
from attention_jax.loading import load
from tests.commands import before_step, report_of


def test_a_loss_that_is_not_finite_stops_the_run(tiny_config, tmp_path, monkeypatch):
    def poison(learner):
        learner.state = learner.state._replace(model=jax.tree.map(lambda x: x * 1e30, learner.state.model))

    before_step(monkeypatch, 5, poison)
    with pytest.raises(training.Diverged, match=r"not finite at step 5; .*largest logit.*step 3 is kept"):
        training.train(tiny_config(), tmp_path)
    assert len(json.loads((tmp_path / "divergence.json").read_text())["attention"]) == 3
    assert all(np.abs(x).max() < 10 for x in jax.tree.leaves(load(tmp_path).model))


def overflow_the_first_mlp(model):
    for layer in (model.encoder.blocks[0].mlp.up, model.encoder.blocks[0].mlp.down):
        layer.kernel[...] *= 1e30


def poison_one_head(model):
    model.decoder.blocks[0].cross_attention.key.kernel.get_value()[0, -1] = np.nan


def overflow_the_last_mlp(model):
    for layer in (model.decoder.blocks[0].mlp.up, model.decoder.blocks[0].mlp.down):
        layer.kernel[...] *= 1e30


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("damage", "origin"),
    [
        (overflow_the_first_mlp, r"the logits of \S*cross_attention, .* after finite logits in decoder\S*self_att"),
        (poison_one_head, r"parameter \S*cross_attention.key.kernel is not finite;.* in 100% of the rows of head 1,"),
        (overflow_the_last_mlp, r"forward pass, after the logits of decoder.blocks.0.cross_attention"),
    ],
)
def test_a_run_and_its_report_say_where_it_stopped_being_finite(tiny_config, tmp_path, monkeypatch, damage, origin):
    def poison(learner):
        state = learner.state
        damage(state.model)
        learner.state = state

    before_step(monkeypatch, 5, poison)
    with pytest.raises(training.Diverged, match=origin):
        training.train(tiny_config(), tmp_path)
    assert re.search(f"stopped being finite at step 5: .*{origin}", report_of(tmp_path))
    monkeypatch.undo()
    training.train(tiny_config(), tmp_path)
    assert "stopped being finite" not in report_of(tmp_path)


def test_a_backward_pass_is_read_from_its_end():
    def site(*nonfinite_gradient):
        ones = dict.fromkeys(("finite_rows", "max_logit", "saturated"), np.ones(2))
        return ones | {"nonfinite": np.zeros(2), "nonfinite_gradient": np.array(nonfinite_gradient)}

    sites = {"blocks.10": site(0, 0), "blocks.2": site(1, 1), "blocks.9": site(0, 0.25)}
    failure = divergence.first_failure([Examination(1, 1, {}), Examination(1, np.nan, sites), Examination(1, 1, {})])
    origin = divergence.describe_origin({}, failure)
    assert origin.startswith("it began in the backward pass, and first shows at blocks.9, in 25% of the rows of head 1")
