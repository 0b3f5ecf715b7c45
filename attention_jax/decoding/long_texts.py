"""Tokenizing a text of any length for a language model's loss, in training and in scoring."""

from collections.abc import Callable, Iterator

import numpy as np

from attention_jax._io.progress import progress_bar
from attention_jax._io.text_tokenizers import DocumentTokenizer, TextTokenizer
from attention_jax._io.tokenizer import Tokenizer
from attention_jax.decoding.special_tokens import SpecialTokens

# A pretrained tokenizer can take hundreds of bytes for each character, so it is given about this many at a time.
_CHUNK_CHARACTERS = 2**16
# How far to each side of a cut the tokens are compared.
_MARGIN = 256


def ids_to_predict(tokenizer: Tokenizer, text: str, *, is_document: bool) -> np.ndarray:
    """Returns the token that starts a text, and then those that the model must predict.

    These are the text's own tokens, and a document's end token if the model was trained here on documents.
    """
    if isinstance(tokenizer, TextTokenizer):
        end = [tokenizer.end_id] if is_document and isinstance(tokenizer, DocumentTokenizer) else []
        return _joined([tokenizer.start_id], tokenizer.text_ids(text), end)
    specials = SpecialTokens.of(tokenizer)

    def encode(part: str) -> list[int]:
        return specials.within(np.array(tokenizer.encode([part])[0])).tolist()

    return _joined(specials.opening[:1] or [tokenizer.start_id], *_in_chunks(encode, text))


def starts_every_window(tokenizer: Tokenizer) -> bool:
    """Whether the model always had its start token in view. One that was trained here had it only at a text's start."""
    return not isinstance(tokenizer, TextTokenizer) and bool(SpecialTokens.of(tokenizer).opening)


def _joined(*parts: list[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def _in_chunks(encode: Callable[[str], list[int]], text: str) -> Iterator[np.ndarray]:
    """Yields ids that join to those of the whole text."""
    places = range(_CHUNK_CHARACTERS, len(text) - _MARGIN, _CHUNK_CHARACTERS)
    start = 0
    with progress_bar("Tokenizing", len(text), "character") as bar:
        for stop in [*filter(None, (_clean_cut(encode, text, place) for place in places)), len(text)]:
            # A tokenizer may treat the start of a text specially, so each chunk follows the end of the one before.
            before = text[max(0, start - _MARGIN) : start]
            yield np.array(encode(before + text[start:stop])[len(encode(before)) :], np.int32)
            bar.update(stop - start)
            start = stop


def _clean_cut(encode: Callable[[str], list[int]], text: str, place: int) -> int | None:
    """Returns a cut at `place` or just before it, where what follows leaves the earlier tokens as they are."""
    for cut in range(place, place - _MARGIN, -1):
        # Tokens in a run of digits or of one character depend on where the run began, which may be out of sight.
        if text[cut - 1] == text[cut] or text[cut - 1 : cut + 1].isalnum():
            continue
        alone = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(alone)] == alone:
            return cut
    return None
