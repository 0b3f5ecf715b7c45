"""A pretrained model's tokenizer, behind the interface of ours."""

from collections.abc import Sequence
from typing import Any

from attention_jax._io.tokenizer import SubwordTokenizer, Tokenizer
from attention_jax.errors import InputError
from attention_jax.pretrained.files import ModelFiles, optional_module


class HubTokenizer:
    """A tokenizer of the `tokenizers` library, with the methods that our `Tokenizer` protocol describes."""

    def __init__(self, backend: Any, start_id: int, end_id: int):
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self.start_id = start_id
        self.end_id = end_id
        self.vocab_size: int = backend.get_vocab_size()

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return [self._backend.encode(sentence).ids for sentence in sentences]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=True)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        byte_level = "ByteLevel" in type(self._backend.decoder).__name__

        def piece(token: int) -> str:
            stored = self._backend.id_to_token(token) or f"<{token}>"
            if token in (self.start_id, self.end_id):
                return f" {stored}"
            return self._backend.decode([token], skip_special_tokens=False) if byte_level else stored.replace("▁", " ")

        return [piece(int(token)) for token in ids]


def read_tokenizer(files: ModelFiles, start_id: int, end_id: int, vocab_size: int) -> Tokenizer:
    """Reads tokenizer.json or, failing that, spiece.model, or vocab.json with merges.txt."""
    library = optional_module("tokenizers")
    tokenizer: Tokenizer
    try:
        if path := files.find("tokenizer.json"):
            backend = library.Tokenizer.from_file(str(path))
            splitters = library.pre_tokenizers
            if isinstance(backend.pre_tokenizer, splitters.Metaspace):
                # Flan-T5's file alone would keep trailing spaces, which transformers and SentencePiece drop.
                backend.pre_tokenizer = splitters.Sequence([splitters.WhitespaceSplit(), backend.pre_tokenizer])
            tokenizer = HubTokenizer(backend, start_id, end_id)
        elif path := files.find("spiece.model"):
            tokenizer = SubwordTokenizer(path.read_bytes())
            tokenizer.start_id = start_id
            tokenizer.end_id = end_id
        elif path := files.find("vocab.json"):
            backend = library.Tokenizer(library.models.BPE.from_file(str(path), str(files.require("merges.txt"))))
            backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = library.decoders.ByteLevel()
            backend.add_special_tokens([backend.id_to_token(end_id)])
            tokenizer = HubTokenizer(backend, start_id, end_id)
        else:
            raise InputError(f"{files.name} has no tokenizer.json, spiece.model or vocab.json")
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(f"the tokenizer of {files.name} is damaged: {error}") from None
    if tokenizer.vocab_size > vocab_size:
        raise InputError(f"{files.name} has a tokenizer of {tokenizer.vocab_size} tokens, but embeds only {vocab_size}")
    return tokenizer
