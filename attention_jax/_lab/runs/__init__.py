"""What a run stores: its record, checkpoints and metrics, and how older formats are read."""
