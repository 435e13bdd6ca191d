"""Tiny pooling models, and a real tokenizer, scheduler and runner that serve one in this process."""

import json
import string
import tempfile
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.pooling import Pool, Pooled, PooledRows, PoolingOptions, TokenIds
from octavo.protocol.messages.requests import Failed, ModelInfo
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Hello
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.pooling.processor import PoolingProcessor
from octavo.services.tokenizer.pooling.tokenizer import PoolingTokenizer
from octavo.services.tokenizer.vocabulary import load_vocabulary
from octavo.worker.pooling.fake import InstantPoolingRunner, fake_pooling_capacity
from octavo.worker.startup.pooling import PoolingStartup
from octavo.worker.startup.startup import start_runner
from support.engine import CLIENT, Engine

MINILM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODER_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")
TEXTS = ["A fox.", "", "The quick brown fox jumps over the lazy dog, twice over.", "With <pad> and </s> in it", "x"]
PAIRS = [(first, second) for first in TEXTS[:3] for second in TEXTS[1:4]]
RERANKER_TEMPLATE = "<s>{% for one in messages %}{{ one.role }}: {{ one.content }}</s>{% endfor %}<s>yes or no?"
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")
_SIZES = {"vocab_size": 300, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "pad_token_id": 1}
_OWN_SIZES = {
    "distilbert": {"hidden_dim": 48},
    "roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
}


def save_tokenizer(folder, family, **options):
    """A token for each byte, and for "yes" and "no", between the special tokens that the family's own would add."""
    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = {
        "bert": processors.BertProcessing(("</s>", 2), ("<s>", 0)),
        "qwen3": processors.TemplateProcessing("$A </s>", "$A $B </s>", [("</s>", 2)]),
    }.get(family, processors.RobertaProcessing(("</s>", 2), ("<s>", 0)))
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    special = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    options = special | {"model_input_names": names, "model_max_length": 96} | options
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)


def save_checkpoint(folder, family="bert", head="", tokenizer=None, **overrides):
    """A tiny random model. `head` ends the name of its `AutoModel` class."""
    sizes = _SIZES | {"intermediate_size": 48, "max_position_embeddings": 128} | _OWN_SIZES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    model, generator = getattr(transformers, f"AutoModel{head}").from_config(config), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 1.0 if "relative" in name else 0.2, generator=generator)
    model.save_pretrained(folder)
    save_tokenizer(folder, family, **tokenizer or {})
    return str(folder)


def write_json(folder, name, content):
    (path := Path(folder, name)).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def random_text(generator, most_chars):
    return "".join(generator.choices(string.ascii_letters + " " * 8, k=generator.randint(0, most_chars)))


def start_pooling(settings, run_folder, rank=0, rendezvous=None):
    phases = partial(PoolingStartup, read_pooling(settings, ModelFiles(settings.model)))
    return start_runner(settings, rank, Path(run_folder), rendezvous, phases=phases)


class Pooling(Engine):
    """`updates` has all that the tokenizer has told its one client."""

    def __init__(self, model, started=None, **options):
        settings, self.run_folder = (
            Settings(model=str(model), **{"device": "cpu"} | options),
            tempfile.TemporaryDirectory(),
        )
        config = read_pooling(settings, files := ModelFiles(settings.model))
        processor = PoolingProcessor.load(settings, files, load_vocabulary(settings, files), config)
        if settings.fake_workers:
            started = InstantPoolingRunner(capacity := fake_pooling_capacity(settings, files, config), 0), capacity
        super().__init__(*started or start_pooling(settings, self.run_folder.name), max_waiting=settings.max_waiting)
        self.encoders, self.updates = EncodingPool(), []
        self.tokenizer = PoolingTokenizer(processor, self.encoders)
        self.scheduler.serve_adapters(settings, AdapterStore(Path(self.run_folder.name)))
        self.tokenizer.handle_client(CLIENT, Hello("client", 0))
        self.scheduler.handle(CLIENT, Hello("tokenizer", 0))
        self._for_worker = []
        self._for_worker = self.flush()

    def flush(self):
        """Passes messages between the tokenizer and the scheduler until both are quiet. Returns the worker's."""
        while self.exchange():
            pass
        to_worker, self._for_worker = self._for_worker, []
        return to_worker

    def exchange(self):
        """Passes messages once each way, and returns whether the tokenizer got any."""
        while self.encoders.pending:
            wait([self.encoders.wake_fd])
            self.encoders.collect()
        to_scheduler, to_client = self.tokenizer.flush()
        for _, message in to_client:
            if isinstance(message, ModelInfo):
                self.info = message
            else:
                self.updates += message.updates
        for message in to_scheduler:
            self.scheduler.handle(CLIENT, message)
        is_busy = False
        for peer, message in self.scheduler.flush():
            if peer == CLIENT:
                self.tokenizer.handle_scheduler(message)
                is_busy = True
            elif type(message).__name__ != "Joined":
                self._for_worker.append((peer, message))
        return is_busy

    def send(self, task, inputs, query=None, upload=None, **options):
        """Returns the request's id."""
        inputs = [TokenIds(codec.pack(one)) if isinstance(one, list) else one for one in inputs]
        request = Pool(next(self._ids), task, inputs, PoolingOptions(**options), query, upload)
        self.tokenizer.handle_client(CLIENT, request)
        return request.id

    def ending(self, request_id):
        return next((one for one in self.updates if one.id == request_id and isinstance(one, Pooled | Failed)), None)

    def rows(self, request_id):
        """Runs the request to its end, and returns its rows or raises its error."""
        while self.turn() and not self.ending(request_id):
            pass
        if isinstance(ending := self.ending(request_id), Failed):
            raise ending.error.exception()
        self.last = ending
        parts = [one.values for one in self.updates if one.id == request_id and isinstance(one, PooledRows)]
        return np.frombuffer(b"".join(parts), "<f4").reshape(-1, ending.width)

    def embed(self, inputs, **options):
        return self.rows(self.send("embed", inputs, **options))

    def classify(self, inputs, **options):
        return self.rows(self.send("classify", inputs, **options))

    def score(self, inputs, **options):
        return self.rows(self.send("score", inputs, **options))[:, 0]


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=tolerance)
