"""TEI's `/tokenize` and `/decode`."""

from collections.abc import Iterator

import msgspec

from octavo.protocol import limits
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import RequestError, field_names
from octavo.protocol.messages.requests import Encoding
from octavo.services.serving.json_encoding import Json, LongArray
from octavo.services.serving.models import ServedModel
from octavo.services.serving.pooling.requests import TEXTS_PER_BATCH, texts_or_ids


class _Texts(msgspec.Struct, forbid_unknown_fields=True):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


class _Ids(msgspec.Struct, forbid_unknown_fields=True):
    ids: object
    skip_special_tokens: bool = True


async def tokenize(model: ServedModel, given: Json) -> LongArray:
    body, info = parse(without_nulls(given), _Texts), model.info.pooling
    assert info
    name = info.default_prompt_name if body.prompt_name is None else body.prompt_name
    if name is not None and name not in info.prompts:
        raise RequestError(f"is not one of the model's prompts: {', '.join(info.prompts) or 'none'}", "prompt_name")
    prompt = "" if name is None else info.prompts[name]
    texts = [prompt + text for text in ([body.inputs] if isinstance(body.inputs, str) else body.inputs)]
    with field_names({"prompt": "inputs"}):
        encodings = await model.connection.tokenize(texts, body.add_special_tokens, with_names=True)
    return LongArray.of(map(LongArray.of, map(_tokens, texts, encodings)))


def _tokens(text: str, found: Encoding) -> Iterator[Json]:
    """A special token that the tokenizer added has no place in the text."""
    utf8 = text.encode()
    for token_id, name, start, stop in zip(found.token_ids, found.names, found.starts, found.stops, strict=True):
        if stop:
            yield {"id": token_id, "text": utf8[start:stop].decode(), "special": False, "start": start, "stop": stop}
        else:
            yield {"id": token_id, "text": name, "special": True, "start": None, "stop": None}


async def decode(model: ServedModel, given: Json) -> LongArray:
    body = parse(without_nulls(given), _Ids)
    listed = texts_or_ids(body.ids, "ids")
    if len(id_lists := [one for one in listed if not isinstance(one, str)]) < len(listed):
        raise RequestError("must be a list of token ids, or a list of such lists", "ids")
    if len(id_lists) > limits.TEXTS_TO_TOKENIZE:
        raise RequestError(f"has {len(id_lists)} lists, and the limit is {limits.TEXTS_TO_TOKENIZE}", "ids")
    if (total := sum(map(len, id_lists))) > limits.TOKENS_TO_DECODE_FLOOR:
        raise RequestError(f"has {total} tokens, and the limit is {limits.TOKENS_TO_DECODE_FLOOR}", "ids")
    with field_names({"tokens": "ids"}):
        texts = [await model.connection.detokenize(list(one), body.skip_special_tokens) for one in id_lists]
    return LongArray.of(texts, TEXTS_PER_BATCH)
