"""A run's settings: their dataclasses, the presets, and how they are merged. `attention_jax.training` exports them."""
