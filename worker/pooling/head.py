"""Loads what follows pooling: a classifier, a language model's rows for two tokens, or a folder's own modules."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from octavo.protocol.errors import StartupError
from octavo.protocol.pooling.config import Dense, LayerNorm, PoolingConfig
from octavo.protocol.pooling.sentence_transformers import in_module
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.layers.embedding import UnloadedHead
from octavo.worker.layers.heads import HeadLayer, head_linear, head_norm, read_rows
from octavo.worker.loader.checkpoint import Checkpoint, RandomWeights
from octavo.worker.loader.loader import Loader
from octavo.worker.models.base import CausalLM, Model
from octavo.worker.models.config import ModelConfig
from octavo.worker.models.encoder import EncoderConfig

_ACTIVATIONS: dict[str, Callable[[], HeadLayer]] = {
    one.__name__: one for one in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


def load_head(
    pooling: PoolingConfig, config: ModelConfig, model: Model, size: int, loader: Loader, files: ModelFiles
) -> list[HeadLayer]:
    """`size` is that of a hidden state. `loader` reads the whole checkpoint, in float32."""
    if pooling.head == "tokens":
        return [_logit_difference(pooling, model, loader, files)]
    if pooling.head == "classifier" and isinstance(config, EncoderConfig):
        return config.classifier(loader, len(pooling.labels))
    if pooling.head == "classifier":
        return [head_linear(loader, "score", size, len(pooling.labels), bias=loader.has("score.bias"))]
    layers: list[HeadLayer] = []
    size *= len(pooling.modes)
    for module in pooling.modules:
        if isinstance(module, Dense):
            layers.append(_dense(module, size, _module_loader(module.path, loader, files)))
            size = module.out_features
        elif isinstance(module, LayerNorm):
            layers.append(head_norm(_module_loader(module.path, loader, files), "norm", size))
        else:
            layers.append(functional.normalize)
    return layers


def _module_loader(path: str, loader: Loader, files: ModelFiles) -> Loader:
    if isinstance(loader.source, RandomWeights):
        return loader
    names = [in_module(path, name) for name in ("model.safetensors", "pytorch_model.bin")]
    if not (found := next(filter(None, map(files.top_folder().fetch, names)), None)):
        raise StartupError(f"{files.model} has no weights for its module {path}: looked for {', '.join(names)}")
    return Loader(Checkpoint(f"{files.model}/{path}", [found]), loader.shard, loader.layout, None)


def _dense(module: Dense, size: int, loader: Loader) -> HeadLayer:
    file, (package, _, name) = in_module(module.path, "config.json"), module.activation_function.rpartition(".")
    if not package.startswith("torch.") or name not in _ACTIVATIONS:
        supported = ", ".join(_ACTIVATIONS)
        raise StartupError(f"{file}: the activation {package}.{name} is not supported. These are: {supported}")
    if module.in_features != size:
        raise StartupError(f"{file}: in_features is {module.in_features}, but the module before it gives {size}")
    linear, activation = head_linear(loader, "linear", size, module.out_features, module.bias), _ACTIVATIONS[name]()
    if not module.use_residual:
        return lambda x: activation(linear(x))
    keeps_size = size == module.out_features
    residual = nn.Identity() if keeps_size else head_linear(loader, "residual", size, module.out_features, bias=False)
    return lambda x: activation(linear(x)) + residual(x)


def _logit_difference(pooling: PoolingConfig, model: Model, loader: Loader, files: ModelFiles) -> HeadLayer:
    if not (isinstance(model, CausalLM) and isinstance(model.lm_head, UnloadedHead)):
        raise StartupError("only a decoder can score by the logits of tokens")
    stored = model.lm_head.stored
    token_ids = [one if isinstance(one, int) else _token_id(one, files) for one in pooling.score_tokens]
    if outside := [one for one in token_ids if not 0 <= one < stored.outputs]:
        raise StartupError(f"the token {outside[0]}, whose logit is the score, is outside the vocabulary")
    weight = torch.cat([read_rows(loader, stored, range(one, one + 1)) for one in token_ids])
    return partial(_score, weight, model.softcap)


def _score(weight: Tensor, softcap: float | None, x: Tensor) -> Tensor:
    logits = functional.linear(x, weight)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return logits[:, :1] - logits[:, 1:].sum(1, keepdim=True)


def _token_id(token: str, files: ModelFiles) -> int:
    from tokenizers import Tokenizer

    path = files.fetch("tokenizer.json")
    token_id: int | None = Tokenizer.from_file(str(path)).token_to_id(token) if path else None
    if token_id is None:
        raise StartupError(f"scores need the logit of {token!r}, and {files.model} has no tokenizer.json that lists it")
    return token_id
