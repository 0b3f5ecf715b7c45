"""Where the package is, and which of its modules are public."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def public_modules():
    paths = (path for path in ROOT.glob("attention_jax/**/*.py") if "\n__all__" in path.read_text(encoding="utf-8"))
    return sorted(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths)
