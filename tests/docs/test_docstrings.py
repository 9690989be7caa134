"""Doxygen holds the headers to a contract for each declaration. This does it for Python."""

import griffe
from pages import ROOT

# The extension sets these, and its stub cannot carry their text.
IN_THE_EXTENSION = ("kvcache.FaultError", "kvcache.OutOfPagesError")


def test_every_public_name_has_a_docstring():
    package = griffe.load("kvcache", search_paths=[ROOT / "python"], allow_inspection=False)
    lines = (ROOT / "surface/python.txt").read_text().splitlines()
    names = {line.partition(":")[0] for line in lines if line.startswith("kvcache.")}
    # A class's docstring covers its constructor and its operators.
    names = {name for name in names if not name.endswith("__") and " " not in name}
    bare = {name for name in names if not package[name.removeprefix("kvcache.")].docstring}
    assert len(names) > 400
    assert sorted(name for name in bare if not name.startswith(IN_THE_EXTENSION)) == []
