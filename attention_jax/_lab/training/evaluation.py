"""Scores translations with sacreBLEU."""

from collections.abc import Sequence
from typing import Any

from attention_jax._core.io.text import tidy
from attention_jax._lab.data.corpus import Split, check_same_count
from attention_jax._lab.data.encoded import without_long_pairs
from attention_jax.decoding import Translator
from attention_jax.errors import InputError, check_choice

# sacreBLEU's other tokenizers need a download or another package.
BLEU_TOKENIZERS = ("13a", "intl", "char", "zh", "none")
_WORDS_PER_BAND = 10
_MOST_VALIDATION_SENTENCES = 2000


def score_translations(
    hypotheses: Sequence[str],
    references: Sequence[str],
    *,
    sources: Sequence[str] | None = None,
    tokenize: str = "13a",
) -> dict[str, Any]:
    """Scores translations with corpus BLEU and chrF, as sacreBLEU computes them.

        BLEU = 100 · min(1, exp(1 - r/c)) · (p₁ p₂ p₃ p₄)^(1/4)

    Here pₙ is the precision of word n-grams, and r and c count the words of all references and of all hypotheses.
    chrF is the F-score of character n-grams up to 6, with β = 2.

    Args:
        hypotheses: The translations to score.
        references: One correct translation for each hypothesis.
        sources: The sentences that were translated, to also score by their length.
        tokenize: BLEU's tokenizer: "13a", "intl", "char", "zh", or "none" for text that is already tokenized.

    Returns:
        "bleu" and "chrf" from 0 to 100, the number of "sentences", and "bleu_signature" and "chrf_signature".
        With `sources`, "by_source_length" lists the first three for sources of 1-10, 11-20, ... words, each with
        its "min_words" and "max_words".

    References:
        Papineni et al. 2002 (BLEU), https://aclanthology.org/P02-1040
        Popović 2015 (chrF), https://aclanthology.org/W15-3049
        Post 2018 (sacreBLEU), https://arxiv.org/abs/1804.08771

    Example:
        >>> from attention_jax import training
        >>> scores = training.score_translations(["the cat sat down here"], ["the cat sat down there"])
        >>> round(scores["bleu"], 1)
        66.9
    """
    # sacreBLEU is slow to import, and a run needs it only at its end.
    from sacrebleu.metrics import BLEU, CHRF

    check_choice("BLEU tokenizer", tokenize, BLEU_TOKENIZERS)
    for name, sentences in (("hypotheses", hypotheses), ("references", references), ("sources", sources)):
        if sentences is None:
            continue
        if isinstance(sentences, str) or not all(isinstance(sentence, str) for sentence in sentences):
            raise TypeError(f"{name} must be a flat list of strings, one for each sentence")
        check_same_count(hypotheses, sentences, "hypotheses", name)
    if not hypotheses:
        raise InputError("there are no sentences to score")
    bleu = BLEU(tokenize=tokenize, force=True)
    chrf = CHRF()

    def scores(indices: Sequence[int]) -> dict[str, Any]:
        chosen_hypotheses = [tidy(hypotheses[i]) for i in indices]
        chosen_references = [tidy(references[i]) for i in indices]
        return {
            "bleu": bleu.corpus_score(chosen_hypotheses, [chosen_references]).score,
            "chrf": chrf.corpus_score(chosen_hypotheses, [chosen_references]).score,
            "sentences": len(indices),
        }

    result = scores(range(len(hypotheses)))
    result |= {"bleu_signature": str(bleu.get_signature()), "chrf_signature": str(chrf.get_signature())}
    if sources is not None:
        bands: dict[int, list[int]] = {}
        for index, source in enumerate(sources):
            bands.setdefault(max(len(source.split()) - 1, 0) // _WORDS_PER_BAND, []).append(index)
        result["by_source_length"] = [
            {"min_words": band * _WORDS_PER_BAND + 1, "max_words": (band + 1) * _WORDS_PER_BAND, **scores(indices)}
            for band, indices in sorted(bands.items())
        ]
    return result


def score_validation(translator: Translator, held_out: Split) -> dict[str, Any]:
    """Scores greedy decoding on the first 2,000 of the held-out pairs that the validation loss is over."""
    pairs = without_long_pairs(held_out, translator.tokenizer, translator.max_length)
    sources = pairs.sources[:_MOST_VALIDATION_SENTENCES]
    return score_translations(translator.translate(sources, beam=1), pairs.targets[: len(sources)])
