"""Checks the rules of docs/architecture.md that a compiler cannot."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODULES = ("base", "quant", "allocator", "kvcache")
SEARCHED = [f"{module}/{part}" for module in MODULES for part in ("include", "src")]
PUBLIC = [f"{module}/include" for module in MODULES]
# quant's internal interface, which is the CMake target kvcache_rows.
ROWS = ["quant/src/rows", "quant/src/dense/locator.h", "quant/src/dense/planes.h"]
# What the library and the command each link a copy of.
READERS = ["kvcache/src/arrays", "kvcache/src/model/json.h", "kvcache/src/model/file_kind.h"]
# The headers that each folder may include, beyond its own.
ALLOWED = {
    "base": [],
    "quant": ["base"],
    "allocator": ["base/src/errors.h"],
    "kvcache": ["base", *PUBLIC, *ROWS],
    "tools": [*PUBLIC, "base/src/errors.h", *READERS],
    "python": PUBLIC,
}


def includes(file: Path) -> Iterator[tuple[str, Path | None]]:
    """Each name that a file includes, and the project's header by that name if there is one."""
    module = file.relative_to(ROOT).parts[0]
    folders = [
        file.parent,
        ROOT / module,
        ROOT / module / "src",
        ROOT / "tests",
        *(ROOT / f for f in SEARCHED),
    ]
    for name in re.findall(r'^#include [<"](.+)[>"]', file.read_text(), re.MULTILINE):
        yield name, next((folder / name for folder in folders if (folder / name).is_file()), None)


def all_includes(file: Path, seen: set[Path]) -> Iterator[str]:
    for name, header in includes(file):
        yield name
        if header is not None and header not in seen:
            seen.add(header)
            yield from all_includes(header, seen)


def problems() -> Iterator[str]:
    for module, allowed in ALLOWED.items():
        for file in (ROOT / module).rglob("*"):
            if file.suffix not in (".h", ".cc", ".cu", ".cuh"):
                continue
            for name, header in includes(file):
                if header and not any(header.is_relative_to(ROOT / f) for f in (module, *allowed)):
                    yield f"{file}: {module}/ may not include {name}"
                if module == "allocator" and "cuda" in name:
                    yield f"{file}: the allocator may not include {name}"
            if file.suffix == ".cu" or file.parent.name == "device":
                for name in all_includes(file, set()):
                    if name.startswith(("absl/", "spdlog/")):
                        yield f"{file}: {name} reaches device code"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
