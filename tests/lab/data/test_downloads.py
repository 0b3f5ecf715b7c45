import functools
import gzip
import hashlib
import http.server
import threading

import pytest

from attention_jax._lab.data import downloads
from attention_jax._lab.data.corpus import load_corpus
from attention_jax._lab.data.texts import load_texts
from attention_jax.data import DataConfig
from attention_jax.errors import InputError

CONFIG = DataConfig("multi30k", "en", "fr")
PLAYS = b"To be,\nor not to be\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local stand-in for the corpora's host."""
    checksums = {}
    for name in downloads.MULTI30K_SHA256:
        content = gzip.compress(f"{name}\n".encode())
        (tmp_path / name.replace("test", "test_2016_flickr")).write_bytes(content)
        checksums[name] = hashlib.sha256(content).hexdigest()
    (tmp_path / "input.txt").write_bytes(PLAYS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(downloads, "MULTI30K_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(downloads, "MULTI30K_SHA256", checksums)
        monkeypatch.setattr(downloads, "SHAKESPEARE_URL", f"http://127.0.0.1:{server.server_port}/input.txt")
        monkeypatch.setattr(downloads, "SHAKESPEARE_SHA256", hashlib.sha256(PLAYS).hexdigest())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def go_offline(server):
    server.shutdown()
    server.server_close()


def test_it_is_downloaded_once(server):
    first = load_corpus(CONFIG)
    go_offline(server)
    assert load_corpus(CONFIG) == first
    assert (first.train.sources, first.validation.targets) == (["train.en.gz"], ["val.fr.gz"])


def test_a_wrong_checksum_is_refused_and_not_kept(server, tmp_path):
    (tmp_path / "train.fr.gz").write_bytes(gzip.compress(b"other\n"))
    with pytest.raises(InputError, match=r"train\.fr\.gz does not have the pinned checksum"):
        load_corpus(CONFIG)
    assert not list((tmp_path / "cache").rglob("*train.fr*"))


def test_offline_says_what_to_do(server):
    go_offline(server)
    with pytest.raises(InputError, match=r"offline.*--data"):
        load_corpus(CONFIG)


def test_shakespeare_is_downloaded_once_and_its_last_tenth_is_held_out(server):
    first = load_texts(DataConfig("shakespeare"))
    go_offline(server)
    assert load_texts(DataConfig("shakespeare")) == first
    assert (first.train, first.validation) == (["To be,\nor not to b"], ["e\n"])


def test_a_damaged_copy_of_shakespeare_is_replaced_but_only_by_the_pinned_text(server, tmp_path):
    copy = downloads.fetch_shakespeare()
    copy.write_bytes(PLAYS[:5])
    assert downloads.fetch_shakespeare().read_bytes() == PLAYS
    copy.unlink()
    (tmp_path / "input.txt").write_bytes(b"other")
    with pytest.raises(InputError, match=r"input\.txt does not have the pinned checksum"):
        load_texts(DataConfig("shakespeare"))
    assert not copy.exists()


def test_one_language_of_multi30k_is_a_text(server):
    texts = load_texts(DataConfig("multi30k", "de"))
    assert (texts.train, texts.validation) == (["train.de.gz\n"], ["val.de.gz\n"])
