"""Findings as a Markdown page with pictures."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from experiments.harness import plots
from experiments.harness.evidence import Finding
from experiments.harness.table import Row, read_results

_PICTURES = "images/findings"


class Chapter(NamedTuple):
    title: str
    command: str
    method: str
    about: Row
    runs: int
    diverged: int
    findings: Sequence[Finding]


def read_chapters(files: Mapping[str, Path]) -> list[Chapter]:
    """Judges each experiment's result file with its `verdicts` module."""
    chapters = []
    for name, path in files.items():
        verdicts, results = importlib.import_module(f"experiments.{name}.verdicts"), read_results(path)
        diverged = [row["diverged"] for table in results.values() for row in table.rows if "diverged" in row]
        texts = verdicts.TITLE, verdicts.COMMAND, verdicts.METHOD.strip()
        chapters.append(
            Chapter(*texts, results["about"].rows[0], len(diverged), sum(diverged), verdicts.findings(results))
        )
    return chapters


def render(chapters: Sequence[Chapter]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.md.jinja").render(chapters=chapters, pictures=_PICTURES).rstrip() + "\n"


def write(chapters: Sequence[Chapter], path: Path) -> None:
    for finding in (finding for chapter in chapters for finding in chapter.findings):
        plots.save(finding.panels, path.parent / _PICTURES / f"{finding.name}.png")
    path.write_text(render(chapters), encoding="utf-8")
