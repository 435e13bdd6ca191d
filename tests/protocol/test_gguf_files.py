"""Finding a GGUF model among files, and reading or refusing its header."""

import contextlib
import random
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.gguf.header import Array, read_header
from octavo.protocol.storage.gguf.naming import USUAL_QUANTISATIONS, choose_file
from octavo.protocol.storage.model_files import ModelFiles
from support.gguf_files import LLAMA_METADATA, llama_tensors, write_gguf

PUBLISHED = [
    *("README.md", "imatrix.gguf", "mmproj-F16.gguf", "mtp-M-Q8_0.gguf", "M-BF16.gguf", "M-F16.gguf", "M.q8_0.gguf"),
    *("M-Q4_0.gguf", "M-Q4_0_4_4.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M-Q6_K_L.gguf"),
    *("Q6_K/M-Q6_K-00001-of-00002.gguf", "Q6_K/M-Q6_K-00002-of-00002.gguf", "M-IQ4_XS.gguf", "N-IQ4_XS.gguf"),
]


def write_llama(path, metadata=None, tensors=None, **options):
    return Path(write_gguf(path, LLAMA_METADATA | (metadata or {}), llama_tensors() | (tensors or {}), **options))


def config_of(model):
    return ModelFiles(str(model)).read_json("config.json")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("f16", "M-F16.gguf"),
        ("Q8_0", "M.q8_0.gguf"),
        ("Q4_0", "M-Q4_0.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("ud-q4_k_m", "M-UD-Q4_K_M.gguf"),
        ("Q6_K", "Q6_K/M-Q6_K-00002-of-00002.gguf"),
        ("n-iq4_xs.gguf", "N-IQ4_XS.gguf"),
    ],
)
def test_a_quantisation_is_found_by_its_whole_name(wanted, expected):
    assert choose_file("org/m", PUBLISHED, wanted, USUAL_QUANTISATIONS) == expected


def test_a_name_that_fits_several_models_lists_them():
    with pytest.raises(StartupError, match=r"several GGUF models in IQ4_XS\. Give org/m:NAME.*: M-IQ4_XS, N-IQ4_XS$"):
        choose_file("org/m", PUBLISHED, "IQ4_XS")


def test_a_header_reads_as_in_the_library_however_its_bytes_arrive(tmp_path):
    metadata = {"texts": ["", "é▁", "long" * 40], "numbers": [1, -2], "flags": [True, False], "third": 1 / 3}
    content = (path := write_llama(tmp_path / "m.gguf", metadata)).read_bytes()
    theirs = gguf.GGUFReader(path)
    for size in (1, 7, len(content)):
        header = read_header("m.gguf", (content[at : at + size] for at in range(0, len(content), size)))
        values = {key: one.items() if isinstance(one, Array) else one for key, one in header.metadata.items()}
        assert values == LLAMA_METADATA | metadata | {"third": theirs.fields["third"].contents()}
        places = {name: (info.shape, info.start, info.size_bytes) for name, info in header.tensors.items()}
        assert places == {one.name: (one.data.shape, one.data_offset, one.n_bytes) for one in theirs.tensors}


def test_a_model_is_a_file_of_any_name_any_of_its_shards_or_their_folder(tmp_path):
    expected = config_of(write_llama(tmp_path / "sha256-0123"))
    (folder := tmp_path / "shards").mkdir()
    write_llama(folder / "m-Q8_0.gguf", split_max_tensors=4, small_first_shard=True)
    shards = sorted(folder.iterdir())
    (folder / "mmproj-F16.gguf").touch()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert len(shards) == 4
    assert all(config_of(model) == expected for model in (*shards, folder, f"{folder}:q8_0"))
    write_llama(folder / "m-Q4_K_M.gguf")
    with pytest.raises(StartupError, match=r"has several GGUF models.*m-Q4_K_M, m-Q8_0"):
        config_of(folder)

    shards[2].rename(tmp_path / "renamed.gguf")
    with pytest.raises(StartupError, match=r"the shard m-Q8_0-00003-of-00004\.gguf is missing"):
        config_of(shards[0])
    with pytest.raises(StartupError, match="is not the shard that its name says"):
        config_of(tmp_path / "renamed.gguf")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: b"", "is cut off: it ends at 0 bytes"),
        (lambda content: content[:300], "is cut off: it ends at 300 bytes, in its GGUF header"),
        (lambda content: content[:-1], "is cut off: it has .* bytes, and its tensors need"),
        (lambda content: b"<html>", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs", "Git LFS pointer"),
        (lambda content: b"tjgg" + content[4:], "GGML's older format"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "version 1 of GGUF"),
        (lambda content: content[:8] + b"\xff" * 8 + content[16:], "tensors, and the limit is 65,536"),
        (lambda content: content[:24] + struct.pack("<Q", 1 << 40) + content[32:], "limit of 128 MiB"),
    ],
)
def test_a_damaged_file_is_refused(edit, cause, tmp_path):
    (path := write_llama(tmp_path / "m.gguf")).write_bytes(edit(path.read_bytes()))
    with pytest.raises(StartupError, match=f"m.gguf.* {cause}"):
        config_of(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7', which is not supported.*qwen3"),
        ({"metadata": {"general.type": "adapter"}}, "is no model"),
        ({"metadata": {"llama.block_count": 2**31 - 1}}, "claims 2147483647 layers"),
        ({"metadata": {"llama.attention.head_count": 0}}, "key llama.attention.head_count"),
        ({"metadata": {"llama.attention.head_count": [2, 4]}}, "head_count differs from layer to layer"),
        ({"metadata": {"llama.context_length": None}}, "lacks the key llama.context_length"),
        ({"metadata": {"llama.expert_count": 5000}}, "5,000 experts in a layer"),
        ({"metadata": {"prism.hadamard.version": 1}}, "it has the key prism.hadamard.version"),
        ({"tensors": {"rope_freqs.weight": np.ones(8, np.float16)}}, "rope_freqs.weight, as a short list in F32"),
    ],
)
def test_a_model_that_cannot_run_is_refused(changes, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        config_of(write_llama(tmp_path / "m.gguf", **changes))


def test_no_damage_to_a_header_raises_any_other_error(tmp_path):
    path, generator, survived = write_llama(tmp_path / "m.gguf", {"texts": ["a", "b"]}), random.Random(0), 0
    content, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for _ in range(1000):
        damaged = bytearray(content)
        damaged[generator.randrange(header_bytes)] = generator.choice([0, 1, 8, 9, 127, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(StartupError):
            survived += bool(config_of(path))
    assert 100 < survived < 900
