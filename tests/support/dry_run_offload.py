"""KV offloading in a dry run: evictions, writes, and loads from host memory and from the folder."""

import torch

from octavo.worker.offload import copies
from support.engine import Engine


class _Pinned(torch.Tensor):
    """Host memory that takes copies from the meta device, as long as they would not make the host wait."""

    def copy_(self, source, non_blocking=False):
        assert non_blocking and source.is_meta and source.is_contiguous() and self.is_contiguous()
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        return self


def pin_for_meta(host_rows=copies.host_rows):
    copies.host_rows = lambda *arguments: host_rows(*arguments).as_subclass(_Pinned)


def serve_offloaded(engine):
    prompts = [[token] * 400 for token in range(2, 5 + engine.capacity.cache_tokens // 400)]
    for prompt in prompts:
        engine.generate(prompt, 2)
    engine.runner.page_store.folder.finish_writes(60)
    for is_restarted in (False, True):
        engine = Engine(engine.runner, engine.capacity) if is_restarted else engine
        before = engine.scheduler.load().offload_hit_tokens
        assert engine.generate(prompts[0], 2).cached_tokens == 384
        assert engine.scheduler.load().offload_hit_tokens == before + 384
