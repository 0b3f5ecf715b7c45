"""Which tokens start and end a text.

The tokenizer decides, since a config.json often keeps the ids of another vocabulary, which here are ordinary tokens.
"""

from typing import Any, NamedTuple

from attention_jax.pretrained.files import ModelFiles
from attention_jax.pretrained.options import Options

# What a tokenizer that names no start or end token has for them.
_USUAL_STARTS = ("<s>", "<|endoftext|>")
_USUAL_ENDS = ("</s>", "<|endoftext|>")
USUAL_SPELLINGS = (*_USUAL_STARTS, *_USUAL_ENDS)
# The start and end tokens that transformers assumes of a config that names none. BERT and Qwen have no such default.
_DEFAULT_IDS = {
    "t5": ((0,), (1,)),
    "gpt2": ((), (50_256,)),
    **dict.fromkeys(("llama", "mistral"), ((1,), (2,))),
    **dict.fromkeys(("gpt_neox", "roberta", "xlm-roberta"), ((0,), (2,))),
}


class SpecialIds(NamedTuple):
    """The token that a decoder reads first, the one that ends a text, and all those at which decoding stops."""

    start: int
    end: int
    stops: tuple[int, ...]


class Candidates(NamedTuple):
    """The ids that may start a text and end it, best first, and any others at which decoding is asked to stop."""

    starts: tuple[int, ...]
    ends: tuple[int, ...]
    stops: tuple[int, ...]

    def resolved(self) -> SpecialIds:
        # Without a start token, the end of one text marks the start of the next.
        start = (*self.starts, *self.ends, *self.stops, 0)[0]
        return SpecialIds(start, (*self.ends, *self.stops, start)[0], self.stops or self.ends)


class NamedTokens(NamedTuple):
    """The spellings that the tokenizer's files give to its start and end tokens."""

    start: str | None
    end: str | None


def configured_ids(config: Options, generation: Options, vocab_size: int) -> Candidates:
    """As in transformers, generation_config.json overrules config.json on where decoding starts and stops."""

    def embedded(ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(token for token in ids if 0 <= token < vocab_size)

    kind = config.get("model_type")
    default_starts, default_ends = _DEFAULT_IDS.get(kind, ((), ()))
    option = "decoder_start_token_id" if kind == "t5" else "bos_token_id"
    starts = embedded(generation.token_ids(option) + config.token_ids(option, default_starts))
    ends = embedded(config.token_ids("eos_token_id", default_ends))
    stops = embedded(generation.token_ids("eos_token_id"))
    # Saving a model copies its config's ids there, right or wrong.
    return Candidates(starts, ends, () if stops == ends else stops)


def named_tokens(files: ModelFiles, settings: Options) -> NamedTokens:
    """Where tokenizer_config.json lists the added tokens, it has replaced special_tokens_map.json."""
    sources = [settings] if "added_tokens_decoder" in settings else [files.options("special_tokens_map.json"), settings]

    def spelling(option: str) -> str | None:
        value = next(filter(None, (source.get(option) for source in sources)), None)
        return value.get("content") if isinstance(value, dict) else value

    return NamedTokens(spelling("bos_token"), spelling("eos_token"))


def tokenizers_ids(backend: Any, named: NamedTokens, configured: Candidates) -> Candidates:
    """Puts the tokenizer's own tokens first. A config's ordinary token counts only if there is nothing better."""

    def ids_of(*spellings: str | None) -> tuple[int, ...]:
        return tuple(token for token in map(backend.token_to_id, filter(None, spellings)) if token is not None)

    marked = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
    marked.update(ids_of(*named, *USUAL_SPELLINGS))
    special_starts = tuple(token for token in configured.starts if token in marked)
    example = backend.encode("a")
    opening = tuple(example.ids[:1]) if example.sequence_ids[:1] == [None] else ()
    closing = tuple(example.ids[-1:]) if example.sequence_ids[-1:] == [None] else ()
    own_end = (*closing, *ids_of(named.end, *_USUAL_ENDS))[:1]
    ends = configured.ends if marked.intersection(configured.ends) or not own_end else own_end
    starts = (*opening, *ids_of(named.start), *special_starts, *ids_of(*_USUAL_STARTS), *own_end, *configured.starts)
    return Candidates(starts, ends, configured.stops)
