"""The tokenizer of a model that may take images. A chat's images are processed before its text is encoded."""

from collections.abc import Callable
from functools import partial

from octavo.protocol.errors import TRUNCATION_HINT, ErrorInfo, RequestError
from octavo.protocol.messages.requests import Chat, Detokenize, Failed, Options, Tokenize, Update
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Lost, Peer
from octavo.services.tokenizer.images.loader import ImageLoader, Job
from octavo.services.tokenizer.images.messages import SEND_LESS, Processed, Setup
from octavo.services.tokenizer.images.pool import ProcessorPool
from octavo.services.tokenizer.images.prompts import ImagePromptEncoder
from octavo.services.tokenizer.images.sender import ImageSender
from octavo.services.tokenizer.inputs.processor import InputProcessor, Prepared, as_error_info
from octavo.services.tokenizer.inputs.prompts import PromptEncoder
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.request_state import RequestState
from octavo.services.tokenizer.tokenizer import Tokenizer


class ImageTokenizer(Tokenizer):
    def __init__(self, model: InputProcessor, encoders: EncodingPool, setup: Setup) -> None:
        super().__init__(model, encoders)
        self._family, self._loader = setup.family, ImageLoader(ProcessorPool(setup), encoders)
        # Both are by the tokenizer's ids. An encoder is kept until its request is submitted.
        self._jobs: dict[int, Job] = {}
        self._image_prompts: dict[int, ImagePromptEncoder] = {}
        self._sender = ImageSender()

    @property
    def next_work_s(self) -> float:
        return self.now_s if self._sender.has_work else super().next_work_s

    def handle_scheduler(self, message: Message) -> None:
        super().handle_scheduler(message)
        if isinstance(message, Lost):
            self._sender = ImageSender()

    def flush(self) -> tuple[list[Message], list[tuple[Peer, Message]]]:
        self._sender.flush(self._to_scheduler.append)
        return super().flush()

    def _encode(self, entry: RequestState, prompts: PromptEncoder, adapter_error: ErrorInfo | None = None) -> None:
        chat, options, encode = entry.request.prompt, entry.request.options, super()._encode
        if adapter_error or entry.id not in self._open or not (isinstance(chat, Chat) and chat.images):
            encode(entry, prompts, adapter_error)
            return

        def go_on(images: list[Processed]) -> None:
            self._preparing += 1
            self._image_prompts[entry.id] = self._with_images(prompts, images)
            encode(entry, self._image_prompts[entry.id])

        check, callback = partial(_check_fit, prompts, options), partial(self._go_on, entry, go_on)
        self._jobs[entry.id] = Job(chat.images, options.cache_salt, check, callback)
        self._loader.load(self._jobs[entry.id])

    def _submit(self, entry: RequestState, prepared: Prepared, grammar: str = "") -> None:
        submit = partial(super()._submit, entry, prepared, grammar)
        if prompts := self._image_prompts.pop(entry.id, None):
            prepared.submit.images = prompts.placed
            self._sender.add(entry.id, prompts.placed, partial(self._guarded, entry, submit))
        else:
            submit()

    def _forget(self, entry: RequestState, outcome: str | ErrorInfo) -> None:
        super()._forget(entry, outcome)
        self._image_prompts.pop(entry.id, None)
        self._sender.release(entry.id)
        if job := self._jobs.pop(entry.id, None):
            self._loader.release(job)

    def _tokenize(
        self, request: Tokenize | Detokenize, prompts: PromptEncoder, reply: Callable[[Update], None]
    ) -> None:
        tokenize = super()._tokenize
        has_room = self._encoders.pending < self._settings.max_waiting  # if not, it is refused there
        if not (has_room and isinstance(request, Tokenize) and request.chat and request.chat.images):
            tokenize(request, prompts, reply)
            return

        def release_and_reply(update: Update) -> None:
            self._loader.release(job)
            reply(update)

        def go_on(result: Callable[[], list[Processed]]) -> None:
            self._encoders.pending -= 1
            try:
                tokenize(request, self._with_images(prompts, result()), release_and_reply)
            except Exception as error:
                release_and_reply(Failed(request.id, as_error_info(error)))

        self._encoders.pending += 1
        job = Job(request.chat.images, (request.options or Options()).cache_salt, lambda _: None, go_on)
        self._loader.load(job)

    def _with_images(self, prompts: PromptEncoder, images: list[Processed]) -> ImagePromptEncoder:
        return ImagePromptEncoder(**vars(prompts), family=self._family, images=images)


def _check_fit(prompts: PromptEncoder, options: Options, images: list[Processed]) -> None:
    """Checks the newest of a request's images against what the workers and the context can hold."""
    if (capacity := prompts.capacity).images is None:
        raise RequestError("is an image, and this model takes no images")
    total = sum(image.embeddings for image in images)
    if total > prompts.max_tokens and options.truncate_prompt_tokens is None:
        reason = f"have images of at least {total} tokens, and {prompts.limit}. {SEND_LESS}{TRUNCATION_HINT}"
        raise RequestError(reason, "messages", total)
    if (count := images[-1].embeddings) > (limit := capacity.images.cache_tokens):
        raise RequestError(f"takes {count} tokens, and the limit for one image is {limit}. {SEND_LESS}")
