"""Statistics of attention, by row and by head. Entropy is in nats, and an empty row's statistics are 0.

Every statistic by head is computed in three steps. `rows` measures each row, `tally.of` adds the rows up by head, and
`tally.summarize` turns those sums into the statistics.
"""

from attention_jax._core.stats.row_sums import RowStats
from attention_jax._core.stats.spread import concentration, effective_keys, entropy
from attention_jax._core.stats.tally import HeadStats, per_head

__all__ = ["HeadStats", "RowStats", "concentration", "effective_keys", "entropy", "per_head"]
