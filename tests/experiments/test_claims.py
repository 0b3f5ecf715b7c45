"""The five experiments at their smallest, the harness that they share, and the page that they feed."""

import ast
import importlib
import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.flags import FLAGS
from scipy import stats

from attention_jax.training import load_config, read_metrics
from experiments import findings
from experiments.harness import corpora, measures, page
from experiments.harness.evidence import Check, Finding, control, exceeds, similar
from experiments.harness.lab import Lab, levels
from experiments.harness.table import Table
from experiments.maps.words import word_class, word_of_each
from experiments.remedies.verdicts import sensitivity
from tests.commands import start, tree_of
from tests.conftest import TINY
from tests.public_surface import ROOT, public_modules


@pytest.mark.parametrize("name", findings.RESULTS)
def test_a_smoke_run_writes_what_the_full_one_did(name, tmp_path, monkeypatch, capsys):
    """In this process, where the experiments share what they compile."""
    (tmp_path / "x.src-tgt").write_text("a cat ||| un chat\n" * 2)
    (tmp_path / "x.gold").write_text("1-1 2-2\n" * 2)
    flags = ["--smoke", f"--workdir={tmp_path}"] + [f"--gold={tmp_path}"] * (name == "maps")
    monkeypatch.setattr("sys.argv", [name, *flags])
    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)
    # absl would otherwise take over this process's logging and exception hook.
    monkeypatch.setattr("absl.app.run", lambda main: main(FLAGS(sys.argv)))
    with jax.numpy_rank_promotion("allow"):
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    written = Path(capsys.readouterr().out.strip())
    smoke, full = (json.loads(file.read_bytes()) for file in (written, findings.RESULTS[name]))
    expected = {part: set(rows[0]) for part, rows in full.items()}
    if name == "scaling":
        # The stored runs were probed before transmission existed. The verdicts read a missing column as false.
        expected["translation"].add("has_transmission")
    assert {part: set(rows[0]) for part, rows in smoke.items()} == expected
    assert all(len({row["seed"] for row in rows}) >= 3 for rows in full.values() if "seed" in rows[0])


def test_a_wrong_folder_gets_one_line(tmp_path):
    process = start(f"--workdir={tmp_path}", f"--data={tmp_path}", program=("-m", "experiments.bottleneck"))
    assert process.communicate()[1].strip() == f"{tmp_path / 'train.en'} does not exist"
    assert process.returncode == 1


def test_the_findings_page_says_what_the_results_do():
    chapters = page.read_chapters(findings.RESULTS)
    assert page.render(chapters) == findings.PAGE.read_text(encoding="utf-8"), "run python -m experiments.findings"
    claims = [finding for chapter in chapters for finding in chapter.findings if isinstance(finding.name, int)]
    assert [claim.name for claim in claims if claim.verdict] == list(range(1, 26))


def test_every_picture_is_drawn(tmp_path):
    page.write(page.read_chapters(findings.RESULTS), tmp_path / "page.md")
    drawn, kept = ({path.name for path in folder.glob("images/findings/*")} for folder in (tmp_path, ROOT / "docs"))
    assert drawn == kept


def test_a_sweep_chooses_its_rate_on_validation_and_resumes(tmp_path):
    def results(measure):
        lab = Lab("test", tmp_path, seeds=3, smoke=True)
        lab.sweep("part", "grammar_transformer", {"norm": levels("model.norm", "layer")}, measure, rates=(50, 1e-2))
        return json.loads(lab.save().read_bytes())["part"]

    (row,) = results(lambda run: {"measured_at": run.config.training.learning_rate})
    assert (row["norm"], row["rate"], row["measured_at"]) == ("layer", 1e-2, 1e-2)
    before = tree_of(tmp_path)
    assert results(lambda run: pytest.fail("measured again")) == [row]
    assert tree_of(tmp_path) == before


def test_experiments_use_only_the_public_api():
    exported = {module: importlib.import_module(module).__all__ for module in public_modules()}
    for path in set(ROOT.glob("experiments/**/*.py")) - set(ROOT.glob("experiments/benchmarks/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("attention_jax"):
                for alias in node.names:
                    assert f"{node.module}.{alias.name}" in exported or alias.name in exported[node.module], path


def test_similarity_needs_both_sides():
    outcomes = [
        similar("", x, [5, 5.1, 5], within=1).passed for x in ([5, 5.2, 5.1], [9, 9, 9.1], [1, 1, 1.1], [1, 5, 9])
    ]
    assert outcomes == [True, False, False, None]


def test_the_interval_is_welchs():
    """Both means have the squared error 1/3, so there are 4 degrees of freedom. With one of them exact, there are 2."""
    for second, margin in (([1, 2, 3], 2.7764 * (2 / 3) ** 0.5), (2, 4.3027 * (1 / 3) ** 0.5)):
        edges = (4 - margin - 1e-3, 4 - margin + 1e-3, 4 + margin - 1e-3, 4 + margin + 1e-3)
        assert [exceeds([5, 6, 7], second, by) for by in edges] == [True, None, None, False]


def test_the_interval_allows_for_unequal_variances():
    first = [5.0, 6.5, 7.0]
    second = [1.0, 1.2, 1.1, 0.8]
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    outcomes = [exceeds(first, second, by) for by in (low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6)]
    assert outcomes == [True, None, None, False]


@pytest.mark.parametrize(
    ("sample", "outcome"),
    [(2, True), (0, False), (1, None), ([2, 2], True), (np.nan, None), ([5, np.nan], None), ([5, -np.inf], False)],
)
def test_a_sample_without_a_spread_is_compared_as_it_stands(sample, outcome):
    assert exceeds(sample, 1) is outcome


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([True, True], "holds"),
        ([True, None], "holds with conditions"),
        ([True, False], "holds with conditions"),
        ([None, False], "fails"),
        ([None], "not resolved at this scale"),
    ],
)
def test_verdicts(outcomes, verdict):
    assert Finding(1, "", [], [Check("", "", passed) for passed in outcomes]).verdict == verdict


def test_a_control_cannot_save_a_claim():
    assert Finding(1, "", [], [control(Check("", "", True)), Check("", "", False)]).verdict == "fails"


def test_sensitivity_worked_by_hand():
    assert sensitivity(Table([{"loss": loss} for loss in (3, 1, 6, 6)])) == (2 + 0 + 5 + 5) / 4


def test_a_run_that_diverges_is_a_result(tmp_path):
    lab = Lab("test", tmp_path, seeds=3, smoke=True)
    config = load_config("transformer_tiny", TINY | {"training.learning_rate": 1e30, "training.steps": 3})
    row = lab.store.measured("test", config, lambda run: measures.loss(run) | measures.greedy_bleu(run))
    first_loss = read_metrics(next(tmp_path.rglob("run.json")).parent)[0]["loss"]
    assert row == {"diverged": True, "validation_loss": None, "loss": pytest.approx(first_loss, 1e-3), "bleu": 0}
    np.testing.assert_equal(Table([{"curve": [1, 2]}, {"curve": [3]}])["curve"], [[1, 2], [3, np.nan]])


def test_reported_sentences_are_neither_trained_nor_validated_on():
    config = corpora.data.DataConfig("copy", task_pairs=300, task_min_length=2, task_max_length=2)
    used = {pair.source for split in corpora.data.generate_task(config) for pair in split}
    unseen = {source for source, _ in corpora.unseen_pairs(config)}
    assert unseen
    assert not unseen & used


def test_tokens_take_their_words_class():
    tokens = [" L", "'", "homme", " d", "'", "une", " ville", ".", " </s>"]
    assert list(map(word_class, word_of_each(tokens))) == ["content"] * 3 + ["function"] * 3 + ["content", None, None]
