"""Reports on what a recorder wrote, alone and beside our trainer's runs."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from attention_jax import runs
from attention_jax._cli.main import main
from attention_jax._cli.report.labels import short_labels
from tests.commands import report_of
from tests.lab.runs.made_up import site

HOSTILE = "<img src=x onerror=alert(1)> $x^$"


def figure_texts(page):
    images = re.findall(r'base64,([^"]*)"', page.read_text(encoding="utf-8"))
    return [list(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def test_a_recording_beside_a_trained_run(tiny_run, open_page, tmp_path, capsys):
    """Its layers differ in their heads and statistics, and one of them joins late."""
    with runs.Recorder(tmp_path / "own") as recorder:
        for step, loss in enumerate([2.0, 1.0, np.nan]):
            late = {"late": site(heads=1, gradients=False)} if step else {}
            recorder.write(step, {"first": site(heads=2), HOSTILE: site(8)} | late, loss=loss, **{HOSTILE: step})
    output = tmp_path / "runs.html"
    assert main(["report", str(tiny_run), str(tmp_path / "own"), f"--output={output}"]) == 0
    assert f"as if unscaled. {HOSTILE}, all 4 heads, step 0" in capsys.readouterr().out

    page = open_page(output)
    assert page.locator("h2").first.text_content() == "Diagnosis"
    opening = page.locator("section").first.inner_text()
    assert opening.index("own: 2 alarms in 7 heads of 3 layers") < opening.index("no attention statistics")
    assert "The loss is not finite at 1 recorded step, first at step 2." in opening
    ratio = re.search(rf"{re.escape(HOSTILE)}, all 4 heads, step 0: the logits are (\S+) times as wide", opening)
    assert float(ratio[1]) == pytest.approx(8, rel=0.03)
    assert "Multiply q·k by 1/√d" in opening
    training, attention, layers = figure_texts(output)
    assert {"Training loss", "Gradient norm", HOSTILE} <= set(training)
    assert {"Logit spread", "Starved rows"} <= set(attention)
    assert {"first", HOSTILE, "late"} <= set(layers)


def test_one_forward_step_of_48_layers_with_no_loss(tmp_path):
    names = [f"layers.{index}.attn" for index in range(48)]
    runs.Recorder(tmp_path).write(500, {name: site(100, gradients=False) for name in sorted(names)})
    text = report_of(tmp_path)
    assert "48 alarms in 192 heads of 48 layers, at step 500. Not fully checked: growth" in text
    assert "The like in 42 more layers." in text
    assert all(f"{name}, all 4 heads" in text for name in names)
    attention, layers = figure_texts(tmp_path / "runs.html")
    assert "Starved rows" not in attention + layers
    assert [label for label in layers if label in names] == names


def test_a_recording_that_has_no_whole_line_yet(tmp_path):
    runs.Recorder(tmp_path).write(0, loss=1)
    (tmp_path / "metrics.jsonl").write_text('{"step": 0, "lo')
    assert "no attention statistics" in report_of(tmp_path)


@pytest.mark.parametrize(
    "pattern", ["/{long}/{}/{long}/seed0", "{}/{long}", "{long}{}", "{other}{long}{}{long}{other}"]
)
def test_long_labels_show_what_differs(pattern):
    names = [pattern.format(arm, long="x" * 60, other=arm[-1]) for arm in ("rate=1", "rate=2")]
    labels = short_labels(names, 45)
    assert labels[0] != labels[1]
    assert max(map(len, labels)) <= 45
    assert "other" in pattern or ("rate=1" in labels[0] and "rate=2" in labels[1])
