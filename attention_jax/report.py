"""Pages and figures. Each page is one HTML file that works offline."""

from attention_jax._cli.report.probe import write_probe_report
from attention_jax._cli.report.scaling import write_scaling_report
from attention_jax._cli.report.sweep import write_sweep_report
from attention_jax._cli.report.viewer import Viewer

__all__ = ["Viewer", "write_probe_report", "write_scaling_report", "write_sweep_report"]
