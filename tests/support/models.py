"""Tiny random checkpoints, and what `transformers` computes from a checkpoint."""

import functools
import random

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 331

_LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_GPT2 = {"vocab_size": VOCAB, "n_embd": 96, "n_layer": 2, "n_head": 6, "n_positions": 512}
_SIZES = {"llama": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA | {"head_dim": 24}, "gpt2": _GPT2, "gpt_bigcode": _GPT2}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_model(model_type="llama", **overrides):
    """The weights are large enough that attention is sharp, so a wrong page or position moves the logits a lot."""
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **_SIZES[model_type] | no_special_tokens | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1.0 if is_gain else 0.0, 0.15, generator=generator)
    return model


def save_model(folder, model_type="llama", **overrides):
    make_model(model_type, **overrides).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def save_tokenizer(folder):
    """One token for each byte, and an EOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def llama2_style_tokenizer():
    """`transformers`' own Llama tokenizer over a small vocabulary: a space marker, byte fallback, and a BOS."""
    merges = [
        ("▁", "h"),
        ("e", "l"),
        ("▁h", "el"),
        ("l", "o"),
        ("▁", "w"),
        ("o", "r"),
        ("▁w", "or"),
        ("▁", "▁"),
        ("▁", "."),
    ]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁helowrd.", *map("".join, merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def random_ids(count, seed=0):
    generator = random.Random(f"{count}/{seed}")
    return [generator.randrange(VOCAB) for _ in range(count)]


@functools.lru_cache(maxsize=3)
def reference_model(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


@functools.cache
def reference_tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def reference_tokens(name, prompt, new_tokens, **options):
    """Greedy, with EOS ignored unless the options name one."""
    return list(_reference_tokens(name, tuple(prompt), new_tokens, tuple(options.items())))


@functools.cache
def _reference_tokens(name, prompt, new_tokens, options):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None} | dict(options)
    output = reference_model(name).generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def reference_logprobs(model, tokens):
    """Row i is the distribution of token i + 1."""
    model = reference_model(model) if isinstance(model, str) else model
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1).cpu()
