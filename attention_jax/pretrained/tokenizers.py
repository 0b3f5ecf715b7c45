"""The tokenizers of pretrained models, behind the interface of ours."""

import abc
import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sentencepiece

from attention_jax._io.text import tidy
from attention_jax._io.tokenizer import SPACE_MARK
from attention_jax.pretrained.special_tokens import SpecialIds

# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the other bytes as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_VISIBLE_BYTES))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE_BYTES} | {chr(256 + i): byte for i, byte in enumerate(_OTHER_BYTES)}
# This token stands for some characters within a word, so it is not set apart like other special tokens.
_UNKNOWN = "<unk>"


class _Spelling(NamedTuple):
    """A token's UTF-8, which may be part of a character, and whether the token is a word of its own."""

    text: bytes
    stands_alone: bool = False


class PretrainedTokenizer(abc.ABC):
    """What the two kinds share. With `encode` and `decode`, it is what our `Tokenizer` protocol describes."""

    def __init__(self, special: SpecialIds, vocab_size: int):
        self.start_id = special.start
        self.end_id = special.end
        self.end_ids = special.stops
        self.vocab_size = vocab_size

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A character that takes several tokens is shown at the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pieces = []
        follows_special = False
        for index, token in enumerate(ids):
            # A model may have more embeddings than its tokenizer has tokens.
            spelling = self._spell(int(token)) or _Spelling(f"<{token}>".encode(), stands_alone=True)
            piece = decoder.decode(spelling.text, final=index == len(ids) - 1)
            needs_space = (spelling.stands_alone or follows_special) and not piece[:1].isspace()
            pieces.append(" " * needs_space + piece)
            follows_special = spelling.stands_alone
        return pieces

    @abc.abstractmethod
    def _spell(self, token: int) -> _Spelling | None:
        """Returns the token's spelling, or None if there is no such token."""


class HubTokenizer(PretrainedTokenizer):
    """A tokenizer of the `tokenizers` library."""

    def __init__(self, backend: Any, special: SpecialIds):
        super().__init__(special, backend.get_vocab_size())
        self._backend = backend
        self._is_special = {token: added.special for token, added in backend.get_added_tokens_decoder().items()}
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        self._model_kind = type(backend.model).__name__

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return [self._backend.encode(sentence).ids for sentence in sentences]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=True)

    def _spell(self, token: int) -> _Spelling | None:
        stored = self._backend.id_to_token(token)
        if stored is None:
            return None
        if token in self._is_special and stored != _UNKNOWN:
            # Only a byte-level tokenizer keeps the spaces around an added token.
            return _Spelling(stored.encode(), self._is_special[token] or not self._is_byte_level)
        if self._is_byte_level:
            return _Spelling(b"".join(bytes([_BYTE_OF[x]]) if x in _BYTE_OF else x.encode() for x in stored))
        if self._model_kind == "WordPiece" and stored.startswith(mark := self._backend.model.continuing_subword_prefix):
            return _Spelling(stored.removeprefix(mark).encode())
        if self._model_kind in ("WordPiece", "WordLevel"):
            return _Spelling(f" {stored}".encode())
        return _spell_sentencepiece(stored)


class SentencePieceTokenizer(PretrainedTokenizer):
    """T5's SentencePiece model, with the tokens that were added to it. It ends every sentence with the end token.

    Args:
        processor: The model.
        added: The id of each added token.
        hidden: The ids of the added tokens that are special, which `decode` leaves out.
        special: The start and end tokens.
    """

    def __init__(
        self,
        processor: sentencepiece.SentencePieceProcessor,
        added: Mapping[str, int],
        hidden: set[int],
        special: SpecialIds,
    ):
        size = processor.get_piece_size()
        super().__init__(special, max([size - 1, *added.values()]) + 1)
        controls = {processor.id_to_piece(token): token for token in range(size) if processor.is_control(token)}
        self._processor = processor
        self._id_of = {_UNKNOWN: processor.unk_id(), **controls, **added}
        self._text_of = {token: text for text, token in self._id_of.items()}
        self._hidden = {processor.unk_id(), *controls.values(), *hidden}
        longest_first = sorted(self._id_of, key=len, reverse=True)
        self._whole_tokens = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return [[*self._text_ids(sentence), self._processor.eos_id()] for sentence in sentences]

    def decode(self, ids: Sequence[int]) -> str:
        shown = [token for token in map(int, ids) if token not in self._hidden and self._spell(token)]
        return "".join(self.pieces(shown)).removeprefix(" ")

    def _text_ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._whole_tokens.split(text):
            ids += [self._id_of[part]] if part in self._id_of else self._processor.encode(tidy(part))
        return ids

    def _spell(self, token: int) -> _Spelling | None:
        if text := self._text_of.get(token):
            return _Spelling(text.encode(), stands_alone=text != _UNKNOWN)
        if token >= self._processor.get_piece_size():
            return None
        return _spell_sentencepiece(self._processor.id_to_piece(token))


def _spell_sentencepiece(stored: str) -> _Spelling:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", stored):
        return _Spelling(bytes.fromhex(byte[1]))
    return _Spelling(stored.replace(SPACE_MARK, " ").encode())
