"""DeepSeek's read path beside FlashMLA and DeepGEMM, as vLLM's wheel has them."""
