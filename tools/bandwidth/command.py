"""The command line of a tool that measures on a GPU, and draws what it measured."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from .results import Results


def _parse_arguments(name: str, description: str, needs: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m tools.{name}", description=description)
    steps = parser.add_subparsers(dest="step", required=True)
    measure = steps.add_parser("measure", help=needs)
    measure.add_argument("output", type=Path, help="the JSON file to write")
    draw = steps.add_parser("draw", help="draws one chart of all the results")
    draw.add_argument("results", type=Path, nargs="+", help="JSON files from one card")
    draw.add_argument("output", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    output, suffix = arguments.output, ".svg" if arguments.step == "draw" else ".json"
    if output.suffix != suffix or not output.parent.is_dir():
        parser.error(f"output: got {output}, needs a {suffix} file in a folder that exists")
    return arguments


def run(
    name: str,
    description: str,
    needs: str,
    measure: Callable[[Path], None],
    draw: Callable[[Results], str],
) -> None:
    arguments = _parse_arguments(name, description, needs)
    try:
        if arguments.step == "measure":
            measure(arguments.output)
        else:
            results = Results.merge([Results.read(path) for path in arguments.results])
            arguments.output.write_text(draw(results), "utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
