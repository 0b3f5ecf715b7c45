"""The names of scorers and normalizers: the built-in ones, and those that users register."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from attention_jax import normalizers
from attention_jax.errors import InputError, unknown

Part = TypeVar("Part", bound=Callable[..., Any])

DOT_SCORERS = ("scaled_dot", "dot", "mup_dot")
SCORERS = (*DOT_SCORERS, "general", "additive", "cosine")
NORMALIZERS: dict[str, Callable] = {
    "none" if name == "identity" else name: getattr(normalizers, name)
    for name in normalizers.__all__
    if name not in ("local", "with_dropout")
}
BUILT_IN: dict[str, Iterable[str]] = {"scorer": SCORERS, "normalizer": NORMALIZERS}
# Each kind's functions and module classes, by name.
REGISTERED: dict[str, dict[str, Callable]] = {"scorer": {}, "normalizer": {}}


def register_scorer(name: str) -> Callable[[Part], Part]:
    """Returns a decorator that makes a function or an `nnx.Module` class a value of `model.attention.scorer`.

    A class is built for each layer, as `Class(num_heads=N, head_dim=H, rngs=rngs)`, and its parameters train. Either is
    called with a query [B,T,N,H] and a key [B,S,N,H], and returns logits [B,N,T,S]. Grouped keys come repeated.
    Each logit must depend only on its own query and key: the trainer refuses a scorer that mixes tokens.

    Args:
        name: What configs and work directories call it. Registering a name again replaces it.

    Returns:
        The decorator, which returns its argument unchanged.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attention_jax import nn, scorers
        >>> @nn.register_scorer("diagonal")
        ... class Diagonal(nnx.Module):
        ...     def __init__(self, *, num_heads, head_dim, rngs):
        ...         self.gain = nnx.Param(jnp.ones(head_dim))
        ...
        ...     def __call__(self, query, key):
        ...         return scorers.scaled_dot(query * self.gain[None, None, None], key)
        >>> layer = nn.Attention(nn.AttentionSpec("diagonal"), width=8, num_heads=2, rngs=nnx.Rngs(0))
        >>> layer.scoring.scorer.gain.shape
        (4,)
    """
    return _decorator("scorer", name)


def register_normalizer(name: str) -> Callable[[Part], Part]:
    """Returns a decorator that makes a function or an `nnx.Module` class a value of `model.attention.normalizer`.

    A class is built as in `register_scorer`. Either is called with logits [B,N,T,S] and a mask, which is None or True
    where a key may be seen. It returns weights of the logits' shape, which must be 0 at the hidden keys.

    Args:
        name: What configs and work directories call it. Registering a name again replaces it.

    Returns:
        The decorator, which returns its argument unchanged.
    """
    return _decorator("normalizer", name)


def users_own(kind: str, setting: str | Callable) -> Callable | None:
    """Returns the function or class that a spec's "scorer" or "normalizer" stands for, or None if it is built in."""
    if callable(setting):
        return setting
    if setting in BUILT_IN[kind]:
        return None
    if setting not in REGISTERED[kind]:
        error = unknown(kind, setting, [*BUILT_IN[kind], *REGISTERED[kind]])
        raise InputError(f"{error}; one of your own needs --import=FILE.py, the file that registers it")
    return REGISTERED[kind][setting]


def is_known(kind: str, name: str) -> bool:
    return name in BUILT_IN[kind] or name in REGISTERED[kind]


def _decorator(kind: str, name: str) -> Callable[[Part], Part]:
    if not isinstance(name, str):
        raise InputError(f'register_{kind} takes a name, as in @register_{kind}("mine")')
    if not name.replace("-", "_").isidentifier():
        raise InputError(f"a {kind}'s name may have only letters, digits, _ and -, but got {name!r}")
    if name in BUILT_IN[kind]:
        raise InputError(f"{name!r} is a built-in {kind}; register yours under another name")

    def register(part: Part) -> Part:
        if not callable(part):
            raise InputError(f"the {kind} {name!r} must be a function or an nnx.Module class, but is {part!r:.60}")
        REGISTERED[kind][name] = part
        return part

    return register
