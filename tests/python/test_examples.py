import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_server_loop_hits_preempts_and_reads_what_it_stored(device):
    command = [sys.executable, EXAMPLES / "server_loop.py", "--device", device]
    output = subprocess.check_output(command, text=True)
    assert re.fullmatch(r"\d+ steps, [1-9]\d* tokens hit, [1-9]\d* preemptions\n", output)
