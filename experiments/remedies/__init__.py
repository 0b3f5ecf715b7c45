"""How well each remedy for large logits tolerates a wrong learning rate."""
