"""Which runs are the same run, so that nothing is trained twice and no result stands in for another."""

import hashlib
import json
from pathlib import Path

from attention_jax.config.schema import Config
from attention_jax.config.settings import to_settings
from attention_jax.runs import migrations, user_code
from attention_jax.runs.user_code import Parts
from attention_jax.runs.workdir import MAY_CHANGE_ON_RESUME
from attention_jax.sweeps.grid import SEED


def run_folder(workdir: Path, config: Config, corpus_digest: str, parts: Parts | None = None) -> Path:
    """Returns workdir/runs/DIGEST/seedN. The digest covers the settings, the corpus's text and the user's code.

    Settings at their original values are left out, so neither a new key nor a new default changes a digest.
    `parts` spares a caller that has identified the user's code from doing so again.
    """
    parts = user_code.identify(config) if parts is None else parts
    settings = {
        key: value
        for key, value in to_settings(config).items()
        if value != migrations.ORIGINAL_SETTINGS[key] and key != SEED and key not in MAY_CHANGE_ON_RESUME
    }
    code = {key: part.name for key, part in parts.items()}
    identity = {"settings": settings, "corpus": corpus_digest, "code": code}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return workdir / "runs" / digest / f"seed{config.training.seed}"
