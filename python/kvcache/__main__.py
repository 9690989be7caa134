"""Runs the `kvcache` command, which is a native program inside the package.

The `calibrate` subcommand runs a model, so it alone is written in Python.
"""

import os
import sys
from pathlib import Path

from kvcache import _calibrate_command, _core


def main() -> None:
    """Runs `calibrate` here, or replaces this process with the native command."""
    words = sys.argv[1:]
    if [word for word in words if word != "--json"][:1] == ["calibrate"]:
        words.remove("calibrate")
        sys.exit(_calibrate_command.main(words))
    program = Path(_core.__file__).with_name("kvcache-command")
    os.execv(program, ["kvcache", *words])


if __name__ == "__main__":
    main()
