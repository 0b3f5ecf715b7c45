"""A loaded model gives a CPU's figures, also where products are rounded as an accelerator rounds them by default."""

import jax
import numpy as np
import pytest

from attention_jax import analysis, probes
from attention_jax.loading import load
from tests import rounding
from tests.models.pretrained.folders import GPT2, GPT2_CONFIG, write_model

TEXT = "c a h e b d f"
SITE = "decoder.blocks.0.self_attention"
MEASURES = {
    "probe_text": lambda loaded, trace: probes.probe_text(loaded, [TEXT])["sites"],
    "score": lambda loaded, trace: loaded.score(TEXT),
    "n_best": lambda loaded, trace: loaded.n_best([TEXT], 1, max_tokens=3)[0][0].score,
    "trace": lambda loaded, trace: trace.maps,
    "importance": lambda loaded, trace: analysis.importance(loaded.model, trace)["gradient"],
    "intervention": lambda loaded, trace: analysis.intervention_effect(loaded.model, trace, {SITE: None}, "hard")["kl"],
    "adversarial": lambda loaded, trace: analysis.adversarial_weights(loaded.model, trace, SITE, steps=1),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", MEASURES)
def test_a_tpus_rounding_moves_no_figure(tmp_path, name):
    loaded = load(write_model(tmp_path, GPT2_CONFIG, GPT2))

    def measure():
        return MEASURES[name](loaded, analysis.trace(loaded, [TEXT])[0])

    expected = measure()
    with rounding.products("tpu"):
        found = measure()
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6), found, expected)
