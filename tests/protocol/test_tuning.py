"""The record that `octavo tune` leaves for `octavo serve`."""

import pytest
import torch
from msgspec.structs import replace

from octavo.protocol.config.settings import Settings
from octavo.protocol.config.tuning import Choice, Shape, Target, Tuning, load_tuning, save_tuning
from octavo.worker.kernels import cards
from octavo.worker.startup.gpu.paths import tuning_target

TARGET = Target("NVIDIA L4", {"hidden_size": 4096}, {"torch": "2.13.0", "triton": "3.7.1"})
TUNING = Tuning(("cudnn",), (Choice(Shape("packed", "int4", 4096, 4096, (128,)), 16, (16, 64, 4, 2, 1)),))


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_TUNING_DIR", str(tmp_path / "new folder"))
    save_tuning(TARGET, TUNING)


def test_a_record_serves_only_its_own_card_and_shapes(caplog):
    caplog.set_level("INFO")
    assert (load_tuning(TARGET), caplog.text) == (TUNING, "")
    assert load_tuning(replace(TARGET, card="NVIDIA A10")) is None
    assert load_tuning(replace(TARGET, shapes={"hidden_size": 1024})) is None
    assert [(one.levelname, "`octavo tune`" in one.message) for one in caplog.records] == [("INFO", True)] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:100],
        lambda whole: b"",
        lambda whole: b"\xff" + whole,
        lambda whole: whole.replace(b"NVIDIA", b"\xff"),
        lambda whole: whole.replace(b"cudnn", b"unheard-of"),
        lambda whole: whole.replace(b'"format": 1', b'"format": 2'),
    ],
)
def test_a_damaged_record_is_passed_over_with_a_warning(damage, caplog):
    TARGET.path.write_bytes(damage(TARGET.path.read_bytes()))
    assert load_tuning(TARGET) is None
    assert f"{TARGET.path} cannot be read" in caplog.text


def test_an_outdated_record_is_passed_over_and_then_replaced(caplog):
    newer = replace(TARGET, versions=TARGET.versions | {"triton": "3.8.0"})
    assert load_tuning(newer) is None
    assert "triton 3.7.1, now 3.8.0" in caplog.text
    save_tuning(newer, Tuning())
    assert (load_tuning(newer), list(newer.path.parent.iterdir())) == (Tuning(), [newer.path])


def test_a_fine_tune_shares_the_record_of_its_base(monkeypatch):
    pytest.importorskip("triton", reason="Triton runs on Linux only")
    monkeypatch.setattr(cards, "name", lambda _: "NVIDIA L4")
    base = {"model_type": "llama", "hidden_size": 4096, "vocab_size": 128256, "eos_token_id": 128001}

    def path(config, **settings):
        return tuning_target(Settings(model="m", **settings), base | config, torch.device("cpu"), torch.bfloat16).path

    assert path({}) == path({"vocab_size": 128258, "eos_token_id": [1, 2], "_name_or_path": "mine"}, max_length=99)
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    others = [path({"hidden_size": 2048}), path(awq), path({}, quantize="int8"), path({}, tensor_parallel=2)]
    others += [path({"quantization_config": {"quant_method": "gguf", "types": [one]}}) for one in ("Q4_K", "Q8_0")]
    assert len({path({}), *others}) == 7
