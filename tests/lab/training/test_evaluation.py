import pytest

from attention_jax import studies, training
from attention_jax.errors import InputError
from attention_jax.training import score_translations


def test_bleu_worked_by_hand():
    """Precisions 4/5, 3/4, 2/3 and 1/2, and a perfect long sentence in a band of its own."""
    long = " ".join("abcdefghijkl")
    scores = score_translations(["a b c d e", long], ["a b c d x", long], sources=["s", long])
    assert [band["bleu"] for band in scores["by_source_length"]] == pytest.approx([100 * 0.2**0.25, 100])
    assert "tok:13a" in scores["bleu_signature"]


def test_the_bleu_tokenizer_can_be_chosen():
    pair = ["a b c d."], ["a b c d ."]
    assert score_translations(*pair)["bleu"] == pytest.approx(100)
    assert score_translations(*pair, tokenize="none")["bleu"] < 60


@pytest.mark.mostly_long
def test_pairs_that_were_dropped_for_their_length_are_not_scored(tmp_path):
    pairs = [("a b", "b a"), ("c " * 10, "c"), ("b c", "c b"), ("a", "a " * 10)]
    for name in ("train", "val"):
        for language, side in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
            (tmp_path / f"{name}.{language}").write_text("\n".join(side))
    changes = {"data.path": str(tmp_path), "data.source": "en", "data.target": "fr", "data.tokens": "characters"}
    changes |= {"data.max_length": 8, "data.drop_long": True, "training.steps": 1, "training.probe_every": 1}
    results = studies.scaling_study(training.load_config("transformer_tiny", changes), tmp_path / "study")
    (run,) = results["arms"]["scaled"]["runs"]
    assert run["sentences"] == 2


def test_mismatched_references_are_refused():
    with pytest.raises(InputError, match="hypotheses has 1 lines but references has 2"):
        score_translations(["a"], ["a", "b"])
    with pytest.raises(TypeError, match="flat list"):
        score_translations(["a", "b"], [["a"], ["b"]])
