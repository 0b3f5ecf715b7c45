"""Attention maps of one text, and tests of whether the output depends on them."""
