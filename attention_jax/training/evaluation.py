"""Scoring translations with sacreBLEU (Post 2018)."""

from collections.abc import Sequence
from typing import Any

from attention_jax._io.text import tidy
from attention_jax.data.corpus import Corpus, check_same_count
from attention_jax.decoding import Translator
from attention_jax.errors import InputError, check_choice

# The others need a download or another package.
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
    """Corpus "bleu" and "chrf" against one reference for each hypothesis, with their signatures.

    With `sources`, "by_source_length" gives the same for sources of 1-10, 11-20, ... words.
    """
    from sacrebleu.metrics import BLEU, CHRF  # Slow to import, and needed last.

    check_choice("BLEU tokenizer", tokenize, BLEU_TOKENIZERS)
    for name, sentences in (("hypotheses", hypotheses), ("references", references), ("sources", sources)):
        if sentences is None:
            continue
        if isinstance(sentences, str) or not all(isinstance(sentence, str) for sentence in sentences):
            raise TypeError(f"{name} must be a flat list of strings, one for each sentence")
        check_same_count(hypotheses, sentences, "hypotheses", name)
    if not hypotheses:
        raise InputError("there are no sentences to score")
    bleu, chrf = BLEU(tokenize=tokenize, force=True), CHRF()

    def scores(indices: Sequence[int]) -> dict[str, Any]:
        pair = [tidy(hypotheses[i]) for i in indices], [[tidy(references[i]) for i in indices]]
        return {
            "bleu": bleu.corpus_score(*pair).score,
            "chrf": chrf.corpus_score(*pair).score,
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


def score_validation(translator: Translator, corpus: Corpus) -> dict[str, Any]:
    """The scores of greedy decoding on the first 2,000 held-out sentences."""
    sources = corpus.validation.sources[:_MOST_VALIDATION_SENTENCES]
    return score_translations(translator.translate(sources, beam=1), corpus.validation.targets[: len(sources)])
