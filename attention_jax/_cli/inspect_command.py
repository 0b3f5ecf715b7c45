"""The `inspect` subcommand: a page of one text's attention maps."""

import os
import re
from pathlib import Path

from absl.flags import FlagValues

from attention_jax import analysis
from attention_jax._cli.model_flags import load_model, refuse, text_flag
from attention_jax._cli.report.viewer import FIGURE_SUFFIXES, Viewer
from attention_jax.errors import check_choice


def inspect(flags: FlagValues) -> None:
    if flags.figure:
        check_choice("--figure suffix", Path(flags.figure).suffix, FIGURE_SUFFIXES)
    sources = [text_flag(flags, "text")]
    targets = None if flags.target is None else [text_flag(flags, "target")]
    loaded = load_model(flags)
    if loaded.model.config.is_encoder_only:
        refuse(flags, "beam", f"does not apply to {flags.model}, an encoder alone, which writes no text")
    (trace,) = analysis.trace(loaded, sources, targets, prefix=text_flag(flags, "prefix"), beam=flags.beam)
    # A study's runs are all called seed0 and so on, so the folder above counts too.
    folder = Path(os.path.abspath(flags.model))
    name = f"{folder.parent.name}/{folder.name}" if re.fullmatch(r"seed\d+", folder.name) else folder.name
    viewer = Viewer(trace, title=f"Attention in {name}", model=name)
    for path, save in (
        (flags.output, viewer.save),
        (flags.arrays, viewer.save_arrays),
        (flags.figure, viewer.save_figure),
    ):
        if path:
            save(path)
    print(trace.text)
