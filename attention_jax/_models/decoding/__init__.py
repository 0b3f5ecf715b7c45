"""Beam search, sampling and scoring, and the classes that `load` returns."""
