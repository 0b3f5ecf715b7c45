import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_jax._models.decoding.sampling import Sampler, draw

# Not in order, and with logits of both signs.
LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32)) + 1.5


@jax.jit
def draw_many(sampler, logits):
    return jax.vmap(draw, (None, None, 0))(sampler, logits, jnp.arange(20_000))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [10, 40, 5, 30, 15]),
        (0.5, None, 1, [100, 1600, 25, 900, 225]),
        (0, None, 1, [0, 1, 0, 0, 0]),
        (1, 2, 1, [0, 40, 0, 30, 0]),
        (1, 10**12, 1, [10, 40, 5, 30, 15]),
        (1e99, 3, 1, [0, 1, 0, 1, 1]),
        (1, None, 0.75, [0, 40, 0, 30, 15]),
        (1, None, 1e-99, [0, 1, 0, 0, 0]),
        # Top-p comes after the temperature and after top-k, each of which lifts the likeliest two over 0.75.
        (0.5, None, 0.75, [0, 1600, 0, 900, 0]),
        (1, 3, 0.75, [0, 40, 0, 30, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(temperature, top_k, top_p, weights):
    tokens = draw_many(Sampler.checked(0, temperature, top_k, top_p), LOGITS)
    shares = np.bincount(tokens, minlength=5) / len(tokens)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    # This is four standard deviations.
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.014)
