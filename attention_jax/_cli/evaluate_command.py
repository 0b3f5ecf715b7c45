"""The `evaluate` subcommand: BLEU and chrF against a reference, or a language model's loss on a text."""

from typing import Any

from absl.flags import FlagValues

from attention_jax._cli.model_flags import (
    data_config,
    has_references,
    load_decoder,
    read_with_references,
    refuse,
    search_lines,
)
from attention_jax._core.io.storage import to_json
from attention_jax._lab.data.reading import read_documents, read_stream
from attention_jax._lab.training import evaluation
from attention_jax._models.tokenization.learned import DocumentTokenizer
from attention_jax.errors import InputError, check_choice


def evaluate(flags: FlagValues) -> None:
    print(to_json(_score_translations(flags) if has_references(flags) else _score_text(flags)))


def _score_translations(flags: FlagValues) -> dict[str, Any]:
    refuse(flags, "stride", "is for a language model's loss, and does not go with --reference or --target")
    check_choice("BLEU tokenizer", flags.tokenize, evaluation.BLEU_TOKENIZERS)
    sources, references = read_with_references(flags)
    hypotheses = [text for ((text, _),) in search_lines(load_decoder(flags), dict(enumerate(sources, 1)), 1, flags)]
    return evaluation.score_translations(hypotheses, references, sources=sources, tokenize=flags.tokenize)


def _score_text(flags: FlagValues) -> dict[str, Any]:
    refuse(flags, "prefix beam length_penalty max_tokens tokenize", "is for scoring translations, with --reference")
    text = (read_documents if flags.source else read_stream)(flags.input, data_config(flags))
    loaded = load_decoder(flags)
    if not loaded.model.config.is_decoder_only:
        raise InputError(f"evaluate needs --reference or --target for {flags.model}, which is a translation model")
    if isinstance(loaded.tokenizer, DocumentTokenizer) and not flags.source:
        raise InputError(
            f"{flags.model} was trained on separate documents, so it needs --source: the column of a table that holds "
            "them, or 1 if each line is one"
        )
    return loaded.score(text, context=flags.context, stride=flags.stride)
