import jax
import pytest


@pytest.fixture
def as_users_have_it():
    """Other people's models promote ranks. A probe that warns of one that it should read has failed."""
    with jax.numpy_rank_promotion("allow"):
        yield
