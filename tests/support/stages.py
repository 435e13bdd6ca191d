"""Pipelines whose sampling rank is in this process, beside the scheduler. The other ranks are kept between models."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from torch import distributed

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.adapters import FetchAdapter
from octavo.protocol.messages.steps import Step
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.pipeline.startup import choose_phases
from octavo.worker.startup.startup import start_runner
from support.engine import Engine


def start_stage(settings, rank, folder):
    phases = choose_phases(settings, read_pooling(settings, ModelFiles(settings.model, None)))
    started = start_runner(settings, rank, folder, phases=phases)
    for cache in started.runner.kv_cache.tensors:  # no kernel may read what it has not written
        cache.untyped_storage().fill_(0xFF)
    return started


class PipelineEngine(Engine):
    """The other ranks get each message as soon as the scheduler sends it, and so run ahead of this one."""

    others = ()

    def flush(self):
        messages = super().flush()
        for _, message in messages:
            for other in self.others:
                _send(other.stdin, message)
        return messages


class OtherRanks:
    def __init__(self, count):
        options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        self._command, self._options, self._count = [sys.executable, "-m", "support.stages"], options, count
        self._open()

    def _open(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._processes = [subprocess.Popen(self._command, **pipes, **self._options) for _ in range(self._count)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()

    @contextlib.contextmanager
    def engine(self, model, stages=2, **given):
        """Its `stage_bytes` are each rank's weights and KV."""
        defaults = {"device": "cpu", "step_tokens": 24, "max_length": 128, "kv_cache_tokens": 2048, "max_sequences": 16}
        defaults |= {} if "quantize" in given else {"dtype": "float32"}
        settings = Settings(model=str(model), pipeline_parallel=stages, **defaults | given)
        own = settings.ranks - settings.tensor_parallel
        others = dict(zip((rank for rank in range(settings.ranks) if rank != own), self._processes, strict=False))
        try:
            with (folder := tempfile.TemporaryDirectory()):
                for rank, other in others.items():
                    _send(other.stdin, (settings, rank, Path(folder.name)))
                engine = PipelineEngine(*(started := start_stage(settings, own, Path(folder.name))))
                engine.run_folder, engine.others = folder, list(others.values())
                engine.stage_bytes = [pickle.load(other.stdout) for other in engine.others]
                engine.stage_bytes.insert(own, _sizes(started))
                yield engine
                for other in engine.others:
                    _send(other.stdin, None)
                engine.runner.forget_sequences()
                assert [pickle.load(other.stdout) for other in engine.others] == ["done"] * len(others)
        except BaseException:  # they may be waiting for this rank
            self.close()
            self._open()
            raise
        finally:
            if distributed.is_initialized():
                distributed.destroy_process_group()


def _sizes(started):
    return started.weight_bytes, started.runner.kv_cache.page_bytes


def _send(pipe, value):
    pickle.dump(value, pipe)
    pipe.flush()


def _follow(runner):
    cache = runner.executor.adapters.cache
    while (message := pickle.load(sys.stdin.buffer)) is not None:
        if isinstance(message, Step):
            runner.launch(message).reply()
        elif isinstance(message, FetchAdapter):
            cache.fetch(message.digest, (answers := []).append)
            while not answers:
                wait([cache.wake_fd])
                cache.collect()
    runner.forget_sequences()


if __name__ == "__main__":
    while True:
        started = start_stage(*pickle.load(sys.stdin.buffer))
        _send(sys.stdout.buffer, _sizes(started))
        _follow(started.runner)
        _send(sys.stdout.buffer, "done")
        distributed.destroy_process_group()
