"""From the lines of metrics.jsonl to curves, and to the study's table, with values worked by hand."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax._cli.report.scaling import summary_table
from attention_jax._lab.runs.curves import curves


def site(level):
    """One head. Its quantiles are 1 to 5 times the level, so its medians are 3 times."""
    means = {
        name: [level] for name in ("logit_std", "entropy", "saturated", "starved", "concentration", "query_gradient")
    }
    quantiles = [[level * times for times in range(1, 6)]]
    return means | {
        "logit_gradient_quantiles": quantiles,
        "transmission_quantiles": quantiles,
        "logit_gradient_histogram": [[0] * 72],
    }


@pytest.fixture
def run(tmp_path):
    levels = {1: (0.1, 0.2, 0.2), 2: (0.4, 0.4, 0.7)}
    lines = [
        {"step": step, "attention": {f"encoder.{layer}": site(level) for layer, level in enumerate(by_layer)}}
        for step, by_layer in levels.items()
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return curves(tmp_path)


def test_curves_of_layers_and_of_the_whole_model(run):
    first, overall = run["probes"]["sites"]["encoder.0"], run["probes"]["overall"]
    assert_allclose([first["median_logit_gradient"], first["median_transmission"]], [[[0.3], [1.2]]] * 2)
    assert_allclose(overall["starved"], [0.5 / 3, 0.5])
    assert_allclose(overall["median_transmission"], [0.6, 1.2])
    assert_allclose(overall["query_gradient"], np.sqrt([0.09, 0.81]))


def test_the_studys_table_shows_the_first_and_the_last_step(run):
    arm = {"runs": [run], "bleu": 30.0, "bleu_std": None, "loss": None}
    header, row = summary_table({"task": "translation", "arms": {"scaled": arm}})
    cells = dict(zip(header, row, strict=True))
    assert (cells["Starved"], cells["Transmission"], cells["W_Q gradient"]) == ("17% → 50%", "0.6 → 1.2", "0.3 → 0.9")
