"""`kvcache calibrate`, on a model with random weights."""

import errno
import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from tiny_models import VOCABULARY, random_ids, tiny_model

import kvcache
from kvcache import _calibrate_command
from kvcache.hf import calibrate

IDS = random_ids(200)
ARGUMENTS = ["model", "text.txt", "out.safetensors", "--tokens=64", "--device=cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """With a model whose words are numbers, and a text of them."""
    monkeypatch.chdir(tmp_path)
    tiny_model(max_position_embeddings=48).save_pretrained("model")
    words = tokenizers.models.WordLevel({str(id): id for id in range(VOCABULARY)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")
    (tmp_path / "text.txt").write_text(" ".join(map(str, IDS.tolist())), "utf-8-sig")
    (tmp_path / "latin1.txt").write_bytes(b"caf\xe9")
    return tmp_path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_written(expected):
    tables = kvcache.Calibration.load("out.safetensors").tables
    torch.testing.assert_close({name: torch.tensor(t) for name, t in tables.items()}, expected)


def test_the_command_writes_the_forward_fit_in_windows_that_suit_the_model():
    command = [sys.executable, "-m", "kvcache", "--json", "calibrate", *ARGUMENTS]
    report = json.loads(subprocess.check_output(command))
    assert (report["tokens"], report["window"], report["key_shape"]) == (96, 48, [2, 2, 32])
    assert_written(calibrate(tiny_model(), IDS[:96].view(2, 48), backward=False))


def test_flags_reach_the_fit_and_an_old_calibration_is_replaced():
    assert _calibrate_command.main(ARGUMENTS) == 0
    flags = ["--fit=backward", "--window=16", "--max-sequence-tokens=40"]
    assert _calibrate_command.main([*ARGUMENTS, *flags]) == 0
    assert_written(calibrate(tiny_model(), IDS[:64].view(4, 16), max_sequence_tokens=40))


def test_it_runs_in_sixteen_bits(device):
    assert _calibrate_command.main([*ARGUMENTS, f"--device={device}", "--dtype=bfloat16"]) == 0
    got = torch.tensor(kvcache.Calibration.load("out.safetensors").tables["key_scale"])
    exact = calibrate(tiny_model(), IDS[:96].view(2, 48), backward=False)["key_scale"]
    assert 0 < (got / exact - 1).abs().max() < 0.05


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["model", "text.txt"], 2, "required: OUTPUT"),
        ([*ARGUMENTS, "--fit=both"], 2, "--fit"),
        ([*ARGUMENTS, "--tokens=0"], 1, "--tokens: got 0"),
        ([*ARGUMENTS, "--window=0"], 1, "--window: got 0"),
        ([*ARGUMENTS, "--window=64"], 1, "needs at most the model's 48"),
        ([*ARGUMENTS, "--tokens=1000"], 1, "text.txt: got 200 tokens"),
        ([*ARGUMENTS, "--max-sequence-tokens=49"], 1, "max_sequence_tokens: got 49"),
        ([*ARGUMENTS, "--device=\x1b"], 1, r"--device: got \x1b"),
        (["./missing/model", "text.txt", "out"], 1, "missing/model"),
        (["model", "missing.txt", "out"], 1, "missing.txt"),
        (["model", "latin1.txt", "out"], 1, "latin1.txt: needs UTF-8"),
        (["model", "text.txt", "missing/out"], 1, "OUTPUT: got missing/out"),
        (["model", "text.txt", "model"], 1, "needs the path of a file"),
        (["model", "text.txt", "text.txt"], 1, "exists and is no calibration"),
        (["model", "text.txt", "model/model.safetensors"], 1, "exists and is no calibration"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(folder, capsys, words, status, message):
    before = files_in(folder)
    assert _calibrate_command.main([*words, "--json"]) == status
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert json.loads(printed.out).keys() == {"error"}
    assert files_in(folder) == before


def test_a_failed_write_leaves_the_old_file(folder, monkeypatch, capsys):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left")

    assert _calibrate_command.main(ARGUMENTS) == 0
    before = files_in(folder)
    monkeypatch.setattr(os, "fsync", full_disk)
    assert _calibrate_command.main([*ARGUMENTS, "--fit=backward"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert files_in(folder) == before


def test_a_model_that_overflows_writes_nothing(folder, capsys):
    model = tiny_model()
    model.model.layers[1].self_attn.v_proj.weight.data[0] = torch.inf
    model.save_pretrained("model")
    assert _calibrate_command.main(ARGUMENTS) == 1
    assert "the fit failed" in capsys.readouterr().err
    assert not (folder / "out.safetensors").exists()


def test_without_transformers_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert _calibrate_command.main(ARGUMENTS) == 1
    assert "pip install 'kvcache[hf]'" in capsys.readouterr().err
