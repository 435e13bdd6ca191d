"""One server for these tests, over a tiny AWQ Llama."""

import pytest

from support.quantised import save_packed
from support.servers import Server
from support.triton import Triton


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return save_packed(tmp_path_factory.mktemp("awq"), "awq")


@pytest.fixture(scope="session")
def floats(folders):
    return folders[1]


@pytest.fixture(scope="session")
def _server(folders):
    longer = '{"max_position_embeddings": 16384}'
    with Server(folders[0], "--grpc-port", 0, "--dtype", "float32", "--hf-overrides", longer) as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    yield _server
    _server.assert_healthy()


@pytest.fixture(params=["http", "grpc"])
def either(request, server):
    with Triton(request.param, server.url if request.param == "http" else server.record.grpc_address) as triton:
        yield triton


@pytest.fixture
def triton(server):
    with Triton("grpc", server.record.grpc_address) as triton:
        yield triton
