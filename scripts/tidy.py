"""Runs clang-tidy on every source file. Usage: tidy.py BUILD_FOLDER...

A file takes its flags from the first build that compiles it. clang does not know nvcc's flags, so
only include paths and definitions are kept. Files that the build compiles as one unit are checked
as one, since most of the time goes on their headers.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def preprocessor_flags(command: str, directory: Path) -> list[str]:
    flags: list[str] = []
    words = iter(shlex.split(command))
    for word in words:
        if word == "--options-file":
            flags += preprocessor_flags((directory / next(words)).read_text(), directory)
        elif word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith("-isystem="):
            flags += word.split("=", 1)
        elif word.startswith(("-I", "-D")):
            flags.append(word)
    return flags


def language_flags(file: Path) -> list[str]:
    if file.suffix == ".c":
        return ["-std=c11"]
    if file.suffix == ".cc":
        # RapidJSON 1.1.0 has a member that clang refuses, and that nothing instantiates.
        return [
            "-std=c++20",
            "-fdelayed-template-parsing",
            "-Wno-delayed-template-parsing-in-cxx20",
        ]
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    return [
        *("-std=c++20", "-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=12.0"),  # Or a newer toolkit gets the old <<<>>> call.
    ]


def run_tidy(file: Path, flags: list[str]) -> str:
    """What clang-tidy has against the file, or nothing."""
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(file), "--"]
    result = subprocess.run(
        [*command, *language_flags(file), *flags], capture_output=True, text=True, check=False
    )
    return "" if result.returncode == 0 else result.stdout or result.stderr


def tidy(files: list[Path], flags: list[str]) -> str:
    if len(files) == 1:
        return run_tidy(files[0], flags)
    # Joined and not included, since some checks look only at the main file. A macro directive ends
    # the run of includes in which readability-duplicate-include looks for twins.
    lines, places = [], []
    for file in files:
        own = ["#undef KVCACHE_NEXT_FILE", *file.read_text().splitlines()]
        lines += own
        places += [f"{file}:{number}" for number in range(len(own))]
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        joined.write("\n".join(lines) + "\n")
        joined.flush()
        folders = [f"-iquote{folder}" for folder in {file.parent for file in files}]
        found = run_tidy(Path(joined.name), flags + folders)
    return re.sub(rf"{re.escape(joined.name)}:(\d+)", lambda at: places[int(at[1]) - 1], found)


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.+)"', unit.read_text())]


def main() -> None:
    listed = subprocess.check_output(
        ["git", "ls-files", "*.c", "*.cc", "*.cu"], cwd=ROOT, text=True
    )
    unchecked = {ROOT / name for name in listed.split()}
    count = len(unchecked)
    units: list[tuple[list[Path], list[str]]] = []
    for build in sys.argv[1:]:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            sources = sources_of(Path(entry["file"]))
            flags = preprocessor_flags(entry["command"], Path(entry["directory"]))
            if ROOT / "kvcache/src/logger.cc" in unchecked.intersection(sources):
                units.append(([ROOT / "tests/consumer/host.cc"], flags))
            if files := [file for file in sources if file in unchecked]:
                units.append((files, flags))
                unchecked.difference_update(files)
    if missing := unchecked - {ROOT / "tests/consumer/host.cc"}:
        sys.exit(f"no build compiles {', '.join(map(str, sorted(missing)))}")

    units.sort(key=lambda unit: -len(unit[0]))  # The longest first, so that the cores end together.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = [found for found in pool.map(lambda unit: tidy(*unit), units) if found]
    print(
        *findings,
        f"clang-tidy: {count} files in {len(units)} units, {len(findings)} not clean",
        sep="\n",
    )
    sys.exit(1 if findings else 0)


if __name__ == "__main__":
    main()
