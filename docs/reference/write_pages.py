"""Writes the reference's pages: one for each header that Doxygen read, and each public module."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

from sphinx.pycode import ModuleAnalyzer

HERE = Path(__file__).parent
MODULES = ["", ".stores", ".offload", ".hf", ".compat", ".torch_ops", ".integrations.vllm"]


def name_headers_in_full(xml: Path) -> list[str]:
    """Renames each file in Doxygen's index to its include path, and returns those paths.

    Breathe finds a header by that name, and several of ours have the same base name.
    """
    index = ElementTree.parse(xml / "index.xml")
    headers = []
    for file in index.iterfind("compound[@kind='file']"):
        [location] = ElementTree.parse(xml / f"{file.get('refid')}.xml").findall("*/location")
        [name] = file.findall("name")
        name.text = location.attrib["file"]
        headers.append(name.text)
    index.write(xml / "index.xml")
    return sorted(headers)


def write_section(folder: Path, title: str, directives: dict[str, str]) -> None:
    """`directives` has the body of each page, by the page's title."""
    folder.mkdir(parents=True)
    index = f"{title}\n{'=' * len(title)}\n\n.. toctree::\n   :maxdepth: 1\n\n"
    for name, directive in directives.items():
        stem = name.replace("/", "-")
        (folder / f"{stem}.rst").write_text(f"{name}\n{'=' * len(name)}\n\n{directive}\n")
        index += f"   {stem}\n"
    (folder / "index.rst").write_text(index)


def main(pages: Path) -> None:
    cpp: dict[str, str] = {}
    c: dict[str, str] = {}
    for header in name_headers_in_full(pages.parent / "xml"):
        if header.startswith(("kvcache/c/", "kvcache/c_api.h")):
            c[header] = f".. doxygenfile:: {header}"
        else:
            cpp[header] = f".. cpp:namespace:: kvcache\n\n.. doxygenfile:: {header}"
    modules = {f"kvcache{name}": f".. automodule:: kvcache{name}" for name in MODULES}
    # autodoc finds a constant's docstring only in the module that assigns it.
    formats = ModuleAnalyzer.for_module("kvcache._layout").find_attr_docs()["", "FORMATS"]
    modules["kvcache"] += f"\n\n.. py:data:: FORMATS\n\n   {formats[0]}"
    modules["kvcache"] += "\n\n.. autodata:: __version__"
    # Nor does it take the extension's own functions for functions.
    modules["kvcache"] += "\n\n.. autofunction:: cuda_device_count"
    modules["kvcache.stores"] += "\n\n.. autofunction:: has_valkey"
    write_section(pages / "cpp", "C++", cpp)
    write_section(pages / "c", "C", c)
    write_section(pages / "python", "Python", modules)
    shutil.copy(HERE / "index.rst", pages)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
