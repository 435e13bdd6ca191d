"""Tiny random checkpoints, and what `transformers` computes from a checkpoint."""

import copy
import functools

import torch
import transformers

from support import multimodal
from support.latent_models import LATENT_SIZES
from support.observing import VOCAB
from support.observing import random_ids as random_ids

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2 answers it in seven tokens, and then EOS.
QUESTION = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)
CHAT_TEMPLATE = "{% for one in messages %}<{{ one.role }}>{{ one.content }}{% endfor %}<assistant>"
GPT2 = "openai-community/gpt2"
T5, FLAN, BART = "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"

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
_T5 = {"vocab_size": VOCAB, "d_model": 48, "d_kv": 16, "d_ff": 80, "num_layers": 2, "num_heads": 6}
_T5 |= {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 30, "decoder_start_token_id": 0}
_BART = {"vocab_size": VOCAB, "d_model": 96, "encoder_layers": 3, "decoder_layers": 2, "forced_eos_token_id": None}
_BART |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 80, "decoder_ffn_dim": 112}
_WHISPER = _BART | {"num_mel_bins": 10, "max_source_positions": 70, "max_target_positions": 48}
_WHISPER |= {"decoder_start_token_id": 0, "begin_suppress_tokens": None}
_GEMMA = _LLAMA | {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 20}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
_EXPERTS = _LLAMA | {"head_dim": 16, "num_local_experts": 6}
_GLM = _LLAMA | {"head_dim": 32, "n_routed_experts": 8, "moe_intermediate_size": 48, "attention_bias": True}
_SIZES = {
    **LATENT_SIZES,
    "bart": _BART | {"decoder_start_token_id": 0},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3": {"text_config": _GEMMA3 | {"eos_token_id": None}, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma3_text": _GEMMA3,
    "glm4_moe": _GLM | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "num_experts_per_tok": 3},
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gpt_oss": _EXPERTS | {"intermediate_size": 96, "sliding_window": 20, "swiglu_limit": 1.5},
    "minimax_m2": _EXPERTS | {"intermediate_size": 64, "rotary_dim": 8, "num_experts_per_tok": 2},
    "mixtral": _LLAMA | {"num_local_experts": 5},
    "mt5": _T5,
    "qwen3": _LLAMA | {"head_dim": 24},
    "qwen3_moe": _LLAMA | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "t5": _T5,
    "whisper": _WHISPER,
    **multimodal.SIZES,
}
# Results of `reference_beams`. Its options may be lists, which `functools.cache` cannot take.
_SEARCHES = {}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _auto_class(config):
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    if "text_config" in config.sub_configs or config.model_type == "mistral4":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def make_model(model_type="llama", spread=0.15, **overrides):
    """A tiny random model. Its attention is sharp, so a wrong page or position moves the logits a lot."""
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = copy.deepcopy(no_special_tokens | _SIZES.get(model_type, _LLAMA) | overrides)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = _auto_class(config).from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        is_gain &= not model_type.startswith(("gemma2", "gemma3"))  # their norms add 1
        own_spread = 1.0 if "relative_attention_bias" in name else spread
        parameter.data.normal_(1.0 if is_gain else 0.0, own_spread, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.0, generator=generator)
        elif name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.3, generator=generator)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.3, generator=generator)
    return model


def save_model(folder, model_type="llama", **overrides):
    make_model(model_type, **overrides).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def smallest_model(folder, kind="llama", **sizes):
    """Saves a model for Triton's interpreter, which takes a while over every launch."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1} | heads
    return save_model(folder, kind, **small | sizes)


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


@functools.lru_cache(maxsize=3)
def reference_model(name, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(name)
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}  # the default does not cap
    return _auto_class(config).from_pretrained(name, dtype=dtype, **options).eval()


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
    output = (model := reference_model(name)).generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def reference_beams(name, prompt, new_tokens, width, **options):
    """All the beams, best first, and their scores. The checkpoint's own settings are in force."""
    if (key := repr((str(name), prompt, new_tokens, width, options))) not in _SEARCHES:
        _SEARCHES[key] = _reference_beams(name, prompt, new_tokens, width, options)
    return copy.deepcopy(_SEARCHES[key])


def _reference_beams(name, prompt, new_tokens, width, options):
    ids, model = torch.tensor([prompt]), reference_model(str(name))
    settings = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": new_tokens, "do_sample": False}
    settings |= {"output_scores": True, "return_dict_in_generate": True, **options}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    beams = output.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    if width == 1:
        return beams, None
    lengths = (output.beam_indices >= 0).sum(dim=1).tolist()
    return [beam[:length] for beam, length in zip(beams, lengths, strict=True)], output.sequences_scores.tolist()


@torch.no_grad()
def reference_logprobs(model, tokens, encoder_ids=None):
    """Row i is the distribution of token i + 1. With `encoder_ids`, the tokens are the decoder's."""
    model = reference_model(model) if isinstance(model, str) else model
    ids = torch.tensor([tokens], device=model.device)
    output = model(ids.new_tensor([encoder_ids]), decoder_input_ids=ids) if encoder_ids else model(ids)
    return output.logits[0].float().log_softmax(-1).cpu()
