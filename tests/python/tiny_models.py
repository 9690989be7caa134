"""Models with random weights, which need no download."""

import torch
import transformers

from kvcache.hf._model import cache_argument

VOCABULARY = 200

_SHARED = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 128,
    # Large weights make each token depend on the context.
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}


def tiny_config(kind="llama", **changes):
    if kind != "gpt2":
        changes = {"intermediate_size": 64, "num_key_value_heads": 2, **changes}
    return transformers.AutoConfig.for_model(kind, **{**_SHARED, **changes})


def tiny_model(device="cpu", kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **changes))
    return model.to(device).eval()


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(rows, device="cpu"):
    """The inputs of a batch."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, inputs, cache=None, tokens=20, **options):
    """With the stock cache by default."""
    given = {} if cache is None else cache_argument(model, cache)
    return model.generate(**inputs, max_new_tokens=tokens, **given, **options).tolist()


@torch.no_grad()
def logits(model, ids, cache=None):
    return model(ids.to(model.device), **cache_argument(model, cache)).logits
