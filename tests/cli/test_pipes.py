"""Standard input is read as it arrives, and gives the lines that a file would."""

import gzip
import io
import os
import sys
import threading

import pytest

from attention_jax._cli.main import main
from attention_jax._core.io import pipes
from attention_jax.errors import InputError

LINES = ["un été", "", "a\rb\u2028c", "fin"]
TEXT = "\n".join(LINES)


def lines_of(data, encoding=None):
    return [line for lines in pipes.arriving_lines(io.BytesIO(data), "the pipe", encoding) for line in lines]


@pytest.fixture
def short_bursts(monkeypatch):
    monkeypatch.setattr(pipes, "_BURST_BYTES", 5)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode(), None),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (TEXT.encode("utf-16"), None),
        (TEXT.encode("utf-16-be"), "utf-16-be"),
        (TEXT.encode("gb18030"), "gb18030"),
        (gzip.compress(TEXT.encode(), mtime=10), None),
    ],
    ids=["utf-8", "windows", "utf-16", "utf-16-be", "gb18030", "gzip"],
)
def test_lines_are_whole_wherever_a_burst_ends(short_bursts, data, encoding):
    assert lines_of(data, encoding) == LINES


def test_a_bad_byte_is_reported_at_its_line_in_the_whole_stream(short_bursts):
    with pytest.raises(InputError, match="the pipe, line 10: byte 0xe9"):
        lines_of(b"one\n" * 9 + "été\n".encode("cp1252"))


def test_translate_answers_each_line_while_the_pipe_is_open(tiny_run, monkeypatch):
    input_read, input_write = os.pipe()
    output_read, output_write = os.pipe()
    answers = []

    def converse():
        with open(input_write, "w") as questions, open(output_read, encoding="utf-8") as replies:
            for line in ("the dog sees a cat .", ""):
                print(line, file=questions, flush=True)
                # If no reply comes, closing the pipe lets the command end, so that the test fails and does not hang.
                timer = threading.Timer(120, questions.close)
                timer.start()
                answers.append(replies.readline())
                timer.cancel()

    user = threading.Thread(target=converse)
    user.start()
    with open(input_read) as stdin, open(output_write, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        assert main(["translate", f"--model={tiny_run}", "--max_tokens=4"]) == 0
    user.join()
    assert len(answers) == 2
    assert answers[0].endswith("\n")
    assert answers[1] == "\n"
