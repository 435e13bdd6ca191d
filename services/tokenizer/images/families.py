"""For each family: its image processor in `transformers`, and the tokens that stand for an image.

The library's whole processors are not used, since most need torchvision for videos, and each loads its own tokenizer.
"""

from typing import Any, ClassVar

Options = dict[str, Any]


class Family:
    image_processor: ClassVar[str]
    # The tokenizer's attributes, and then processor_config.json, replace these.
    defaults: ClassVar[Options]
    # What the image processor is given for `detail: "low"`, besides a smaller image.
    low_detail: ClassVar[Options] = {}
    # How many tokens the chat template itself writes on each side of an image.
    template_margin: ClassVar[int] = 0

    def __init__(self, config: Options) -> None:
        self.config = config
        # The token that an embedding replaces.
        self.image_token: str = config["image_token"]

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.image_token

    def options(self, processor: Any) -> Options:
        """The keywords with which the image processor is called."""
        return {}

    def expand(self, outputs: Options, processor: Any) -> str:
        """The text that replaces the placeholder. It removes the outputs that the model does not take."""
        raise NotImplementedError


class Idefics3(Family):
    image_processor = "Idefics3ImageProcessorPil"
    defaults: ClassVar = {"image_token": "<image>", "image_seq_len": 169}
    defaults |= {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    low_detail: ClassVar = {"do_image_splitting": False}

    def options(self, processor: Any) -> Options:
        return {"return_row_col_info": True}

    def expand(self, outputs: Options, processor: Any) -> str:
        [[rows]], [[columns]] = outputs.pop("rows"), outputs.pop("cols")
        edge, tile = self.config["fake_image_token"], self.image_token * self.config["image_seq_len"]
        lines = [
            "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{edge}{self.config['global_image_token']}{tile}{edge}"
        return "\n".join([*lines, "", whole]) if lines else whole


class SmolVLM(Idefics3):
    image_processor = "SmolVLMImageProcessorPil"


class Qwen3VL(Family):
    image_processor = "Qwen2VLImageProcessorPil"
    defaults: ClassVar = {"image_token": "<|image_pad|>"}
    template_margin = 1

    def expand(self, outputs: Options, processor: Any) -> str:
        return self.image_token * int(outputs["image_grid_thw"].prod() // processor.merge_size**2)


class Gemma3(Family):
    image_processor = "Gemma3ImageProcessorPil"
    defaults: ClassVar = {"image_token": "<image_soft_token>", "image_seq_length": 256}
    defaults |= {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}

    @property
    def placeholder(self) -> str:
        return str(self.config["boi_token"])

    def options(self, processor: Any) -> Options:
        return {"do_pan_and_scan": False}

    def expand(self, outputs: Options, processor: Any) -> str:
        del outputs["num_crops"]
        tokens = self.image_token * self.config["image_seq_length"]
        return f"\n\n{self.config['boi_token']}{tokens}{self.config['eoi_token']}\n\n"


class Gemma4(Family):
    image_processor = "Gemma4ImageProcessorPil"
    defaults: ClassVar = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    low_detail: ClassVar = {"max_soft_tokens": 70}

    def expand(self, outputs: Options, processor: Any) -> str:
        [count] = outputs.pop("num_soft_tokens_per_image")
        return f"{self.config['boi_token']}{self.image_token * int(count)}{self.config['eoi_token']}"


class Gemma4Unified(Gemma4):
    """Its own image processor needs torchvision. That one merges Gemma 4's patches, which is to cut larger ones."""

    def options(self, processor: Any) -> Options:
        return {"patch_size": processor.patch_size * processor.pooling_kernel_size, "pooling_kernel_size": 1}


class Mistral3(Family):
    image_processor = "PixtralImageProcessorPil"
    defaults: ClassVar = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
    defaults |= {"patch_size": 16, "spatial_merge_size": 1}

    def options(self, processor: Any) -> Options:
        return {"patch_size": self.config["patch_size"] * self.config["spatial_merge_size"]}

    def expand(self, outputs: Options, processor: Any) -> str:
        rows, columns = map(int, outputs["image_sizes"][0] // self.options(processor)["patch_size"])
        grid = self.config["image_break_token"].join([self.image_token * columns] * rows)
        return f"{grid}{self.config['image_end_token']}"


# By the `model_type` in config.json.
FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVLM,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3VL),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Mistral3,
}
