"""tools/bandwidth: its baselines, its check of their output, and its chart."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tools.bandwidth import chart, jobs, pytorch, timing  # noqa: E402
from tools.bandwidth.results import Results, Timing  # noqa: E402

each_job = pytest.mark.parametrize(
    ("operation", "layout"),
    [
        pytest.param(operation, layout, id=f"{operation}-{layout.format}")
        for operation in jobs.OPERATIONS
        for layout in jobs.LAYOUTS.values()
    ],
)


def bandwidth(*arguments):
    command = [sys.executable, "-m", "tools.bandwidth", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def write(path, library, seconds, copy=4e12, device="A card"):
    Results(device, copy, [Timing("store", "fp8", library, "1", 10**12, seconds, 0)]).write(path)
    return path


@each_job
def test_pytorch_does_the_same_job_in_one_graph(operation, layout):
    inputs = jobs.Inputs(layout, 1 << 20, "cpu")
    run = pytorch.compiled(backend="eager").jobs[operation, layout.format](inputs)
    run.launch()
    assert jobs.check(operation, inputs, run) < 0.005


@each_job
def test_the_check_fails_a_launch_that_misses_the_last_page(operation, layout):
    inputs = jobs.Inputs(layout, 1 << 20, "cpu")
    run = jobs.KVCACHE.jobs[operation, layout.format](inputs)
    slots = inputs.slots
    inputs.slots = slots.clone()
    inputs.slots[-layout.rows_per_page :] = -1
    run.launch()
    inputs.slots = slots
    with pytest.raises(ValueError, match="are wrong"):
        jobs.check(operation, inputs, run)
    run.launch()
    assert jobs.check(operation, inputs, run) == 0


def test_the_bytes_are_the_rows_the_pages_and_the_slots():
    inputs = jobs.Inputs(jobs.LAYOUTS["fp8, 128 wide"], 1 << 20, "cpu")
    assert inputs.bytes == inputs.rows.nbytes + inputs.full_pages().nbytes + inputs.slots.nbytes
    assert inputs.bytes >= 1 << 20


@pytest.mark.gpu
def test_a_job_that_fails_has_no_timing_and_stops_no_other(monkeypatch):
    def idle(inputs):
        return jobs.OPERATIONS["store"](inputs)._replace(launch=inputs.rows.sum)

    monkeypatch.setattr(timing, "LAUNCH_BYTES", 1 << 22)
    wrong = dataclasses.replace(jobs.KVCACHE, name="idle", jobs={("store", "fp8"): idle})
    results, failures = timing.measure([wrong, jobs.KVCACHE])
    assert failures == ["store fp8 by idle"]
    assert [t.library for t in results.timings] == ["kvcache"] * 6


def test_bars_of_several_files_share_the_fastest_copys_scale(tmp_path):
    ours = write(tmp_path / "a.json", "kvcache", 0.5, copy=3e12)
    theirs = write(tmp_path / "b.json", "<other>", 1.0)
    assert bandwidth("draw", ours, theirs, tmp_path / "chart.svg").returncode == 0
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    assert {"kvcache", "2.00", "<other>", "1.00", "copy 4.00"} <= set(svg.itertext())
    (axes,) = chart.plot(Results.merge([Results.read(ours), Results.read(theirs)])).axes
    ceiling = axes.lines[0].get_xdata()[0]
    assert [bar.get_width() / ceiling for bar in axes.patches] == [0.5, 0.25]


def test_the_chart_in_the_docs_is_that_of_its_results(tmp_path):
    def labels(path):
        return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]

    assert bandwidth("draw", "docs/bandwidth.json", tmp_path / "chart.svg").returncode == 0
    assert labels(tmp_path / "chart.svg") == labels(ROOT / "docs/bandwidth.svg") != []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("missing.json chart.svg", "missing.json"),
        ("list.json chart.svg", "list.json: needs a file that `measure` wrote"),
        ("instant.json chart.svg", "needs positive numbers"),
        ("good.json good.json chart.svg", "got 2 timings of kvcache store fp8"),
        ("good.json other.json chart.svg", "got A card and Another, needs one card"),
        ("other.json good.json", "needs a .svg file"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(tmp_path, files, words):
    good = json.loads(write(tmp_path / "good.json", "kvcache", 1.0).read_text())
    good["timings"][0]["seconds"] = 0
    (tmp_path / "instant.json").write_text(json.dumps(good))
    (tmp_path / "list.json").write_text("[]")
    write(tmp_path / "other.json", "other", 1.0, device="Another")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = bandwidth("draw", *(tmp_path / name for name in files.split()))
    assert result.returncode != 0
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
