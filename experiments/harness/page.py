"""Findings as Markdown with pictures: a page for each experiment, and a summary of them all."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from experiments.harness import plots
from experiments.harness.evidence import VERDICTS, Claim
from experiments.harness.result_files import read_results
from experiments.harness.table import Results

_PICTURES = "images/findings"


class Chapter(NamedTuple):
    """One experiment's page. `provenance` is what its result file says of how it was made."""

    name: str
    title: str
    command: str
    summary: str
    method: str
    provenance: str
    findings: Sequence[Claim]


def read_chapter(name: str, path: Path) -> Chapter:
    """Judges an experiment's result file with its `verdicts` module."""
    verdicts = importlib.import_module(f"experiments.{name}.verdicts")
    results = read_results(path)
    return Chapter(
        name=name,
        title=verdicts.TITLE,
        command=verdicts.COMMAND,
        summary=" ".join(verdicts.SUMMARY.split()),
        method=verdicts.METHOD.strip(),
        provenance=_cost(results) + _tuning(results),
        findings=verdicts.findings(results),
    )


def render_docs(chapters: Sequence[Chapter]) -> dict[str, str]:
    """Returns the text of each page, by its path in docs/."""
    pages = {
        f"findings/{x.name}.md": _render("topic", chapter=x, pictures=f"../{_PICTURES}", docs=True) for x in chapters
    }
    return {"findings.md": _render("summary", chapters=chapters, verdicts=VERDICTS)} | pages


def write_docs(chapters: Sequence[Chapter], docs: Path) -> None:
    for chapter in chapters:
        _draw(chapter, docs)
    (docs / "findings").mkdir(exist_ok=True)
    for name, text in render_docs(chapters).items():
        (docs / name).write_text(text, encoding="utf-8")


def write_alone(chapter: Chapter, folder: Path) -> Path:
    """Writes one experiment's page and its pictures outside the docs, and returns the page's path."""
    _draw(chapter, folder)
    path = folder / f"{chapter.name}.md"
    path.write_text(_render("topic", chapter=chapter, pictures=_PICTURES, docs=False), encoding="utf-8")
    return path


def _render(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(f"{template}.md.jinja").render(**values).rstrip() + "\n"


def _draw(chapter: Chapter, folder: Path) -> None:
    for finding in chapter.findings:
        plots.save(finding.panels, folder / _PICTURES / f"{finding.name}.png")


def _cost(results: Results) -> str:
    about = results["about"].rows
    diverged = [row["diverged"] for table in results.values() for row in table.rows if "diverged" in row]
    machines = dict.fromkeys(
        f"{row['cores']} CPU core{'s' * (row['cores'] > 1)}, {'' if row['device'] == 'cpu' else row['device'] + ', '}"
        f"jax {row['jax']}"
        for row in about
    )
    minutes = [row["minutes"] for row in about]
    amount = f"{'over ' * (None in minutes)}{sum(filter(None, minutes)):.0f} minutes ({'; '.join(machines)})"
    return f"It reports {len(diverged)} trained models, of which {sum(diverged)} diverged, and took {amount}."


def _tuning(results: Results) -> str:
    """Says how often the search for a rate gave up before it had a worse one on each side."""
    tuned = [row for table in results.values() for row in table.rows if "rates_tried" in row]
    at_edge = sum(row["rate"] not in row["rates_tried"][1:-1] for row in tuned)
    return f" For {at_edge} of them, the best rate was still at the edge of the grid." if at_edge else ""
