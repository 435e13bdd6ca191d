"""Reads the images of a request that came from a client, who may name no local file and only allowed hosts."""

from functools import partial
from typing import TypeVar

from octavo.protocol import limits
from octavo.protocol.client.images.parts import attach_images
from octavo.protocol.client.images.urls import read_url
from octavo.protocol.messages.requests import Chat
from octavo.services.serving.models import ModelRegistry, ServedModel

P = TypeVar("P")


async def with_images(prompt: P, model: ServedModel) -> P | Chat:
    read = partial(read_url, allowed_domains=model.settings.allowed_media_domain)
    return await attach_images(prompt, model.info, read)


def chat_body_bytes(registry: ModelRegistry) -> int:
    """The limit for a body that holds a chat. It is higher unless no model can take images."""
    may_have_images = any(model.last_info is None or model.last_info.takes_images for model in registry.models)
    return limits.IMAGE_BODY_BYTES if may_have_images else limits.BODY_BYTES
