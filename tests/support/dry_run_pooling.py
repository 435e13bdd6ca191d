"""The GPU dry run of a pooling model. Import it before `dry_run.move_to_meta`, which patches the loaded modules."""

import random

from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import PoolingParams, Submit
from octavo.protocol.transport import codec
from octavo.worker.loader.sharding import Shard
from support import dry_run
from support.engine import CLIENT, Engine, Outcome
from support.pooling import start_pooling


def serve(compiled, capability, settings, requests):
    """Starts every rank, and gives them inputs of all lengths, with and without adapters."""
    compiled.clear()
    ranks, ints = settings.tensor_parallel, []
    every = [dry_run.RecordedTensorParallel(Shard(rank, ranks), ints) for rank in range(ranks)]
    started, *followers = (start_pooling(settings, "unused", one.shard.rank, one) for one in every)
    warm, engine, pick = dict(compiled), Engine(*started), random.Random(0)
    compiled.clear()
    longest = min(engine.capacity.max_length - 1, 9000)
    for number in range(requests):
        length = pick.choice([1, 2, 16, 17, pick.randint(1, min(300, longest)), pick.randint(1, longest), longest])
        params = PoolingParams(length // 3, length // 2, reuses_prefix=not engine.capacity.is_encoder_only)
        submit = Submit(number, codec.pack([pick.randrange(2)] * length), 1, 1, SamplingParams(), pooling=params)
        submit.adapter, engine.outcomes[number] = pick.choice([None, None, "a", "b", "c"]), Outcome(number, [])
        engine.scheduler.handle(CLIENT, submit)
        if pick.random() < 0.5:
            engine.turn()
    engine.finish()
    assert all(one.endings == [None] for one in engine.outcomes.values()), [*engine.outcomes.values()]
    for own, follower in zip(every[1:], followers, strict=True):
        dry_run.follow(follower.runner, engine)
        assert own.collectives == every[0].collectives
    dry_run.check_kernels(compiled, warm, capability)
