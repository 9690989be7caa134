"""Holds the checkout's headers and the installed kvcache package to the record in surface/."""

import argparse
import shlex
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # To be run as a folder.

import kvcache
from surface import command, names, native, package, record

ROOT = Path(__file__).resolve().parents[2]
INCLUDES = [ROOT / module / "include" for module in ("base", "quant", "allocator", "kvcache")]
PRIVATE_HEADERS = ["c/*", "codec/*", "allocator/api.h", "allocator/hit_rule.h", "quant/macros.h"]
KEEPS: dict[str, record.Keeps] = {"cpp": native.keeps, "python": package.keeps}
ON_CPU = ["--device", "cpu"]
JSON_RUNS = [
    ["bench", "allocator.bytes_per_page", *ON_CPU],
    ["demo", *ON_CPU],
    ["eval", str(ROOT / "tools/data/sample_keys.npy"), *ON_CPU],
    ["layout", "fp8"],
    ["plan", "llama-3-8b", "--memory", "60GiB"],
    ["replay", str(ROOT / "tests/tools/trace.jsonl"), "--pages", "64", *ON_CPU],
]


def headers() -> Iterator[str]:
    for folder in INCLUDES:
        for file in folder.rglob("*.h"):
            if not any(map(file.match, PRIVATE_HEADERS)):
                yield f"<{file.relative_to(folder)}>: header"


def read_surface() -> dict[str, set[str]]:
    installed = Path(kvcache.__file__).parent
    program = installed / "kvcache-command"
    symbols = native.exported_symbols(installed / "libkvcache.so")
    flags = [f"-I{folder}" for folder in INCLUDES]
    flags += shlex.split(native.output_of("pkg-config", "--cflags", "absl_statusor"))
    public = ROOT / "kvcache/include/kvcache"
    keys = chain.from_iterable(command.read_json(program, run) for run in JSON_RUNS)
    return {
        "c": set(native.read_c(public / "c_api.h", flags, symbols)),
        "cpp": {*native.read_cpp(public / "kvcache.h", flags, symbols), *headers()},
        "python": set(package.read(installed)),
        "command": {*command.read_help(program), *keys},
        "names": set(names.read()),
    }


def check(
    folder: Path, surface: Mapping[str, set[str]], *, update: bool, allow_breaks: bool
) -> str | None:
    """Prints every difference, and returns why the check fails, if it does."""
    broken = added = 0
    for part, found in surface.items():
        file = folder / f"{part}.txt"
        difference = record.compare(record.load(file), found, KEEPS.get(part))
        for label, lines in zip(("BROKEN", "extended", "new"), difference, strict=True):
            for line in lines:
                print(f"{file.name}: {label}: {line}")
        broken += len(difference.broken)
        added += bool(difference.added or difference.extended)
    if broken and not allow_breaks:
        return f"{broken} recorded lines no longer hold. Programs rely on them: put them back."
    if update:
        for part, found in surface.items():
            record.save(folder / f"{part}.txt", found)
    elif added:
        return "The surface has grown. To promise that too, run this again with --update."
    print(f"The record's {sum(map(len, surface.values()))} lines hold.")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/surface", description=__doc__)
    parser.add_argument("--update", action="store_true", help="record compatible additions")
    parser.add_argument(
        "--allow-breaks",
        action="store_true",
        help="with --update, also drop broken lines: only for what was never released",
    )
    options = parser.parse_args()
    if options.allow_breaks and not options.update:
        parser.error("--allow-breaks needs --update")
    sys.exit(check(ROOT / "surface", read_surface(), **vars(options)))


if __name__ == "__main__":
    main()
