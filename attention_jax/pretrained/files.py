"""A pretrained model's files, from a folder or from the Hugging Face hub."""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax._io.text import read_text
from attention_jax.errors import InputError


def optional_module(name: str) -> Any:
    """Imports a package of the [pretrained] extra, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"pretrained models need {name}: install attention_jax with its [pretrained] extra") from None


class ModelFiles:
    """The files of the model `name`, which is a folder if one exists, and otherwise a name on the hub."""

    def __init__(self, name: str):
        self.name = name

    def find(self, filename: str) -> Path | None:
        """Returns the file's path, or None if the model has none. The hub is asked only for what is not cached."""
        if Path(self.name).is_dir():
            path = Path(self.name, filename)
            return path if path.exists() else None
        hub = optional_module("huggingface_hub")
        errors = optional_module("huggingface_hub.errors")
        try:
            cached = hub.try_to_load_from_cache(self.name, filename)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self.name, filename))
        except errors.LocalEntryNotFoundError:
            raise InputError(
                f"{self.name} is no folder here, its {filename} is not cached, and the Hugging Face hub did not give "
                "it; check the name and the network, or pass a folder that holds the model"
            ) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"{self.name} is no folder here, and no model that the hub gives out ({cause})") from None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise InputError(f"{self.name} has no {filename}")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.require(filename)
        try:
            content = json.loads(read_text(path, None))
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object")
        return content

    def read_tensors(self) -> dict[str, np.ndarray]:
        """Returns every stored tensor by its name, from one safetensors file or from all the shards of an index."""
        safetensors = optional_module("safetensors")
        if single := self.find("model.safetensors"):
            paths = [single]
        elif self.find("model.safetensors.index.json"):
            shards = set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values())
            paths = [self.require(Path(shard).name) for shard in sorted(shards)]
        else:
            raise InputError(f"{self.name} has no model.safetensors; pickled weights are not read, so convert them")
        tensors: dict[str, np.ndarray] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except (safetensors.SafetensorError, TypeError) as error:
                raise InputError(f"{path} is damaged or has an unsupported type: {error}") from None
        return tensors
