"""The saturation study: its measurements against theory, and its verdicts against the measurements."""

import copy
import math

import numpy as np
import pytest

from attention_jax import studies
from attention_jax._lab.studies.saturation import judge_claims
from attention_jax.errors import InputError

VERDICTS = ["holds", "holds", "holds", "holds with conditions", "holds", "holds", "fails"]


@pytest.fixture(scope="module")
def results():
    return studies.saturation_study()


def test_the_measurements_match_theory(results):
    scaled = results["arms"]["scaled"]
    unscaled = results["arms"]["unscaled"]
    assert scaled["logit_std"] == pytest.approx([1] * 4, rel=0.03)
    assert unscaled["logit_std"] == pytest.approx([8**0.5, 8, 512**0.5, 64], rel=0.03)
    # Many logits of variance σ² have the entropy ln n - σ²/2.
    assert scaled["wide_entropy"] == pytest.approx([math.log(4096) - 0.5] * 4, abs=0.03)
    assert results["worked"]["winner"]["scaled"] == pytest.approx([1 / (1 + math.exp(-gap)) for gap in (1, 2)])


def test_the_predictions_lie_near_the_measurements(results):
    theory = results["theory"]
    measured = results["arms"]
    assert theory["head_dims"][::3] == results["head_dims"]
    for arm, predicted in theory["arms"].items():
        assert predicted["wide_entropy"][3::3] == pytest.approx(measured[arm]["wide_entropy"][1:], abs=0.1)
        assert predicted["saturated"][::3] == pytest.approx(measured[arm]["saturated"], abs=0.04)
    ratios = np.divide(measured["unscaled"]["kernel_gradient"], measured["scaled"]["kernel_gradient"])
    assert theory["kernel_gradient_ratio"][::3] == pytest.approx(ratios, rel=0.15)


def test_the_verdicts(results):
    assert [claim["verdict"] for claim in results["claims"]] == VERDICTS


@pytest.mark.parametrize(
    ("number", "path", "values", "verdict"),
    [
        (1, "arms.unscaled.logit_std", [1] * 4, "fails"),
        (2, "worked.winner.scaled", [0.5, 0.5], "fails"),
        (3, "worked.output", [0.5, 0.5], "fails"),
        (4, "arms.scaled.median_effective_keys", [20] * 4, "fails"),
        (4, "arms.unscaled.mean_effective_keys", [1.01] * 4, "holds"),
        (5, "arms.unscaled.wide_entropy", [4] * 4, "fails"),
        (6, "worked.jacobian_norm_by_lead", [0.3, 0.1], "fails"),
        (7, "arms.unscaled.kernel_gradient", [1e-6] * 4, "holds"),
    ],
)
def test_another_measurement_changes_only_its_own_verdict(results, number, path, values, verdict):
    changed = parent = copy.deepcopy(results)
    *keys, name = path.split(".")
    for key in keys:
        parent = parent[key]
    parent[name] = values
    expected = [*VERDICTS[: number - 1], verdict, *VERDICTS[number:]]
    assert [claim["verdict"] for claim in judge_claims(changed)] == expected


def test_a_negative_seed_is_refused():
    with pytest.raises(InputError, match="seed must be at least 0"):
        studies.saturation_study(seed=-1)
