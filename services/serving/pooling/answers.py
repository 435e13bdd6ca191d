"""Answers a pooling request of any API. The gateway's routes and batch files both call this."""

import secrets
from collections.abc import Sequence
from typing import Any, Literal

from octavo.protocol.client.pooling import PoolingInput, pool
from octavo.protocol.errors import TRUNCATION_HINT, RequestError, indexed_field_names
from octavo.protocol.messages.pooling import Task, wrong_task
from octavo.protocol.messages.requests import ModelInfo
from octavo.services.serving.errors import StatusError
from octavo.services.serving.models import Ability, ModelRegistry, ServedModel
from octavo.services.serving.pooling import cohere, openai
from octavo.services.serving.pooling.requests import PoolingRequest, Result

# The routes that a line of a batch file may name too.
ENDPOINTS: dict[str, type[PoolingRequest]] = {
    **dict.fromkeys(("/v1/embeddings", "/embeddings"), openai.EmbeddingRequest),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), cohere.RerankRequest),
    **dict.fromkeys(("/score", "/v1/score"), openai.ScoreRequest),
    "/classify": openai.ClassifyRequest,
}


def able_to(task: Task, registry: ModelRegistry) -> Ability:
    """Whether a model should get a request that names none. A reranker classifies only if no other model could."""

    def is_made_for_task(info: ModelInfo) -> bool:
        return info.pooling is not None and info.pooling.tasks[0] == task

    def ability(info: ModelInfo) -> bool:
        others = (model.may(is_made_for_task) for model in registry.models)
        return is_made_for_task(info) or not (wrong_task(task, info.pooling) or any(others))

    return ability


def require_task(model: ServedModel, task: Task | Literal["generate"]) -> None:
    """The wrong task is a 400, even in an API that has another status for an invalid request."""
    if reason := wrong_task(task, model.info.abilities):
        error = StatusError(reason.replace("this model", repr(model.name), 1), 400)
        error.field = "model"
        raise error


async def answer(registry: ModelRegistry, body: PoolingRequest) -> tuple[Any, Result]:
    """Returns the reply, to be written as JSON, and what it was made from. Cancelling it aborts the request."""
    inputs, reply_id = body.model_inputs(), f"{body.id_prefix}-{body.request_id or secrets.token_hex(16)}"
    async with registry.use(body.model, able_to(body.task, registry)) as (model, adapter):
        require_task(model, body.task)
        info = model.info.pooling
        assert info
        options = body.options(info)
        options.adapter, query = adapter, body.shared_query()
        with indexed_field_names({"adapter": "model"} | body.api_names()):
            try:
                if options.add_special_tokens:
                    await _check_special_tokens(model, inputs)
                pooled = await pool(model.connection, body.task, inputs, options, query=query, reply_id=reply_id)
            except RequestError as error:
                error.reason = error.reason.replace(TRUNCATION_HINT, body.truncation_hint)
                raise
    result = Result(reply_id, body.model or model.name, pooled, info.labels)
    return body.reply(result), result


async def _check_special_tokens(model: ServedModel, inputs: Sequence[PoolingInput]) -> None:
    """Refuses token ids that lack the special tokens which the model's tokenizer puts around every text.

    Such ids are most likely another tokenizer's, and would give wrong vectors with no sign of it.
    """
    id_lists = [(index, one) for index, one in enumerate(inputs) if not isinstance(one, str | tuple)]
    if not id_lists:
        return
    try:
        [empty] = await model.connection.tokenize([""], add_special_tokens=True)
    except RequestError:  # the model has no tokenizer
        return
    special = empty.token_ids
    for index, token_ids in id_lists if special else ():
        if not {*special} <= {*token_ids[: len(special)], *token_ids[-len(special) :]}:
            raise RequestError(
                f"lacks the model's special tokens {special} at its ends, so these ids may be another tokenizer's. "
                "Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
                "Or set add_special_tokens to false, and the ids are taken as they are",
                f"input[{index}]",
            )
