import collections
import contextlib
import gc
import importlib.metadata
import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

# With this set, XLA's flags, the precision and rank promotion are left as users have them. .ci/run makes such a pass.
DEFAULT_FLAGS = bool(os.environ.get("TEST_DEFAULT_FLAGS"))
# Most of the suite's time is compilation of programs that run once.
# The second flag asks a GPU to repeat its results exactly, which the tests of resuming need.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_gpu_deterministic_ops=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # Its older code generator compiles twice as fast. Later versions abort on this flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
if not DEFAULT_FLAGS:
    os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# By default the first worker would take three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from tests import shapes

shapes.enforce()

import jax
import pytest

from attention_jax import training
from attention_jax._kernels import dispatch
from tests import rounding

if not DEFAULT_FLAGS:
    jax.config.update("jax_numpy_rank_promotion", "raise")
    # So that the same tolerances serve on an accelerator. The `products` fixture turns this off.
    jax.config.update("jax_default_matmul_precision", "highest")

# A shell ignores Ctrl-C in a job that it starts in the background, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

TINY = {"data.task_pairs": 300, "data.vocab_size": 400, "training.batch_tokens": 128}
# A prime, so that the sample of a grid of cases is seldom one of its columns.
QUICK_CASE_EVERY = 7


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks cases as long before `-m` chooses among them."""
    counters = collections.defaultdict(itertools.count)
    for item in items:
        if item.get_closest_marker("mostly_long") and next(counters[item.function]) % QUICK_CASE_EVERY:
            item.add_marker("long")


def pytest_sessionfinish():
    """Freeing thousands of compiled programs takes so long that xdist would interrupt the worker, with a traceback."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One compilation cache for all workers and subprocesses, and nothing written to the user's own."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(root / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[rounding.own_mode()] if DEFAULT_FLAGS else rounding.MANTISSA_BITS)
def products(request):
    """Runs a test with exact products, and at a GPU's and a TPU's default precision. Gives their relative error."""
    with contextlib.nullcontext() if DEFAULT_FLAGS else rounding.products(request.param):
        yield 2.0 ** -(rounding.MANTISSA_BITS[request.param] + 1)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blockwise by default, in several tiles, and in blocks of 16."""
    monkeypatch.setattr(dispatch, "_limits", lambda: {"most_dense_logits": 0, "side": 16, "elements": 512})
    monkeypatch.setattr(dispatch, "_SHORT", 0)


@pytest.fixture(scope="session")
def tiny_config():
    """Six steps with dropout, a checkpoint after the third, and an epoch that ends after the sixth."""
    base = TINY | {"training.steps": 6, "training.log_every": 2, "training.checkpoint_every": 3}
    return lambda **changes: training.load_config(
        "transformer_tiny", base | {key.replace("__", "."): value for key, value in changes.items()}
    )


@pytest.fixture(scope="session")
def tiny_run(tiny_config, tmp_path_factory):
    """A finished run, not to be changed."""
    workdir = tmp_path_factory.mktemp("tiny_run")
    training.train(tiny_config(), workdir)
    return workdir


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture(scope="session")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def open_page(browser):
    """Opens a file, and fails the test if the page raises, opens a dialog or asks for anything else."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.route("http*://**", lambda route: (problems.append(route.request.url), route.abort()))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert not problems


@pytest.fixture(scope="session")
def firefox(tmp_path_factory):
    """Debian's Firefox, as narrow as it can be. Playwright drives only its own build, so Marionette drives it."""
    marionette = pytest.importorskip("marionette_driver.marionette")
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs firefox on the PATH")
    profile = tmp_path_factory.mktemp("firefox")
    (profile / "user.js").write_text('user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);\n')
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "MarionetteActivePort"
            deadline = time.monotonic() + 120
            while not (port.exists() and port.read_text()) and time.monotonic() < deadline:
                time.sleep(0.1)
            client = marionette.Marionette("127.0.0.1", port=int(port.read_text()))
            client.start_session()
            client.set_window_rect(width=480, height=800)
            yield client
            client.delete_session()
        finally:
            process.terminate()
