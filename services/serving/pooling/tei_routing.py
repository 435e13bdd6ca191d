"""What TEI's `POST /` and `/info` mean, which depends on the model."""

from octavo.protocol import limits
from octavo.protocol.messages.pooling import PoolingInfo, wrong_task
from octavo.protocol.messages.requests import ModelInfo
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry, generates
from octavo.services.serving.pooling.answers import able_to
from octavo.services.serving.pooling.tei import (
    EmbedRequest,
    PredictRequest,
    RerankRequest,
    SimilarityRequest,
    TeiRequest,
)

_CLASSIFIER_PARAMETERS = {"top_k", "function_to_apply"}
_POOLING_NAMES = {"lasttoken": "last_token"}


def pools(info: ModelInfo) -> bool:
    return info.pooling is not None


async def root_request(registry: ModelRegistry, name: str | None, given: Json) -> type[TeiRequest] | None:
    """The kind of request that a body is, or None if it is TGI's. It takes the likeliest that a model can answer."""
    if not any(model.may(pools) for model in registry.models):
        return None
    for kind in _readings(given):
        ability = able_to(kind.task, registry) if kind else generates
        if not any(model.may(ability) for model in registry.models):
            continue
        async with registry.use(name, ability) as (model, _):
            if model.last_info and not wrong_task(kind.task if kind else "generate", model.last_info.abilities):
                return kind
    return None if registry.is_single and not registry.default.last_info else _readings(given)[0]


def _readings(given: Json) -> list[type[TeiRequest] | None]:
    """What the body could be, likeliest first. `InferenceClient` sends `parameters` for every task but embedding."""
    if "query" in given:
        return [RerankRequest]
    if isinstance(given.get("inputs"), dict):
        return [SimilarityRequest]
    if "stream" in given:
        return [None]
    if not isinstance(parameters := given.get("parameters"), dict):
        return [EmbedRequest, None, PredictRequest]
    if parameters.keys() <= _CLASSIFIER_PARAMETERS:
        return [PredictRequest, None, EmbedRequest]
    return [None, *(kind for kind in (EmbedRequest, PredictRequest) if parameters.keys() <= {*kind.__struct_fields__})]


def describe(info: ModelInfo, pooling: PoolingInfo) -> Json:
    """What `/info` has for a pooling model, over the keys that it has for any."""
    labels = {
        "id2label": dict(enumerate(pooling.labels)),
        "label2id": {one: at for at, one in enumerate(pooling.labels)},
    }
    model_type: Json
    if "embed" in pooling.tasks:
        tag, mode = "feature-extraction", "+".join(pooling.modes)
        model_type = {"embedding": {"pooling": _POOLING_NAMES.get(mode, mode)}}
    elif "score" in pooling.tasks:
        tag, model_type = "text-ranking", {"reranker": labels}
    else:
        tag, model_type = "text-classification", {"classifier": labels}
    return {
        "model_pipeline_tag": tag,
        "model_type": model_type,
        "model_dtype": info.dtype,
        "served_model_name": info.model,
        "max_batch_tokens": info.step_tokens,
        "max_batch_requests": info.max_sequences,
        "max_client_batch_size": min(limits.POOLING_INPUTS, limits.POOLED_VALUES // pooling.width),
        "auto_truncate": True,
        "tokenization_workers": 1,
    }
