"""How each remedy for large logits bears a wrong learning rate."""
