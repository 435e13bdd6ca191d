"""A pooling model on real processes: tensor parallelism, replicas, and workers that die."""

import asyncio
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from octavo.protocol.actor import RunFolder
from octavo.protocol.client.connection import Connection
from octavo.protocol.client.pooling import pool
from octavo.protocol.messages.pooling import PoolingOptions
from support.pooling import TEXTS, Pooling, assert_close, random_text, save_checkpoint
from support.servers import Server


def embed(server, inputs, meanwhile=None):
    async def call():
        run = RunFolder(Path(server.record.folder))
        connection = Connection(run, run.read_settings(), "test")
        assert await connection.wait_until_serving(60)
        answer = asyncio.create_task(pool(connection, "embed", inputs, PoolingOptions()))
        if meanwhile:
            while not (await connection.status()).load.running:
                assert not answer.done()
            meanwhile()
        try:
            return np.frombuffer((await answer).values, "<f4").reshape(len(inputs), -1)
        finally:
            connection.close()

    return asyncio.run(call())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("mpnet"), "mpnet", hidden_size=48, num_attention_heads=3)


def test_two_ranks_give_the_vectors_of_one(folder):
    with Server(folder, "--tensor-parallel", 2) as server:
        assert_close(embed(server.ready(), TEXTS), Pooling(folder).embed(TEXTS))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("role", ["worker", "tokenizer"])
def test_a_request_outlives_one_of_its_two_replicas_or_its_tokenizer(folder, role):
    generator = random.Random(0)
    texts = [random_text(generator, 90) for _ in range(1500)]
    flags = ("--fake-workers", "--fake-step-ms", 5, "--replicas", 2, "--step-tokens", 256)
    with Server(folder, *flags) as server:
        server.ready().wait_until_whole()
        victim = server.pids(role)[0]
        rows = embed(server, texts, meanwhile=lambda: os.kill(victim, signal.SIGKILL))
    assert np.array_equal(rows, Pooling(folder, fake_workers=True).embed(texts))
