import pytest

from attention_jax import training
from attention_jax._lab.training import capacity
from attention_jax.errors import InputError


@pytest.fixture(autouse=True)
def _sixteen_gigabytes(monkeypatch):
    assert capacity.device_bytes() > 2**29
    monkeypatch.setattr(capacity, "device_bytes", lambda: 16 * 10**9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"training__batch_tokens": 10**9},
            r"a step needs at least [\d,.]+ GB, but the device has 16.0 GB; lower training.batch_tokens",
        ),
        ({"model__width": 32768}, r"parameters needs at least [\d,.]+ GB.*model.width \(32768\)"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_written(tiny_config, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        training.train(tiny_config(**change), tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == []


def test_accumulating_makes_room(tiny_config):
    with pytest.raises(InputError, match="accumulate"):
        capacity.check_fits(tiny_config(training__batch_tokens=10**8), 400)
    capacity.check_fits(tiny_config(training__batch_tokens=10**8, training__accumulate=1000), 400)
