import subprocess
import sys
from xml.etree import ElementTree

from pages import ROOT


def draw(table):
    command = [sys.executable, "-m", "tools.bandwidth.vllm_chart"]
    return subprocess.run(command, input=table, cwd=ROOT, text=True, capture_output=True)


def labels_of(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_readmes_chart_has_the_figures_of_the_table():
    drawn = draw((ROOT / "docs/vllm.md").read_text())
    assert labels_of(drawn.stdout) == labels_of((ROOT / "docs/vllm.svg").read_text())


def test_a_table_that_lacks_a_dtype_is_refused():
    refused = draw("| auto | 7.30 | 18.45 | 395,569 | 48 | 1,998 |\n")
    assert refused.returncode == 1
    assert "no row for fp8" in refused.stderr
