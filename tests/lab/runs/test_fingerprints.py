"""Code that behaves differently gets another digest, and the same code the same one."""

import pytest

from attention_jax._lab.runs.fingerprints import of_code
from tests.commands import finish, start

HEAD = "import functools, jax, jax.numpy as jnp\nfrom flax import nnx\nfrom attention_jax import scorers\n"
# Each is a program that defines f, and two texts for the place that is marked with @@.
CHANGES = [
    ("f = lambda q, k: @@ * scorers.dot(q, k)", "2", "3"),
    ("f = lambda q, k: scorers.@@(q, k)", "dot", "cosine"),
    ("GAIN = @@\ndef f(q, k): return GAIN * q", "2", "2.5"),
    ("def f(q, k, gain=@@): return gain * q", "2", "3"),
    ("def make(gain): return lambda q, k: gain * q\nf = make(@@)", "2", "3"),
    ("def helper(x): return x @@ 1\ndef f(q, k): return [helper(x) for x in q]", "+", "-"),
    ("@jax.jit\ndef helper(x): return x @@ 1\ndef f(q, k): return helper(q)", "+", "-"),
    ("@jax.custom_vjp\ndef f(q): return q\nf.defvjp(lambda q: (q, None), lambda _, g: (@@ * g,))", "1", "2"),
    ("f = functools.partial(scorers.general, kernel=jnp.eye(@@))", "2", "3"),
    ("f = scorers.pairwise(lambda q, k: q @@ k)", "+", "-"),
    ("f = scorers.soft_capped(scorers.dot, cap=@@)", "5.0", "6.0"),
    ("KEY = jax.random.key(@@)\ndef f(q, k): return KEY", "0", "1"),
    ("class f(nnx.Module):\n size = @@\n def __call__(self, q, k): return super().__call__(self.size)", "2", "3"),
    ("class A(nnx.Module):\n def __init__(self): self.x = @@\nclass f(A): pass", "2", "3"),
    ("class A:\n def __init__(self, x): self.x = x\n def __call__(self): return self.x\nf = A(@@)", "2", "3"),
    ("def f(n): return f(n - 1) if n in {'a', 'b', @@} else 0", "2", "3"),
]


def digest(program):
    names = {"__name__": "ideas"}
    exec(HEAD + program, names)
    return of_code(names["f"])


@pytest.mark.parametrize(("program", "one", "other"), CHANGES)
def test_a_change_shows_but_a_comment_does_not(program, one, other):
    first = digest(program.replace("@@", one))
    assert first != digest(program.replace("@@", other))
    assert first == digest("# A comment.\n\n" + program.replace("@@", one))


def test_another_process_gives_the_same_digests():
    programs = [program.replace("@@", one) for program, one, _ in CHANGES]
    script = [
        "from attention_jax._lab.runs.fingerprints import of_code",
        f"for program in {programs!r}:",
        f"    exec({HEAD!r} + program, names := dict(__name__='ideas'))",
        "    print(of_code(names['f']))",
    ]
    # This process cannot be one of the two, since the tests wrap our functions in checks of their shapes.
    first, second = (finish(start(program=("-c", "\n".join(script)))).split() for _ in range(2))
    assert first == second
    assert len(set(first)) == len(programs)
