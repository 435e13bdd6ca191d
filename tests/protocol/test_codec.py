import contextlib
import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.protocol import limits
from octavo.protocol.messages.requests import Abort, Generate, Options
from octavo.protocol.messages.steps import Step
from octavo.protocol.transport import codec

decoder = codec.Decoder(Generate | Abort)
numbers = st.integers(-(2**63), 2**63 - 1)
options = st.builds(
    Options,
    temperature=st.none() | st.floats(allow_nan=False),
    logit_bias=st.dictionaries(numbers, st.floats(allow_nan=False)),
    stop_strings=st.lists(st.text()),
)
requests = st.builds(Generate, numbers, st.text() | st.lists(numbers), options, st.booleans())


@given(requests)
def test_a_message_survives_the_wire(request):
    assert decoder.decode(codec.encode(request)) == request


def test_a_frame_is_plain_msgpack_with_its_version_first():
    assert msgspec.msgpack.decode(codec.encode(Abort(7))) == [3, ["Abort", 7, None]]


@given(requests, st.data())
def test_a_damaged_frame_decodes_to_an_accepted_type_or_is_refused(request, data):
    frame = bytearray(codec.encode(request))
    place = data.draw(st.integers(0, len(frame) - 1))
    with pytest.raises(codec.FrameError):
        decoder.decode(bytes(frame[:place]))
    assert decoder.decode(bytes(frame)) == request
    frame[place] = data.draw(st.integers(0, 255))
    with contextlib.suppress(codec.FrameError):
        assert isinstance(decoder.decode(bytes(frame)), Generate | Abort)


@pytest.mark.parametrize(
    "frame",
    [b"", pickle.dumps(Abort(1)), codec.encode(Step(0, b"", [], b"", b"", b"", 0)), b"\x92\x03" + b"\x91" * 100_000],
    ids=["empty", "pickle", "another socket's message", "deep nesting"],
)
def test_junk_is_refused(frame):
    with pytest.raises(codec.FrameError):
        decoder.decode(frame)


def test_another_version_is_named():
    with pytest.raises(codec.VersionError, match="version 4"):
        decoder.decode(msgspec.msgpack.encode([4, ["Abort", 7]]))


def test_an_oversized_message_is_refused_before_it_is_sent():
    with pytest.raises(codec.FrameError, match=str(limits.FRAME_BYTES)):
        codec.encode(Generate(0, "x" * limits.FRAME_BYTES, Options(), False))
