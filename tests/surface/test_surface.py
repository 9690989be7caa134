"""Edits a small API in each language, and sees what the surface check makes of it."""

import subprocess

import pytest

from surface import command, native, package, record
from surface.__main__ import check

C = """
#include <stddef.h>
enum { KVCACHE_A, KVCACHE_B };
typedef struct { size_t size; int x; double y; int z; } kvcache_spec;
typedef struct { int first; } kvcache_item;
int kvcache_run(const kvcache_spec* spec, int n);
"""
CPP = """
namespace kvcache {
namespace internal { inline int Helper() { return 0; } }
enum class Kind { kA, kB };
struct Spec { int dim = 0; int heads = 1; };
class Cache {
 public:
  int Store(int slot, Spec spec = {}) const;
 private:
  int Secret();
};
struct Policy { virtual int Evict() = 0; };
}
"""
PYTHON = """
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, Unpack
import abc, enum
__all__ = ["store", "Cache", "Spec", "Status", "Store", "Full", "Entry"]
class _Options(TypedDict, total=False):
    scale: float
def store(pages, slots, group=0, *, part="keys", **options: Unpack[_Options]): ...
def _helper(a): ...
class _Base:
    def release(self, sequence): ...
class Cache(_Base):
    def __init__(self, layout):
        self.device = "cpu"
    @staticmethod
    def needed(groups): ...
@dataclass
class Spec:
    dim: int
    heads: int = 1
class Status(enum.IntEnum):
    OK = 0
class Store(abc.ABC):
    @abc.abstractmethod
    def put(self): ...
class Full(RuntimeError): ...
class Entry(NamedTuple):
    key: bytes
"""
HELP = """Usage: kvcache [OPTIONS] TRACE

Positionals:
  TRACE TEXT REQUIRED         A file

Options:
  -h,--help                   Print this
  --pages INT=16              Pages
  --eviction,--policy TEXT:{a,b}=a
                              Which
  --json                      Print JSON
"""


def read_c(text, folder):
    (folder / "api.h").write_text(text)
    return set(native.read_c(folder / "api.h", [], {"kvcache_run"})), None


def read_cpp(text, folder):
    """From a real library, since a method counts only if that exports it."""
    (folder / "api.h").write_text(text.replace("const;", "const { return 0; }"))
    source = '#include "api.h"\nauto kept = &kvcache::Cache::Store;' if "Store(" in text else ""
    compiler = ["c++", "-shared", "-fPIC", "-fno-access-control", "-xc++", "-", "-o", "api.so"]
    subprocess.run(compiler, input=source, text=True, cwd=folder, check=True)
    (folder / "api.h").write_text(text)
    symbols = native.exported_symbols(folder / "api.so")
    return set(native.read_cpp(folder / "api.h", [], symbols)), native.keeps


def read_python(text, folder):
    (folder / "demo").mkdir(exist_ok=True)
    (folder / "demo/__init__.py").write_text(text)
    return set(package.read(folder / "demo")), package.keeps


def read_help(text, folder):
    program = folder / "kvcache"
    program.write_text(f"#!/bin/sh\ncat <<'END'\n{text}END\n")
    program.chmod(0o755)
    return set(command.read_help(program)), None


READERS = {C: read_c, CPP: read_cpp, PYTHON: read_python, HELP: read_help}
BREAKS = [
    (C, "int kvcache_run(", "int kvcache_go("),
    (C, "int n)", "long n)"),
    (C, "int n)", "int n, int m)"),
    (C, "KVCACHE_A, KVCACHE_B", "KVCACHE_B, KVCACHE_A"),
    (C, ", KVCACHE_B", ""),
    (C, "double y;", "double w; double y;"),
    (C, "int x;", "float x;"),
    (C, "int x;", "int x; int in_padding;"),
    (C, "int z;", "int z; int in_tail_padding;"),
    (C, "int first;", "int first; int second;"),
    (CPP, "int Store(", "int Put("),
    (CPP, " public:", " private:"),
    (CPP, "Spec spec = {}", "Spec spec"),
    (CPP, ", Spec spec = {}", ""),
    (CPP, "int slot,", "int slot, int layer,"),
    (CPP, "int Store", "long Store"),
    (CPP, "int Store", '__attribute__((visibility("hidden"))) int Store'),
    (CPP, "kA, kB", "kB, kA"),
    (CPP, "int heads = 1;", "int heads = 2;"),
    (CPP, "int dim = 0; int heads = 1;", "int heads = 1; int dim = 0;"),
    (CPP, "= 0; };", "= 0; virtual int More() = 0; };"),
    (PYTHON, '"store", ', ""),
    (PYTHON, "pages, slots", "slots, pages"),
    (PYTHON, "pages, slots", "pages, indices"),
    (PYTHON, "pages, slots", "pages, /, slots"),
    (PYTHON, "group=0, *", "*, group=0"),
    (PYTHON, "group=0", "layer=0, group=0"),
    (PYTHON, "group=0", "group=1"),
    (PYTHON, "group=0", "group"),
    (PYTHON, "*, part", "*, layer, part"),
    (PYTHON, "scale: float", "gain: float"),
    (PYTHON, "def release", "def free"),
    (PYTHON, "self.device", "self._device"),
    (PYTHON, "@staticmethod\n    def needed(", "def needed(self, "),
    (PYTHON, "dim: int\n", "dim: int\n    rows: int\n"),
    (PYTHON, "key: bytes", "key: bytes\n    more: int = 0"),
    (PYTHON, "OK = 0", "OK = 1"),
    (
        PYTHON,
        "def put(self): ...",
        "def put(self): ...\n    @abc.abstractmethod\n    def get(s): 0",
    ),
    (PYTHON, "RuntimeError", "ValueError"),
    (HELP, "--json ", "--yaml "),
    (HELP, ",--policy", ""),
    (HELP, "INT=16", "INT=32"),
    (HELP, "--json     ", "--json TEXT"),
    (HELP, "  --json", "  --new TEXT REQUIRED\n  --json"),
    (HELP, "  TRACE TEXT REQUIRED         A file\n", ""),
]
ADDITIONS = [
    (C, "int z;", "int z; double more;"),
    (C, "KVCACHE_B", "KVCACHE_B, KVCACHE_C"),
    (CPP, "spec = {}", "spec = {}, int more = 0"),
    (CPP, "int slot,", "int slot = 0,"),
    (CPP, "int heads = 1;", "int heads = 1; int more = 0;"),
    (CPP, "= 0; };", "= 0; virtual int More() { return 0; } };"),
    (PYTHON, "group=0", "group=0, layer=0"),
    (PYTHON, "*, part", "*, more=None, part"),
    (PYTHON, '*, part="keys"', 'part="keys"'),
    (PYTHON, "slots,", "slots=None,"),
    (PYTHON, "scale: float", "gain: float\n    scale: float"),
    (PYTHON, "heads: int = 1", "heads: int = 1\n    rows: int = 64"),
    (HELP, "  --json", "  --new TEXT\n  --json"),
    (HELP, "TEXT REQUIRED", "TEXT         "),
]
NO_CHANGES = [
    (C, "int n)", "int count)"),
    (CPP, "Helper", "Other"),
    (CPP, "Secret", "Other"),
    (PYTHON, "_helper", "_other"),
    (PYTHON, "_Base", "_Other"),
    # As CLI11 2.5 lays them out.
    (HELP, "  -h,--help", "  -h,     --help"),
    (HELP, "  --pages INT=16", "          --pages INT [16]"),
    (HELP, "Positionals", "POSITIONALS"),
]


def cases(edits):
    ids = [f"{READERS[text].__name__}: {old} -> {new}" for text, old, new in edits]
    return pytest.mark.parametrize(("text", "old", "new"), edits, ids=ids)


def difference(text, old, new, folder):
    assert old in text
    before, _ = READERS[text](text, folder)
    return record.compare(before, *READERS[text](text.replace(old, new), folder))


@cases(BREAKS)
def test_an_incompatible_change_breaks(text, old, new, tmp_path):
    assert difference(text, old, new, tmp_path).broken


@cases(ADDITIONS)
def test_a_compatible_change_only_adds(text, old, new, tmp_path):
    found = difference(text, old, new, tmp_path)
    assert found.added
    assert not found.broken


@cases(NO_CHANGES)
def test_what_is_not_api_is_not_recorded(text, old, new, tmp_path):
    assert difference(text, old, new, tmp_path) == ([], [], [])


def test_a_symbol_that_is_declared_but_not_exported_breaks(tmp_path):
    before, _ = read_c(C, tmp_path)
    after = set(native.read_c(tmp_path / "api.h", [], set()))
    assert record.compare(before, after).broken == ["kvcache_run: exported"]


def test_a_header_that_does_not_compile_is_an_error(tmp_path):
    with pytest.raises(SyntaxError, match="unknown"):
        read_c("unknown kvcache_run(void);", tmp_path)


def test_an_update_drops_no_line_unless_told_to(tmp_path, capsys):
    def run(lines, update=False, allow_breaks=False):
        return check(tmp_path, {"names": lines}, update=update, allow_breaks=allow_breaks)

    file = tmp_path / "names.txt"
    file.write_text("fp8: format\n")
    assert run({"fp8: format"}) is None
    assert "--update" in run({"fp8: format", "fp4: format"})
    assert run({"fp8: format", "fp4: format"}, update=True) is None
    assert "no longer hold" in run({"fp8: format"})
    assert "no longer hold" in run({"fp8: format", "fp6: format"}, update=True)
    assert file.read_text() == "fp4: format\nfp8: format\n"

    capsys.readouterr()
    assert run({"fp8: format"}, update=True, allow_breaks=True) is None
    assert "BROKEN: fp4: format" in capsys.readouterr().out
    assert file.read_text() == "fp8: format\n"
