"""Compares KV cache dtypes inside vLLM. Run it as `python -m tools.bench_vllm`."""
