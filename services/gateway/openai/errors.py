"""Errors in OpenAI's shape."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web

from octavo.protocol import limits
from octavo.protocol.errors import GenerationError, RequestError, ServingError
from octavo.services.gateway.bodies import json_reply

log = logging.getLogger(__name__)

_STATUS = {"invalid": 400, "unknown": 404, "overloaded": 429, "unavailable": 503, "failed": 500}
_TYPES = {"invalid": "invalid_request_error", "unknown": "invalid_request_error", "overloaded": "rate_limit_error"}


class ForbiddenError(RequestError):
    pass


def error_body(error: ServingError) -> dict[str, object]:
    code = "model_not_found" if error.kind == "unknown" else error.kind
    kind = _TYPES.get(error.kind, "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.field or None, "code": code}}


@web.middleware
async def middleware(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ServingError as error:
        status = 403 if isinstance(error, ForbiddenError) else _STATUS[error.kind]
        return json_reply(error_body(error), status, {"Retry-After": "1"} if status in (429, 503) else None)
    except web.HTTPException as error:
        too_large = f"the body is larger than the limit of {limits.BODY_BYTES} bytes"
        reason = too_large if error.status == 413 else f"{error.reason}: {request.method} {request.raw_path[:200]}"
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return json_reply(error_body(RequestError(reason)), error.status, allowed)
    except ConnectionError:
        return web.Response(status=499)  # the client hung up, so no one reads this
    except Exception as error:
        log.exception("a request failed in the gateway")
        return json_reply(error_body(GenerationError(f"internal error: {type(error).__name__}")), 500)
