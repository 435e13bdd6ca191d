import os
import tempfile

import pytest
import zmq
from msgspec.structs import replace

from octavo.protocol import limits
from octavo.protocol.messages.requests import Abort, Generate, Options
from octavo.protocol.transport import sockets
from octavo.protocol.transport.keys import make_keys, read_keys
from octavo.protocol.transport.sockets import ClientSocket, Hello, Lost, ServerSocket, Welcome
from support.servers import wait_until

# A pair from `octavo keygen`, made for these tests alone.
FORMAT_1_KEYS = {
    "scheduler": ("W-K7J(OAWBFKaL<{@zsb]U(9Z60]:Ei=5&:(Q28!", "v8m8LN4+K}CpTF9SK%=p+t.{atfM3(CS4E&FuhTh"),
    "worker": ("QXHNzTKgdR{AuSQ)j.)k3(Z:w.&.]K>GkwJ>.@I$", "(qPp}9P+qV?hKZ4*[w1xVcDoZX.nApoJI2%jzcJI"),
}


class Pair:
    def __init__(self, address):
        self.address, self.at_hub, self.at_link = address, [], []
        self.link = ClientSocket(address, "test", Abort | Generate)  # before its hub: either may start first
        self.hub = ServerSocket(address, Abort)

    def pump_hub(self):
        for self.peer, message in self.hub.receive():  # noqa: B020
            self.at_hub.append(message)

    def until(self, condition, hub=True, link=True):
        def turn():
            if hub:
                self.pump_hub()
            if link:
                self.at_link += self.link.receive()
            return condition()

        wait_until(turn, 20)
        return self


def kinds(messages):
    return [type(message) for message in messages]


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(sockets, "BEAT_S", 0.05)
    pairs = []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:

        def make():
            pairs.append(pair := Pair(f"ipc://{folder}/hub"))
            return pair.until(lambda: pair.link.up)

        yield make
        for pair in pairs:
            pair.hub.close()
            if not pair.link.socket.closed:
                pair.link.close()


def test_a_paused_receiver_loses_nothing_in_either_direction(connect):
    pair, sent = connect(), [Abort(number) for number in range(10_000)]
    for message in sent:
        pair.link.send(message)
        pair.hub.send(pair.peer, message)
    pair.until(lambda: len(pair.at_hub) == len(pair.at_link) == 10_001)
    assert pair.at_hub == [Hello("test", 0), *sent]
    assert pair.at_link == [Welcome(0), *sent]


def test_a_link_greets_a_restarted_hub_and_nothing_stale_gets_in(connect):
    pair = connect()
    pair.hub.close()
    pair.until(lambda: not pair.link.up, hub=False)
    pair.link.send(Abort(1))
    pair.hub = ServerSocket(pair.address, Abort)
    pair.until(lambda: pair.link.up).link.send(Abort(2))
    pair.until(lambda: Abort(2) in pair.at_hub)
    assert kinds(pair.at_link) == [Welcome, Lost, Welcome]
    assert pair.at_hub == [Hello("test", 0), Hello("test", 1), Abort(2)]


def test_a_hub_notices_a_peer_that_vanishes_without_a_word(connect):
    pair = connect()
    pair.link.up = False
    pair.link.close()
    assert kinds(pair.until(lambda: len(pair.at_hub) == 2, link=False).at_hub) == [Hello, Lost]


def test_a_link_gives_up_on_a_silent_hub(connect):
    pair = connect()
    assert "silent" in pair.until(lambda: not pair.link.up, hub=False).at_link[-1].reason
    assert kinds(pair.until(lambda: pair.link.up).at_hub) == [Hello, Lost, Hello]


def test_a_reader_too_far_behind_is_told_and_sees_no_gap(connect, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_FRAMES", 50)
    pair = connect()
    for number in range(2000):
        pair.hub.send(pair.peer, Generate(number, "x" * 10_000, Options(), False))
    pair.until(lambda: kinds(pair.at_link).count(Welcome) == 2)
    *received, lost, _ = pair.at_link[1:]
    assert [message.id for message in received] == list(range(len(received)))
    assert isinstance(lost, Lost)
    assert len(received) < 2000


def test_junk_is_counted_an_oversized_frame_is_cut_off_and_the_session_goes_on(connect):
    pair = connect()
    with zmq.Context.instance().socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(pair.address)
        stranger.send_multipart([b"", b"junk"])
        stranger.send(b"\x92\x04\x90")
        pair.until(lambda: pair.hub.dropped_frames == 2)
        assert b"protocol version 4" in stranger.recv()
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as disconnects:
            stranger.send(bytes(limits.FRAME_BYTES + 1))
            assert disconnects.poll(20_000)
            stranger.disable_monitor()
    pair.link.send(Abort(1))
    assert pair.until(lambda: len(pair.at_hub) == 2).at_hub[1] == Abort(1)


def test_a_hub_whose_file_is_deleted_listens_again_and_still_keeps_strangers_off_its_port(connect, tmp_path):
    for side, (secret, trusts) in FORMAT_1_KEYS.items():
        (tmp_path / side).write_text(f'{{"format":1,"side":"{side}","secret":"{secret}","trusts":"{trusts}"}}\n')
    pair, (ours, theirs) = connect(), (read_keys(str(tmp_path / side), side) for side in FORMAT_1_KEYS)
    port = pair.hub.open_to_hosts("127.0.0.1:0", ours)
    os.unlink(pair.address.removeprefix("ipc://"))
    local = ClientSocket(pair.address, "local", Abort)
    pair.until(lambda: list(local.receive()))
    forged = replace(make_keys()[1], trusts=theirs.trusts)
    keys = {"host": theirs, "stranger": forged, "plain": None}
    links = {name: ClientSocket(f"tcp://127.0.0.1:{port}", name, Abort, own) for name, own in keys.items()}
    pair.until(
        lambda: [list(link.receive()) for link in links.values()] and links["stranger"].refused and links["host"].up
    )
    assert pair.at_hub == [Hello(name, 0) for name in ("test", "local", "host")]
    for link in (local, *links.values()):
        link.close()
