"""Each family's token ids and inputs, against those of its whole processor in `transformers`, with real templates."""

import asyncio
import functools
import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tokenizers
import transformers

from octavo.protocol.client.images.local import with_local_images
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Chat, ModelInfo, Options
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.images.config import read_setup
from octavo.services.tokenizer.images.processing import Processor
from octavo.services.tokenizer.images.prompts import ImagePromptEncoder
from octavo.services.tokenizer.vocabulary import load_vocabulary
from support.photos import photo, text_part
from support.templates import real_templates

CAPACITY = Capacity(1000, 5000, "as set", 100, 16, 4, 64, 2)
INFO = ModelInfo("seer", 100, 100, 10, True, takes_images=True)
WIDE, TALL, DOT = ({"type": "image", "image": one} for one in (photo(150, 70), photo(40, 90, 1), photo(3, 1, 2)))
CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "screen"}}}
TURNS = [
    {"role": "system", "content": [text_part("Be brief.")]},
    {"role": "user", "content": [WIDE, text_part("What differs?\n"), TALL, text_part("\nSay.")]},
    {"role": "assistant", "content": [text_part("The shape.")]},
    {"role": "user", "content": [text_part("And this?"), DOT]},
]

_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IDEFICS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "ends": "<end_of_utterance>"}
_QWEN = {"image_token": "<|image_pad|>", "opens": "<|vision_start|>", "closes": "<|vision_end|>"}
_GEMMA3 = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_MISTRAL = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
# The processor's class, its template, its tokens, and the settings of the image processor and of the processor.
FAMILIES = {
    "idefics3": ("Idefics3", "idefics3", _IDEFICS, _TILES, {"image_seq_len": 4}),
    "smolvlm": ("SmolVLM", "smolvlm", _IDEFICS, _TILES | {"do_image_splitting": False}, {"image_seq_len": 4}),
    "qwen3_vl": ("Qwen3VL", "qwen3_vl", _QWEN, {"patch_size": 16} | _HALVES, {}),
    "qwen3_5": ("Qwen3VL", "Qwen3.5-4B", _QWEN, {"size": {"shortest_edge": 4096, "longest_edge": 8192}}, {}),
    "gemma3": ("Gemma3", "gemma3", _GEMMA3, {"size": {"height": 32, "width": 32}}, {"image_seq_length": 4}),
    "gemma4": ("Gemma4", "gemma4_v10", _GEMMA4, {"patch_size": 2, "max_soft_tokens": 70}, {}),
    "mistral3": (
        *("Pixtral", "mistralai-Ministral-3-14B-Reasoning-2512", _MISTRAL),
        *({"size": {"longest_edge": 112}}, {"patch_size": 14, "spatial_merge_size": 2}),
    ),
}


def _tokenizer(tokens):
    """One token for each byte, and for two or three line breaks, as Gemma has."""
    names = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "ĊĊ", "ĊĊĊ"]
    model = tokenizers.models.BPE({name: at for at, name in enumerate(sorted(names))}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": tokens}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def _whole_processor(name, image_processor, tokenizer, template, config):
    """Builds it without its parts for video and sound, which need torchvision, torchaudio or num2words."""
    folder = {"Qwen3VL": "qwen3_vl"}.get(name, name.lower())
    if name == "Pixtral":  # it imports one function from the module for torchvision, which that for Pillow has too
        modules = "transformers.models.pixtral.image_processing"
        sys.modules.setdefault(f"{modules}_pixtral", importlib.import_module(f"{modules}_pil_pixtral"))
    module = importlib.import_module(f"transformers.models.{folder}.processing_{folder}")
    kind = getattr(module, f"{name}Processor")
    parts = dict.fromkeys(kind.get_attributes(), SimpleNamespace(num_frames=None, fps=None)) | {
        "image_processor": image_processor,
        "tokenizer": tokenizer,
    }
    with mock.patch.object(kind, "check_argument_for_proper_class"), mock.patch.dict(vars(module), num2words=str):
        return kind(**parts, chat_template=template, **config)


class Model:
    def __init__(self, folder, model_type):
        name, template, tokens, image_config, config = FAMILIES[model_type]
        template, self.tokenizer = real_templates()[template], _tokenizer(tokens)
        image_processor = getattr(transformers, f"{name.replace('Qwen3', 'Qwen2')}ImageProcessorPil")(**image_config)
        for part in (self.tokenizer, image_processor):
            part.save_pretrained(folder)
        files = {"config": {"model_type": model_type}, "processor_config": config}
        for file, content in (files | {"chat_template": {"chat_template": template}}).items():
            (folder / f"{file}.json").write_text(json.dumps(content))
        self.reference = _whole_processor(name, image_processor, self.tokenizer, template, config)
        settings, files = Settings(model=str(folder)), ModelFiles(str(folder))
        self.vocabulary = load_vocabulary(settings, files)
        setup = read_setup(settings, files, self.vocabulary)
        self.family, self.processor = setup.family, Processor(setup)

    def read(self, messages):
        chat = asyncio.run(with_local_images(Chat(messages), INFO))
        return chat, list(map(self.processor.process, chat.images))

    def encode(self, messages, trusts=False, **options):
        """The token ids, and the images that they hold. It takes what `read` returns too."""
        chat, images = messages if isinstance(messages, tuple) else self.read(messages)
        prompts = ImagePromptEncoder(self.vocabulary, CAPACITY, None, trusts, family=self.family, images=images)
        return prompts.encode(chat, Options(**options)).token_ids, prompts.placed

    def expected(self, messages):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "np"}
        return self.reference.apply_chat_template(messages, **options)

    def check_spans(self, token_ids, images):
        """The spans begin and end with a placeholder, and hold all of them."""
        image_id = self.tokenizer.convert_tokens_to_ids(self.family.image_token)
        spans = [token_ids[image.start : image.start + image.length] for image in images]
        assert all(span[0] == span[-1] == image_id for span in spans)
        assert sum(span.count(image_id) for span in spans) == token_ids.count(image_id)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    assert real_templates()
    return functools.cache(lambda name: Model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=FAMILIES)
def model(request, load):
    return load(request.param)


def alone(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_token_ids_and_inputs_are_the_processors_with_several_images_and_turns(model):
    token_ids, images = model.encode(TURNS)
    assert token_ids == model.expected(TURNS)["input_ids"][0].tolist()
    model.check_spans(token_ids, images)
    assert len({image.digest for image in images}) == 3
    for image, part in zip(images, (WIDE, TALL, DOT), strict=True):
        expected = model.expected(alone(part))
        assert model.encode(alone(part))[0] == expected["input_ids"][0].tolist()
        assert image.inputs.keys() == expected.keys() - {
            "input_ids",
            "attention_mask",
            "token_type_ids",
            "mm_token_type_ids",
        }
        for name, array in image.inputs.items():
            assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
            assert np.array_equal(array.to_numpy(), expected[name])


@pytest.mark.parametrize("trusts", [False, True])
def test_a_typed_placeholder_stays_text_in_every_role(model, trusts):
    def chat(typed):
        return [one | {"content": [text_part(typed), text_part("."), *one["content"]]} for one in TURNS]

    typed = model.family.placeholder + model.family.image_token
    (token_ids, images), (plain_ids, plain_images) = model.encode(chat(typed), trusts), model.encode(chat("#"))
    model.check_spans(token_ids, images)
    assert [(one.digest, one.length) for one in images] == [(one.digest, one.length) for one in plain_images]
    assert model.tokenizer.decode(token_ids) == model.tokenizer.decode(plain_ids).replace("#.", f"{typed}.").replace(
        "#\n.", f"{typed}\n."
    ).replace("# .", f"{typed} .")


def test_images_in_tool_results_reach_the_prompt_in_any_template(model, request):
    results = [{"role": "tool", "tool_call_id": CALL["id"], "content": [text_part("Here."), TALL]}]
    history = [*alone(WIDE, text_part("Look.")), {"role": "assistant", "content": "", "tool_calls": [CALL]}, *results]
    for messages, parts in ((history, (WIDE, TALL)), (history + alone(DOT), (WIDE, TALL, DOT))):
        token_ids, images = model.encode(messages, tools=[{"type": "function", "function": {"name": "look"}}])
        model.check_spans(token_ids, images)
        assert [one.digest for one in images] == [one.digest for one in model.encode(alone(*parts))[1]]
        assert all(text in model.tokenizer.decode(token_ids) for text in ("Here.", "Look.", "screen"))
    if request.node.callspec.params["model"] in ("qwen3_vl", "qwen3_5", "gemma4"):  # these show them in place
        assert model.encode(history)[0] == model.expected(history)["input_ids"][0].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_leaves_it_out(load, side):
    for model in map(load, ("qwen3_5", "gemma3", "mistral3")):
        messages = model.read([TURNS[0], *alone(text_part("a"), WIDE, text_part("b"), TALL, text_part("c"))])
        whole_ids, whole_images = model.encode(messages)
        counts, opens_and_closes = set(), set(model.tokenizer.all_special_ids) - {model.tokenizer.bos_token_id}
        for limit in range(len(whole_ids), 0, -1):
            token_ids, images = model.encode(messages, truncate_prompt_tokens=limit, truncation_side=side)
            kept = slice(len(token_ids)) if side == "right" else slice(-len(token_ids), None)
            assert len(token_ids) <= limit
            assert token_ids == whole_ids[kept]
            model.check_spans(token_ids, images)
            assert {(one.digest, one.length) for one in images} <= {(one.digest, one.length) for one in whole_images}
            counts.add(len(images))
            if not images:
                assert not opens_and_closes.intersection(token_ids)
                break
        assert counts == {0, 1, 2}


def test_low_detail_takes_fewer_tokens(load):
    large = {"type": "image", "image": photo(800, 600)}
    for model in map(load, ("idefics3", "qwen3_vl")):
        [low], [high] = (model.encode(alone(large | {"detail": detail}))[1] for detail in ("low", "high"))
        assert low.length < high.length / 2


def test_an_image_that_the_processor_or_the_template_cannot_take_is_refused(load, monkeypatch):
    model = load("qwen3_vl")
    with pytest.raises(RequestError, match=r"has 900 by 2 pixels, .* aspect ratio"):
        model.encode(alone({"type": "image", "image": photo(900, 2)}))
    monkeypatch.setattr(
        model.vocabulary,
        "processor_template",
        "{% for m in messages %}{{ m.content if m.content is string }}{% endfor %}",
    )
    with pytest.raises(RequestError, match="the chat template would leave some of them, or of their images, out"):
        model.encode(alone(WIDE))
