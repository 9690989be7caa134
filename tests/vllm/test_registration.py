"""What a server that does not use our dtypes sees of the plug-in."""

import subprocess
import sys

import pytest

import kvcache.integrations.vllm as plug_in


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def test_importing_it_loads_neither_vllm_nor_pytorch():
    code = "import sys, kvcache.integrations.vllm; print({'vllm', 'torch'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_another_dtype_gets_the_back_end_that_it_would_have():
    code = """
import sys, torch
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.selector import AttentionSelectorConfig

def choice(dtype):
    needs = AttentionSelectorConfig(64, torch.bfloat16, dtype, None)
    return current_platform.get_attn_backend_cls(None, attn_selector_config=needs)

import kvcache.integrations.vllm
before = choice("auto")
kvcache.integrations.vllm.register()
assert choice("auto") == before
assert "kvcache.integrations.vllm._backend" not in sys.modules
print(choice("kvcache_nvfp4"))
"""
    assert python(code).endswith("_backend.Nvfp4Backend\n")


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(plug_in._log, "warning", lambda _, message: said.append(message))
    return said


def test_an_untested_version_gets_one_warning(monkeypatch, warnings):
    plug_in.register()
    assert warnings == []
    monkeypatch.setattr("vllm.__version_tuple__", (0, 36, 0))
    plug_in.register()
    monkeypatch.setattr("multiprocessing.parent_process", lambda: "the server")
    plug_in.register()
    assert len(warnings) == 1
    assert "tested with vLLM 0.35" in warnings[0]


def test_a_version_that_lacks_a_hook_still_starts(monkeypatch, warnings):
    monkeypatch.delattr("vllm.config.cache.register_kv_cache_dtype")
    monkeypatch.delitem(sys.modules, "kvcache.integrations.vllm._hooks", raising=False)
    plug_in.register()
    assert len(warnings) == 1
    assert "not available with this vLLM" in warnings[0]
