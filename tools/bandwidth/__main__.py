"""Times bulk stores and dequantizes beside torch.compile and a plain copy, and draws the chart."""

import argparse
import sys
from pathlib import Path

from . import chart
from .results import Results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.bandwidth", description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    measure = steps.add_parser("measure", help="needs a GPU with FP8, and 16 GB of its memory")
    measure.add_argument("output", type=Path, help="the JSON file to write")
    draw = steps.add_parser("draw", help="draws one chart of all the results")
    draw.add_argument("results", type=Path, nargs="+", help="JSON files from one card")
    draw.add_argument("output", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    output, suffix = arguments.output, ".svg" if arguments.step == "draw" else ".json"
    if output.suffix != suffix or not output.parent.is_dir():
        parser.error(f"output: got {output}, needs a {suffix} file in a folder that exists")
    return arguments


def measure(output: Path) -> None:
    # These import PyTorch, which takes seconds and which drawing does without.
    from . import jobs, pytorch, timing

    results, failures = timing.measure([jobs.KVCACHE, pytorch.compiled()])
    results.write(output)
    if failures:
        raise ValueError(f"{output} lacks what failed: {', '.join(failures)}")


def main() -> None:
    arguments = parse_arguments()
    try:
        if arguments.step == "measure":
            measure(arguments.output)
        else:
            results = Results.merge([Results.read(path) for path in arguments.results])
            arguments.output.write_text(chart.draw(results), "utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"bandwidth: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
