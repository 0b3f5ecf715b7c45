"""The code of `attention_jax.normalizers`, a file to each family."""
