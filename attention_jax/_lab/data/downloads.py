"""Multi30k and Tiny Shakespeare. Each is downloaded once, and checked against pinned checksums."""

import hashlib
import http.client
import logging
import urllib.request
from pathlib import Path

from attention_jax._core.io.storage import cache_folder, write_atomically
from attention_jax.errors import InputError, check_choice

_GITHUB = "https://raw.githubusercontent.com"
MULTI30K_URL = f"{_GITHUB}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
MULTI30K_SHA256 = {
    "test.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
}
# Public-domain plays, as gathered by Andrej Karpathy.
SHAKESPEARE_URL = f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
_MAX_BYTES = 2**24
_logger = logging.getLogger(__name__)


def fetch_multi30k(source: str, target: str) -> Path:
    """Downloads two languages of Multi30k, unless the user's cache already has them.

    Args:
        source: "en", "fr" or "de".
        target: "en", "fr" or "de".

    Returns:
        The folder that holds {train,val,test}.{source,target}.gz. The test set is test_2016_flickr.

    References:
        Elliott et al. 2016 (English and German), https://arxiv.org/abs/1605.00459
        Elliott et al. 2017 (French), https://arxiv.org/abs/1710.07177
    """
    folder = cache_folder("multi30k")
    for language in (source, target):
        check_choice("Multi30k language", language, ("en", "fr", "de"))
    for name, checksum in MULTI30K_SHA256.items():
        if name.split(".")[1] in (source, target):
            _fetch(f"{MULTI30K_URL}/{name.replace('test', 'test_2016_flickr')}", folder / name, checksum)
    return folder


def fetch_shakespeare() -> Path:
    """Returns the text file, after downloading it if the user's cache lacks it."""
    path = cache_folder("shakespeare") / "shakespeare.txt"
    _fetch(SHAKESPEARE_URL, path, SHAKESPEARE_SHA256)
    return path


def _fetch(url: str, path: Path, sha256: str) -> None:
    """Downloads `url` to `path`, unless the right file is already there."""
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return
    _logger.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=20) as response:
            data = response.read(_MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"could not download {url} ({error}); if this machine is offline, copy the corpus to it and pass its "
            "path as --data"
        ) from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise InputError(f"{url} does not have the pinned checksum, so it was not kept; try again")
    write_atomically(path, data)
