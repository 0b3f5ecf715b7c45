"""When a test that needs a real model may be skipped. In CI, a model that should load and does not is a failure."""

import os

import huggingface_hub
import pytest

# Not every mirror of the hub carries these.
OPTIONAL = ("HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")


def require_model(name):
    """Returns the name if the hub gives the model out. Otherwise it skips the test or lets it fail."""
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if os.environ.get("CI", "").lower() in ("true", "1") and not (name in OPTIONAL and status in (403, 404)):
            raise
        pytest.skip(f"the hub does not give out {name}")
    return name
