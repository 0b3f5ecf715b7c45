"""Statistics of attention, by row and by head. Entropy is in nats, and an empty row's statistics are 0.

Every statistic takes one path. `rows` measures each row, `tally` adds the rows up by head, and summarizes the sums.
"""

from attention_jax.stats.row_sums import RowStats
from attention_jax.stats.spread import concentration, effective_keys, entropy
from attention_jax.stats.tally import HeadStats, per_head

__all__ = ["HeadStats", "RowStats", "concentration", "effective_keys", "entropy", "per_head"]
