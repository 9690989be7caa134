"""The command's subcommands and arguments, from its help, and the keys of its JSON."""

import json
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from surface.record import requirements

# CLI11 puts descriptions in column 30, and lays out the rest differently in each release.
_ENTRY = re.compile(r" {2,12}(?P<names>[\w-]+(?:, *[\w-]+)*)(?: (?P<value>\S+(?: \S+)*))?")
_DEFAULT = re.compile(r"=(\S+)| \[(\S+)\]")


def read_help(program: Path, *subcommand: str) -> Iterator[str]:
    name = " ".join(["kvcache", *subcommand])
    section, required, position = "", [], 0
    for line in _run(program, [*subcommand, "--help"]).splitlines():
        if line.endswith(":") and not line.startswith(" "):
            section = line[:-1].lower()
        elif section and (entry := _ENTRY.match(line)):
            names, value = re.split(r", *", entry["names"]), entry["value"] or ""
            if section == "subcommands":
                yield from read_help(program, *subcommand, names[0])
                continue
            if section == "positionals":
                position += 1
                names = [f"argument{position}"]
            if "REQUIRED" in value:
                required.append(max(names, key=len))
            for spelling in names:
                yield f"{name} {spelling}: {'takes a value' if value else 'flag'}"
                if default := _DEFAULT.search(value):
                    yield f"{name} {spelling}: defaults to {default[1] or default[2]}"
    yield requirements(name, required)


def read_json(program: Path, arguments: Sequence[str]) -> set[str]:
    result = json.loads(_run(program, [*arguments, "--json"]))
    return {f"kvcache {arguments[0]} --json: prints {key}" for key in _keys(result, "")}


def _keys(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


def _run(program: Path, arguments: Sequence[str]) -> str:
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"kvcache {' '.join(arguments)} failed: {result.stderr}")
    return result.stdout
