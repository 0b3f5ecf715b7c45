"""The names under which parameters are stored."""

from typing import Any

import jax


def named_leaves(tree: Any) -> dict[str, Any]:
    """Names such as "encoder.blocks.0.mlp.up.kernel", which do not depend on how Flax wraps a parameter."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
