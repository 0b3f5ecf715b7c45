"""Which French words are function words."""

import re
from collections.abc import Sequence

# Articles, prepositions, conjunctions, pronouns, negation and auxiliaries. The list is model-labelled.
_FUNCTION_WORDS = frozenset(
    """
    le la les l un une des de d du au aux ce c cet cette ces son sa ses leur leurs mon ma mes notre nos votre vos
    à en dans sur sous avec sans pour par vers chez entre contre
    et ou mais que qu qui dont où si comme car donc
    je j il elle on nous vous ils elles se s me m lui y cela ne n pas
    est sont suis sommes être été était a ai avons ont avoir
    """.split()  # noqa: SIM905
)


def word_class(word: str) -> str | None:
    """Returns "function", "content", or None for punctuation and special tokens. "l'homme" is a content word."""
    parts = [] if word.startswith("<") else re.findall(r"\w+", word.lower())
    if not parts:
        return None
    return "function" if set(parts) <= _FUNCTION_WORDS else "content"


def word_of_each(tokens: Sequence[str]) -> list[str]:
    """Returns the whole word that each of a trace's tokens belongs to. Punctuation is a word of its own."""
    starts = [index for index, token in enumerate(tokens) if index == 0 or token.startswith(" ")]
    spans = (tokens[start:end] for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True))
    return [token if re.fullmatch(r"[.,;:!?]+", token) else "".join(span).strip() for span in spans for token in span]
