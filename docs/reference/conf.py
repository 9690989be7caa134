"""Sphinx's settings for the API reference, which scripts/reference builds."""

from pathlib import Path

import kvcache

project = "kvcache"
release = kvcache.__version__
extensions = ["breathe", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"  # Docstrings mark code with single backticks.
maximum_signature_line_length = 100

html_theme = "furo"
html_title = f"kvcache {release}"
html_show_copyright = False
html_copy_source = False

breathe_projects = {project: Path(__file__).parents[2] / "build/reference/xml"}
breathe_default_project = project
breathe_domain_by_file_pattern = {"*kvcache/c/*.h": "c", "*kvcache/c_api.h": "c"}
breathe_default_members = ("members",)

# Inherited members are shown, unless they come from one of the bases listed, which are not ours.
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, int, tuple, dict, BaseException, Cache",
}
autodoc_member_order = "bysource"
