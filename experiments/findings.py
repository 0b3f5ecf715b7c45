"""Writes docs/findings.md from experiments/*/results.json: python -m experiments.findings [--adopt=W]"""

import shutil
from pathlib import Path

from absl import app, flags

from experiments.harness import page
from experiments.harness.launch import launch

_ADOPT = flags.DEFINE_string("adopt", None, "First take over the result files that experiments wrote to this folder.")
_HERE = Path(__file__).parent
RESULTS = {name: _HERE / name / "results.json" for name in ("scaling", "remedies", "bottleneck", "ablations", "maps")}
PAGE = _HERE.parent / "docs" / "findings.md"


def main() -> None:
    if _ADOPT.value:
        if not (found := [path for name in RESULTS if (path := Path(_ADOPT.value, f"{name}.json")).exists()]):
            raise app.UsageError(f"{_ADOPT.value} holds no experiment's results")
        for path in found:
            shutil.copyfile(path, RESULTS[path.stem])
    page.write(page.read_chapters(RESULTS), PAGE)
    print(PAGE)


if __name__ == "__main__":
    launch(main)
