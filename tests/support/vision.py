"""Tiny models that take images, random images as their processors would leave them, and what `transformers` answers."""

import hashlib
import random
from typing import NamedTuple

import numpy as np
import torch

from octavo.protocol.messages.images import Array, PromptImage
from support.models import reference_model, save_model
from support.observing import VOCAB

IMAGE, MARK = VOCAB - 1, VOCAB - 2
_TEXT = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
_TOWER = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
_IDEFICS = {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 12}, "image_token_id": IMAGE}
SIZES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS | {"scale_factor": 3},
    "mistral3": {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 64}, "image_token_index": IMAGE},
}


class Picture(NamedTuple):
    """`tokens` is its span, and `inputs` are numpy arrays."""

    tokens: list
    inputs: dict


def save_vision_model(folder, model_type="idefics3", **overrides):
    return save_model(folder, model_type, **SIZES[model_type] | overrides)


def picture(model_type, seed, size=2):
    """It has `size` tiles, or that many rows of tokens."""
    normal = np.random.default_rng(seed).standard_normal
    if model_type == "mistral3":
        inputs = {"pixel_values": normal((1, 3, 4 * size, 28), np.float32), "image_sizes": np.array([[4 * size, 28]])}
        return Picture(([IMAGE] * 7 + [MARK]) * (size - 1) + [IMAGE] * 7, inputs)
    tile = [IMAGE] * (9 if model_type == "idefics3" else 4)
    return Picture([*tile, MARK] * (size - 1) + tile, {"pixel_values": normal((1, size, 3, 12, 12), np.float32)})


def text(count, seed=0):
    return random.Random(seed).choices(range(1, MARK), k=count)


def prompt_of(*parts):
    """From lists of token ids and pictures, a prompt and its images."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, Picture):
            arrays = {name: Array(one.dtype.name, one.shape, one.tobytes()) for name, one in part.inputs.items()}
            digest = hashlib.sha256(b"".join(one.data for one in arrays.values())).digest()
            images.append(PromptImage(digest, len(prompt), len(part.tokens), arrays))
        prompt += part.tokens if isinstance(part, Picture) else part
    return prompt, images


def submit(engine, parts, new_tokens=6, **options):
    """No answer holds a placeholder, which `transformers` would take for an image's in a next turn."""
    prompt, images = prompt_of(*parts)
    return engine.submit(prompt, new_tokens, images=images, banned_sequences=[[IMAGE]], **options)


def ask(engine, parts, new_tokens=6, **options):
    outcome = submit(engine, parts, new_tokens, **options)
    engine.finish()
    assert outcome.endings == [None]
    return outcome


def reference_inputs(parts):
    """The keywords of `transformers`' model, with the images in one batch."""
    ids, pictures = torch.tensor([prompt_of(*parts)[0]]), [one.inputs for one in parts if isinstance(one, Picture)]
    inputs, pixels = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        [one["pixel_values"] for one in pictures],
    )
    if pictures and "image_sizes" in pictures[0]:
        height = max(one.shape[2] for one in pixels)
        padded = [np.pad(one, [(0, 0), (0, 0), (0, height - one.shape[2]), (0, 0)]) for one in pixels]
        inputs["pixel_values"] = torch.tensor(np.concatenate(padded))
        inputs["image_sizes"] = torch.tensor(np.concatenate([one["image_sizes"] for one in pictures]))
    elif pictures:
        inputs["pixel_values"] = torch.tensor(np.concatenate(pixels, axis=1))
    return inputs


def reference_answers(folder, parts, new_tokens=6, **options):
    inputs = reference_inputs(parts)
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "bad_words_ids": [[IMAGE]]} | options
    return reference_model(folder).generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist()


@torch.no_grad()
def reference_prompt_scores(folder, parts):
    inputs = reference_inputs(parts)
    logprobs = reference_model(folder)(**inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()
