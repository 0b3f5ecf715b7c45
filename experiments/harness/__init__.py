"""What all scripts share: flags, corpora, sweeps, statistics and figures."""
