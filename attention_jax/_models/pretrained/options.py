"""The options of a config.json. Each is read, known not to matter, or refused."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from attention_jax.errors import InputError

# Our name for each activation of transformers.
ACTIVATIONS = {
    "gelu": "gelu_exact",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# These keys describe the file, the training, a task's head or a way to decode. None changes a logit or a weight.
_NO_EFFECT = re.compile(
    r"""_.* | .*_version | transformers\.js_config | architectures | (torch_)?dtype | is_llama_config | n_ctx
    | .*(dropout|pdrop).* | initializer_.* | gradient_checkpointing | pretraining_tp | chunk_size_feed_forward
    | use_cache | output_.* | return_dict.* | reorder_and_upcast_attn | directionality | tokenizer_class
    | .*_token_id | summary_.* | pooler_.* | id2label | label2id | num_labels | problem_type | finetuning_task
    | task_specific_params | (max|min)_length | do_sample | early_stopping | num_(beam|return).* | temperature
    | top_[kp] | typical_p | .*_penalty | no_repeat_ngram_size | predict_special_tokens | unsloth_.* | sbert_.*
    | sentence_transformers""",
    re.VERBOSE,
)
# The words from which the options of a Transformer get their names.
_PART_OF_A_MODEL = re.compile(
    r"""attn | attention | head | window | mask | causal | softmax | logit | clip | scal | multiplier | rope | rotary
    | alibi | position | embed | norm | bias | residual | layer | mlp | gate | expert | activation | _act\b | quant""",
    re.VERBOSE,
)


class Options:
    """A JSON object that checks each value as it is read. A file omits the options that have their default.

    Args:
        values: The object.
        origin: The file's name, for messages.
        prefix: The path to the object within the file, such as "rope_scaling.".
    """

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = ""):
        self._values = dict(values)
        self._origin = origin
        self._prefix = prefix
        self._read: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, option: str, default: Any = None) -> Any:
        """Returns the value unchecked. The default stands for an absent option, but not for a null one."""
        self._read.add(option)
        return self._values.get(option, default)

    def refusal(self, option: str, reason: str) -> InputError:
        return InputError(
            f"{self._origin} has {self._prefix}{option} = {self._values.get(option)!r:.200}, but {reason}"
        )

    def choice(self, option: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
        """Returns what `meanings` gives for the value, and refuses a value that it does not list."""
        value = self._or_default(option, default)
        if not any(value == known for known in meanings):
            raise self.refusal(option, f"only {', '.join(map(repr, meanings))} is supported")
        return meanings[value]

    def require(self, option: str, value: Any) -> None:
        """Refuses any other value."""
        self.choice(option, value, {value: value})

    def forbid(self, *options: str) -> None:
        """Refuses each of the options, unless it is null, false or empty."""
        for option in options:
            if self.get(option):
                raise self.refusal(option, "that option is not supported")

    def flag(self, option: str, default: bool) -> bool:
        return self.choice(option, default, {True: True, False: False})

    def whole_number(self, option: str, default: int, *, least: int = 1) -> int:
        value = self._or_default(option, default)
        if type(value) is not int or value < least:
            raise self.refusal(option, f"a whole number of at least {least} is needed")
        return value

    def number(self, option: str, default: float | None = None) -> float:
        """Returns a positive number. An option with no default must be given."""
        value = self._or_default(option, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(option, "a positive number is needed")
        return float(value)

    def token_ids(self, option: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Returns an option that holds one token id or a list of them. A null holds none."""
        value = self.get(option, list(default))
        if value is None:
            return ()
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.refusal(option, "a token id or a list of them is needed")
        return tuple(ids)

    def section(self, option: str) -> "Options":
        """Returns an option that is itself an object. An absent one is empty."""
        value = self._or_default(option, {})
        if not isinstance(value, dict):
            raise self.refusal(option, "a JSON object is needed")
        return Options(value, self._origin, f"{self._prefix}{option}.")

    def accept_aliases(self, **meanings: str) -> None:
        """Lets each keyword stand in the file for the option that it is set to."""
        for alias, option in meanings.items():
            if alias in self._values:
                self._values[option] = self._values.pop(alias)

    def unread(self) -> list[str]:
        """Returns the keys that nothing has read, and that are neither null, false nor empty."""
        return [key for key, value in self._values.items() if value and key not in self._read]

    def refuse_unknown_options(self) -> None:
        """Refuses a key that nothing has read if it is a switch, or names a part of a model. Any other is a note."""
        for key in self.unread():
            if (self._values[key] is True or _PART_OF_A_MODEL.search(key)) and not _NO_EFFECT.fullmatch(key):
                advice = "if it changes nothing, delete it in a copy of the model's folder"
                raise self.refusal(key, f"this architecture has no such option; {advice}")

    def _or_default(self, option: str, default: Any) -> Any:
        value = self.get(option)
        return default if value is None else value
