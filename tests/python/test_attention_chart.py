"""tools/bandwidth/attention: its check of an output, the peers' views of pages, and its chart."""

import subprocess
import sys
from pathlib import Path

import torch

import kvcache

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tools.bandwidth.attention import libraries, steps  # noqa: E402


def test_the_check_tells_a_right_output_from_a_wrong_one(device):
    step = steps.Step("nvfp4_static", steps.Shape([70, 130], 4), device)
    libraries.LIBRARIES["kvcache"].prepare(step)()
    assert step.error() < 0.003
    step.out[-2:] = step.out[-2:].flip(0)
    assert step.error() > 0.1


def test_the_peers_get_the_planes_of_the_same_pages():
    step = steps.Step("nvfp4_static", steps.Shape([128]), "cpu")
    planes = kvcache.gather(step.layout, step.values, torch.arange(128))
    for index, name in enumerate(("codes", "block_scales")):
        assert torch.equal(step.plane(index, torch.uint8)[1].flatten(0, 1), planes[name])


def test_the_docs_chart_draws_from_its_figures(tmp_path):
    command = [sys.executable, "-m", "tools.bandwidth.attention", "draw", "docs/attention.json"]
    subprocess.run([*command, tmp_path / "chart.svg"], cwd=ROOT, check=True)
    text = (tmp_path / "chart.svg").read_text()
    assert all(title in text for title in steps.SHAPES)
    assert text.count(">FlashAttention 3, FP8<") == len(steps.SHAPES)
