"""The lab part: config, data, training, stored runs, sweeps, studies, and a loaded model run over text."""
