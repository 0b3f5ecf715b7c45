"""t5-small against transformers and CTranslate2: python -m experiments.benchmarks.decoding --data=DIR

Models are loaded before the clock starts. Our compilation is on the clock, in two ways: "cold" compiles everything,
as a user's very first run does, and "cached" traces again but finds the programs in the compilation cache.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import jax
import torch
import transformers
from absl import flags
from jax.experimental.compilation_cache import compilation_cache

from attention_jax import runtime
from attention_jax.loading import load
from experiments.harness import corpora
from experiments.harness.corpora import T5, T5_PREFIX
from experiments.harness.launch import launch
from experiments.harness.timing import ROUNDS, print_machine, print_table, race, ratio, torch_device

_SENTENCES = flags.DEFINE_integer("sentences", 200, "How many test sentences to translate.")
_BEAMS = flags.DEFINE_multi_integer("beam", [1, 4], "A beam to time. Repeatable.")
flags.FLAGS.set_default("rounds", 3)
MAX_TOKENS = 100
BATCH = 32


def contestants_for(sentences: list[str], scratch: Path) -> dict[str, Callable[[int], list[str]]]:
    """Returns functions that take the beam and translate the sentences. The peers get batches sorted by length."""
    device = torch_device()
    ours = load(T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5).to(device).eval()
    ctranslate2.converters.TransformersConverter(T5).convert(str(scratch / "converted"))
    threads = torch.get_num_threads()
    engine = ctranslate2.Translator(str(scratch / "converted"), device, compute_type="float32", intra_threads=threads)

    def run_ours(cold: bool, beam: int) -> list[str]:
        if cold:
            compilation_cache.reset_cache()
            compilation_cache.set_cache_dir(tempfile.mkdtemp(dir=scratch))
        jax.clear_caches()
        return ours.translate(sentences, beam=beam, max_tokens=MAX_TOKENS)

    def run_transformers(beam: int) -> list[str]:
        order = sorted(range(len(sentences)), key=lambda i: len(tokenizer.tokenize(sentences[i])))
        texts = []
        for start in range(0, len(order), BATCH):
            batch = tokenizer([sentences[i] for i in order[start : start + BATCH]], padding=True, return_tensors="pt")
            with torch.inference_mode():
                ids = model.generate(**batch.to(device), num_beams=beam, max_new_tokens=MAX_TOKENS)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [text for _, text in sorted(zip(order, texts, strict=True))]

    def run_ctranslate2(beam: int) -> list[str]:
        tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(sentences).input_ids]
        found = engine.translate_batch(tokens, max_batch_size=BATCH, beam_size=beam, max_decoding_length=MAX_TOKENS)
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in found]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return {
        "cold": functools.partial(run_ours, True),
        "cached": functools.partial(run_ours, False),
        "transformers": run_transformers,
        "ctranslate2": run_ctranslate2,
    }


def measure(contestants: dict[str, Callable[[int], list[str]]], beam: int) -> list[object]:
    outputs: dict[str, list[str]] = {}

    def run(name: str) -> None:
        outputs[name] = contestants[name](beam)

    times = race({name: functools.partial(run, name) for name in contestants}, ROUNDS.value, warm_up=False)
    same = statistics.mean(
        a.split() == b.split() for a, b in zip(outputs["cold"], outputs["transformers"], strict=True)
    )
    speeds = [f"{ratio(times, 'transformers', name):.2f}" for name in ("cold", "cached", "ctranslate2")]
    return [beam, f"{statistics.median(times['transformers']):.1f}", *speeds, f"{same:.1%}"]


def main() -> None:
    runtime.configure()
    print_machine("torch", "transformers", "ctranslate2")
    pairs = corpora.read_pairs(corpora.multi30k_folder(), "test")[: _SENTENCES.value]
    sentences = [T5_PREFIX + source for source, _ in pairs]
    with tempfile.TemporaryDirectory() as scratch:
        contestants = contestants_for(sentences, Path(scratch))
        rows = [measure(contestants, beam) for beam in _BEAMS.value]
    speeds = [f"{name}, speed ÷ transformers" for name in ("Ours cold", "Ours cached", "CTranslate2")]
    print_table(["Beam", "transformers, s", *speeds, "Same text as transformers"], rows)


if __name__ == "__main__":
    launch(main)
