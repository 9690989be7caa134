"""Runs the docs' code blocks. docs/contributing.md has the words that can follow a language."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from pages import PAGES, ROOT, tokens_of

LINKED = "$(pkg-config --cflags --libs kvcache) && ./a.out"
# For each language, the file to save a block as, and the command that runs it.
RUNNERS = {
    "python": ("block.py", "python block.py"),
    "sh": ("block.sh", "bash -euo pipefail block.sh"),
    "c": ("block.c", f"cc -std=c11 -pedantic-errors block.c {LINKED}"),
    "cpp": ("block.cc", f"c++ -std=c++20 block.cc {LINKED}"),
    "cmake": (
        "CMakeLists.txt",
        "cp examples/quickstart.cc server.cc && cmake -B out && cmake --build out && out/server",
    ),
}
EXAMPLE_TESTS = [
    "examples/CMakeLists.txt",
    ".ci/consumers",
    ".ci/try-wheel",
    "tests/python/test_examples.py",
    "tests/vllm/test_peers.py",
]


@dataclass
class Block:
    place: str
    language: str
    marks: dict[str, str]
    code: str


def blocks_of(page):
    blocks = []
    for token in tokens_of(page):
        if token.type != "fence":
            continue
        language, *words = shlex.split(token.info) or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        if "continues" in marks:
            blocks[-1].code += token.content
        elif language != "text":
            blocks.append(Block(f"{page.name}:{token.map[0] + 1}", language, marks, token.content))
    return blocks


def check(block, folder, environment):
    assert block.language in RUNNERS, "a block needs a language: text, if it is not code"
    assert block.marks.keys() <= {"excerpt", "run-by", "not-run"}
    if "not-run" in block.marks:
        assert block.marks["not-run"], "not-run needs a reason"
        pytest.skip(block.marks["not-run"])
    elif example := block.marks.get("excerpt"):
        assert block.code in (ROOT / example).read_text()
        assert any(Path(example).name in (ROOT / test).read_text() for test in EXAMPLE_TESTS)
    elif script := block.marks.get("run-by"):
        commands = [line.split() for line in (ROOT / script).read_text().splitlines()]
        for line in block.code.splitlines():
            words = shlex.split(line, comments=True)
            assert any(command[: len(words)] == words for command in commands), line
    else:
        name, command = RUNNERS[block.language]
        (folder / name).write_text(block.code)
        (folder / "examples").symlink_to(ROOT / "examples")
        subprocess.run(command, shell=True, cwd=folder, env=environment, check=True, timeout=600)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """That of a user who has installed the library, the command and the wheel."""
    prefix = tmp_path_factory.mktemp("installed")
    preset = subprocess.check_output([ROOT / "scripts/preset"], text=True).strip()
    build = ROOT / os.environ.get("KVCACHE_BUILD", f"build/{preset}")
    subprocess.run(["cmake", "--install", build, "--prefix", prefix], check=True)
    libraries = next(prefix.rglob("libkvcache.so")).parent
    result = dict(os.environ, PYTHONWARNINGS="error::FutureWarning")  # No deprecated calls.
    for name, folder in [
        ("PATH", Path(sys.executable).parent),
        ("PATH", prefix / "bin"),
        ("CMAKE_PREFIX_PATH", prefix),
        ("LD_LIBRARY_PATH", libraries),
        ("PKG_CONFIG_PATH", libraries / "pkgconfig"),
    ]:
        result[name] = os.pathsep.join(filter(None, [str(folder), result.get(name)]))
    yield result
    shutil.rmtree(prefix)


@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in blocks_of(page)], ids=lambda block: block.place
)
def test_block(block, tmp_path, environment):
    check(block, tmp_path, environment)


@pytest.mark.parametrize(
    "markdown",
    [
        "```python\nx = 1\n```\n```python continues\nassert x == 2\n```",
        "```python\nimport warnings\nwarnings.warn('renamed', FutureWarning)\n```",
        "```sh\nfalse\ntrue\n```",
        "```c\nint main(void) { return 1; }\n```",
        "```\nno language\n```",
        "```sh not-run\ntrue\n```",
        "```sh skip\ntrue\n```",
        "```python excerpt=examples/quickstart.py\nimport something_else\n```",
        "```sh run-by=.ci/run\nscripts/unknown\n```",
    ],
)
def test_a_bad_block_fails(markdown, tmp_path, environment):
    (tmp_path / "page.md").write_text(markdown)
    [block] = blocks_of(tmp_path / "page.md")
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        check(block, tmp_path, environment)
