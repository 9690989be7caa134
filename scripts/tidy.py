"""Runs clang-tidy on every source file. Usage: tidy.py BUILD_FOLDER...

A file takes its flags from the first build that compiles it. clang does not know nvcc's flags, so
only include paths and definitions are kept.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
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
        return ["-std=c++20"]
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    return [
        *("-std=c++20", "-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=12.0"),  # Or a newer toolkit gets the old <<<>>> call.
    ]


def tidy(file: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(file), "--", *language_flags(file), *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    flags: dict[Path, list[str]] = {}
    for build in sys.argv[1:]:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            found = preprocessor_flags(entry["command"], Path(entry["directory"]))
            flags.setdefault(Path(entry["file"]), found)
    flags[ROOT / "tests/consumer/host.cc"] = flags[ROOT / "kvcache/src/logger.cc"]

    listed = subprocess.check_output(
        ["git", "ls-files", "*.c", "*.cc", "*.cu"], cwd=ROOT, text=True
    )
    files = [ROOT / name for name in listed.split()]
    if missing := [str(file) for file in files if file not in flags]:
        sys.exit(f"no build compiles {', '.join(missing)}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(lambda file: tidy(file, flags[file]), files))
    print(f"clang-tidy: {sum(clean)} of {len(files)} files are clean")
    sys.exit(0 if all(clean) else 1)


if __name__ == "__main__":
    main()
