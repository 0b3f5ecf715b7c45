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
    """One experiment's part of the page. `about` has its machine and its time, and `runs` and `diverged` are counts."""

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
        verdicts = importlib.import_module(f"experiments.{name}.verdicts")
        results = read_results(path)
        diverged = [row["diverged"] for table in results.values() for row in table.rows if "diverged" in row]
        chapter = Chapter(
            title=verdicts.TITLE,
            command=verdicts.COMMAND,
            method=verdicts.METHOD.strip(),
            about=results["about"].rows[0],
            runs=len(diverged),
            diverged=sum(diverged),
            findings=verdicts.findings(results),
        )
        chapters.append(chapter)
    return chapters


def render(chapters: Sequence[Chapter]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.md.jinja").render(chapters=chapters, pictures=_PICTURES).rstrip() + "\n"


def write(chapters: Sequence[Chapter], path: Path) -> None:
    """Writes the page, and its pictures in images/findings beside it."""
    for chapter in chapters:
        for finding in chapter.findings:
            plots.save(finding.panels, path.parent / _PICTURES / f"{finding.name}.png")
    path.write_text(render(chapters), encoding="utf-8")
