"""Times decode attention beside FlashInfer and FlashAttention 3."""
