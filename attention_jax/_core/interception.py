"""The one way to reach this library's attention from outside: a handler that gets each call in its place."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax

from attention_jax._core.call import AttentionCall, CallResult

# It may look at the call, change it, or compute something else. `dispatch.run` gives the call's own result.
Handler: TypeAlias = Callable[[AttentionCall], CallResult]

# `with handling(handler):` sets the handler. JAX keys its caches by it, so a trace that was made for one handler is
# never reused for another, or without it.
handling = jax.make_user_context(None)


class AttentionLayer:
    """A module that makes calls. `intercept` gives it its path, which it passes on as `Caller.site`."""

    site: str | None
    width: int
    head_dim: int


def interceptable(function: Handler) -> Handler:
    """Gives the call to the present handler, if there is one. The calls that a handler makes are left alone."""

    @functools.wraps(function)
    def run(call: AttentionCall) -> CallResult:
        handler = handling.value or function
        with handling(None):
            return handler(call)

    return run
