import pytest

from support.models import CHAT_TEMPLATE, SMOL, save_model
from support.servers import Server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder, with a byte tokenizer, no EOS and a long context."""
    return save_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """Only a configuration. With `--fake-workers` it starts in under a second, and takes token ids."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "config.json").write_text('{"vocab_size": 1000, "max_position_embeddings": 1000000}')
    return str(folder)


@pytest.fixture(scope="session")
def _tiny_server(tiny):
    with Server(tiny) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def _smol_server():
    with Server(SMOL) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def hashing_server(tiny):
    """Fake workers behind a real tokenizer: an answer is a hash of its whole prompt, and holds every kind of byte."""
    flags = ("--fake-workers", "--chat-template", CHAT_TEMPLATE, "--max-length", 1_000_000, "--served-model-name", "m")
    with Server(tiny, *flags, "--max-waiting", 64) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def tiny_adapter(tiny, tmp_path_factory):
    from support.adapters import KINDS, save_adapter

    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"), **KINDS["rank 5, all linear"])


@pytest.fixture(scope="session")
def tuned_server(tiny, tiny_adapter):
    with Server(tiny, "--chat-template", CHAT_TEMPLATE, "--lora", f"tuned={tiny_adapter}") as server:
        yield server.ready()


@pytest.fixture
def tiny_server(_tiny_server):
    yield _tiny_server
    _tiny_server.assert_healthy()


@pytest.fixture
def smol_server(_smol_server):
    yield _smol_server
    _smol_server.assert_healthy()
