"""What a compiled program sends between devices."""

import math
import re


def assert_only_sums_cross_devices(compiled, *, fewer_than):
    """No array is gathered or moved, and each that is summed over devices has fewer than so many elements."""
    text = compiled.as_text()
    assert not re.findall(r".* (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    for result in re.findall(r"= (.*) all-reduce(?:-start)?\(", text):
        for shape in re.findall(r"\w\[([\d,]+)\]", result):
            assert math.prod(map(int, shape.split(","))) < fewer_than, result
