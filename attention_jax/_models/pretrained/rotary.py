"""The settings of rotary positions, in the spellings of transformers 4 and 5."""

from typing import Any

from attention_jax._models.pretrained.options import Options


def read_rotary(options: Options, *, base: float, fraction: float | None, max_length: int) -> dict[str, Any]:
    """Returns the fields of `ModelConfig` for the model's positions.

    Args:
        options: The whole config.
        base: The base, unless `rope_scaling` or `rope_parameters` gives one.
        fraction: Likewise the share of each head that turns, or None if the architecture turns all of it.
        max_length: The model's longest input.
    """
    options.forbid("rope_interleaved")
    newer = options.section("rope_parameters")
    rope = options.section("rope_scaling") if options.get("rope_scaling") else newer
    fields = {"positions": "rotary", "rotary_base": rope.number("rope_theta", base)}
    if fraction is None:
        options.require("partial_rotary_factor", 1)
        rope.require("partial_rotary_factor", 1)
    else:
        fields["rotary_fraction"] = rope.number("partial_rotary_factor", fraction)
    kinds = {kind: kind for kind in ("default", "linear", "llama3")}
    kind = rope.choice("rope_type", rope.choice("type", "default", kinds), kinds)
    if kind != "default":
        fields["rotary_stretch"] = rope.number("factor")
    length_key = "original_max_position_embeddings"
    trained_length = options.whole_number(length_key, rope.whole_number(length_key, max_length))
    if kind == "llama3":
        fields["rotary_ramp_start"] = trained_length / rope.number("high_freq_factor")
        fields["rotary_ramp_end"] = trained_length / rope.number("low_freq_factor")
    rope.forbid(*rope.unread())
    return fields
