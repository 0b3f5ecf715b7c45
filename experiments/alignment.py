"""How well attention aligns words: python -m experiments.alignment --model=M [--gold=DIR --prefix=TEXT]

The model reads each gold translation. The layer, the head and the step are chosen on every other sentence, and the
error is reported on the rest.
"""

import json
from pathlib import Path

from absl import flags

from attention_jax import data, runtime
from attention_jax.loading import load
from experiments.harness.launch import launch
from experiments.maps import gold_links

_MODEL = flags.DEFINE_string("model", None, "A work directory or a pretrained model.", required=True)
_GOLD = flags.DEFINE_string(
    "gold",
    None,
    "A folder with NAME.src-tgt (source ||| target) and NAME.gold (links i-j and ipj, from 1). "
    "By default, the held-out sentences of the generated grammar.",
)
_PREFIX = flags.DEFINE_string("prefix", "", "Text to put before each source.")
_SENTENCES = flags.DEFINE_integer("sentences", None, "Use only this many.", lower_bound=2)


def main() -> None:
    runtime.configure()
    gold = gold_links.read_gold(Path(_GOLD.value)) if _GOLD.value else gold_links.generated_gold(data.DataConfig())
    print(json.dumps(gold_links.alignment(load(_MODEL.value), gold[: _SENTENCES.value], _PREFIX.value)))


if __name__ == "__main__":
    launch(main)
