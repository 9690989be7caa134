"""Runs the `kvcache` command, which is a native program inside the package."""

import os
import sys
from pathlib import Path

from kvcache import _core


def main() -> None:
    program = Path(_core.__file__).with_name("kvcache-command")
    os.execv(program, ["kvcache", *sys.argv[1:]])


if __name__ == "__main__":
    main()
