"""What tools/quality refuses before it loads a model."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/quality"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.txt"], "missing.txt"),
        (["latin1.txt"], "latin1.txt: needs UTF-8"),
        (["text.txt", "fp9"], "got format 'fp9'"),
        (["text.txt", "fp8+spin"], "got step 'spin'"),
        (["text.txt", "fp8+first"], "got step 'first'"),
        (["text.txt", "nvfp4+quick+search"], "got quick and search"),
        (["text.txt", "--recall", "--window=100"], "needs 1024 with --recall"),
        (["text.txt", "--window=1"], "--window: got 1"),
        (["text.txt", "--results=text.txt"], "--results: got text.txt"),
        (["text.txt", "--results=missing/scores.json"], "--results: got missing"),
        (["text.txt", "--plot=plot.txt"], "--plot: got plot.txt"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(tmp_path, arguments, words):
    (tmp_path / "text.txt").write_text("Some words.")
    (tmp_path / "latin1.txt").write_bytes(b"caf\xe9")
    command = [sys.executable, SCRIPT, *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert (tmp_path / "text.txt").read_text() == "Some words."
