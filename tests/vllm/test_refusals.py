"""What cannot work stops the start-up, with its reason."""

import pytest
import safetensors.torch
import torch
from engines import engine, saved_model


def refused(message, folder, error=ValueError, **options):
    with pytest.raises(error, match=message), engine(folder, **options):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_recnt": 64}, "got the option 'keep_recnt', needs one of calibration, rotate"),
        ({"keep_first": -1}, "keep_first: got -1, needs an integer from 0 to 65536"),
        ({"keep_recent": "128"}, "keep_recent: got '128'"),
        ({"keep_recent": True}, "keep_recent: got True"),
        ({"rotate": "no"}, "rotate: got 'no', needs true or false"),
        ({"rotate": False, "calibration": "x"}, "a calibration always rotates"),
        ({"calibration": 1}, "calibration: got 1, needs a path"),
        ("nvfp4", "needs a JSON object of options"),
    ],
    ids=str,
)
def test_bad_options(llama, options, message):
    refused(message, llama, kvcache=options)


def test_bad_calibrations(llama, tmp_path):
    path = tmp_path / "tables"
    options = {"kvcache": {"calibration": str(path)}}
    refused("tables", llama, FileNotFoundError, **options)
    path.write_text("Not tensors")
    refused("tables", llama, **options)
    names = [f"{part}_{kind}" for part in ("key", "value") for kind in ("offset", "scale")]
    safetensors.torch.save_file({name: torch.ones(3, 2, 64) for name in names}, path)
    refused(r"of \[3, 2, 64\], needs the model's \[2, 2, 64\]", llama, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 1}, "a KV connector or KV offloading other than KvcacheConnector"),
        ({"block_size": 24}, "block_size not supported"),
        ({"block_size": 32, "kvcache": {"keep_first": 4}}, "no multiple of 64"),
    ],
    ids=str,
)
def test_settings_of_vllm(llama, options, message):
    refused(message, llama, **options)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("deepseek_v2", {"num_key_value_heads": 4}, "multi-head latent attention"),
        ("llama", {"head_dim": 72}, "head_size not supported"),
        ("bloom", {}, "ALiBi"),
    ],
)
def test_models(tmp_path, kind, changes, message):
    refused(message, saved_model(tmp_path, kind, **changes))


def test_values_of_another_width(llama, monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    create = Attention.__init__
    monkeypatch.setattr(
        Attention, "__init__", lambda *given, **named: create(*given, **named | {"head_size_v": 32})
    )
    refused("keys of 64 and values of 32", llama)
