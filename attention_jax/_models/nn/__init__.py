"""The `Attention` layer, its settings and its cache."""
