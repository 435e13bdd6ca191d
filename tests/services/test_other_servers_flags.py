"""vLLM's and TGI's command lines, and the folders that other servers' tools write."""

import json
import os
import shlex

import pytest

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.cli import tgi, vllm
from support.models import llama2_style_tokenizer


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("m -tp 2 --data-parallel-size=3", "m --tensor-parallel 2 --replicas=3"),
        ("--model m --max_model_len 8K --gpu-memory-utilization 0.8", "m --max-length=8192 --memory-fraction 0.8"),
        (
            "m --max-num-seqs 9 --max-num-batched-tokens 2k --dtype half",
            "m --max-sequences 9 --step-tokens=2000 --dtype=float16",
        ),
        ("m --served-model-name a b --port 1", "m --served-model-name=a --model-alias=b --port 1"),
        ("--served-model-name a m", "--served-model-name=a m"),
        ("m --enable-lora --max-loras 2", "--lora-slots=8 m --lora-slots 2"),
        ("""m --lora-modules a=x '{"name": "b", "path": "y"}' """, "m --lora=a=x --lora=b=y"),
        ("m --load-format dummy --generation-config vllm -q awq", "m --random-weights --no-model-defaults"),
        ("m -q fp8 --kv_cache_dtype fp8_e4m3", "m --quantize=fp8 --kv-cache-dtype=fp8"),
        ("""m --allowed-origins '["*"]' --ssl-certfile c""", "m --cors-origin=* --tls-cert c"),
        ("m --api-server-count 4", "m --gateways=4 --tokenizers=4"),
        ("m -asc 2 --tokenizers 3", "m --gateways=2 --tokenizers=2 --tokenizers 3"),
        ("m --uvicorn-log-level critical", "m --log-level=error"),
        ("m --disable-uvicorn-access-log --enable_log_requests", "m --no-log-requests --log-requests"),
        ("m --api-key -my_key --chat-template a_b", "m --api-key -my_key --chat-template a_b"),
    ],
)
def test_vllms_spelling(theirs, ours):
    assert vllm.translate(shlex.split(theirs)) == ours.split()


def test_what_has_no_meaning_is_said_and_what_is_missing_is_refused(capsys):
    assert vllm.translate(["m", "--enable-prefix-caching"]) == ["m"]
    assert "--enable-prefix-caching has no meaning here" in capsys.readouterr().err
    with pytest.raises(StartupError, match="--block-size 32 is not supported"):
        vllm.translate(["m", "--block-size", "32"])


def test_vllms_stages_and_their_partition_carry_over(monkeypatch):
    assert vllm.translate(["m", "-pp", "2"]) == ["m", "--pipeline-parallel", "2"]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "17,15")
    assert vllm.translate(["m", "--pipeline-parallel-size=2"]) == [
        "--pipeline-partition=17,15",
        "m",
        "--pipeline-parallel=2",
    ]
    assert vllm.translate(["m"]) == ["m"]


def test_the_launchers_flags_override_its_variables(tmp_path, capsys):
    os.environ.update(MODEL_ID="a", NUM_SHARD="4", HOSTNAME="f3a9c1", JSON_OUTPUT="true", MASTER_PORT="1")
    os.environ.update(HUGGING_FACE_HUB_TOKEN="token", VALIDATION_WORKERS="3")
    (tmp_path / "config").write_text(json.dumps({"chat_template": "{{ x }}"}))
    flags = f"--model-id b -p 80 --rope-factor 2 --tokenizer-config-path {tmp_path}/config --huggingface-hub-cache /c"
    settings, others = tgi.translate([*flags.split(), "--lora-adapters", "org/a, b=/x", "--replicas", "2"])
    expected = {
        "model": "b",
        "port": 80,
        "host": "0.0.0.0",
        "tensor_parallel": 4,
        "tokenizers": 3,
        "log_format": "json",
    }
    expected |= {"chat_template": "{{ x }}", "lora": {"org/a": "org/a", "b": "/x"}, "drain_timeout_s": 90}
    assert (settings.items() >= expected.items(), others) == (True, ["--replicas", "2"])
    assert settings["hf_overrides"] == {"rope_scaling": {"rope_type": "linear", "factor": 2}}
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/c", "token")
    assert "--master-port has no meaning here" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        *("--quantize exl2", "--quantize awq", "--rope-scaling dynamic", "--num-shard x"),
        *("--config octavo.toml", "--kv-cache-dtype fp8_e5m2"),
    ],
)
def test_what_the_launcher_had_and_octavo_lacks_is_refused_by_name(bare, flags):
    with pytest.raises(StartupError, match=flags.split()[0]):
        tgi.translate(["--model-id", bare, *flags.split()])


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"rank0.engine": "", "config.json": '{"pretrained_config": {}}'}, "TensorRT engine"),
        ({"llama_float16_tp1_rank0.engine": ""}, "TensorRT engine"),
        (
            {"rank0.safetensors": "", "config.json": '{"architecture": "LlamaForCausalLM"}'},
            "converted for TensorRT-LLM",
        ),
        ({"2-gpu/config.ini": ""}, "converted for FasterTransformer"),
        ({"ensemble/config.pbtxt": ""}, "Triton model repository"),
    ],
)
def test_a_converted_folder_is_refused_saying_what_to_give(tmp_path, files, kind):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=f"{kind}.*Give the Hugging Face checkpoint"):
        ModelFiles(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").touch()
    assert ModelFiles(str(tmp_path)).has("model.safetensors")


def test_the_launchers_eight_bit_modes_become_int8(bare):
    assert tgi.translate(["--model-id", bare, "--quantize", "eetq"])[0]["quantize"] == "int8"
    assert tgi.translate(["--model-id", bare, "--quantize", "bitsandbytes-nf4"])[0]["quantize"] == "int4"


def test_the_template_of_a_tokenizer_config_gets_that_files_special_tokens(bare, tmp_path):
    config = {
        "chat_template": "  {% if 1 %}{{ bos_token }}|{{ eos_token }}{% endif %}",
        "eos_token": {"content": 'é"\\'},
    }
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    template = tgi.translate(["--model-id", bare, "--tokenizer-config-path", str(path)])[0]["chat_template"]
    chat = [{"role": "user", "content": ""}]
    assert llama2_style_tokenizer().apply_chat_template(chat, chat_template=template, tokenize=False) == '<s>|é"\\'


def test_vllms_generation_config_is_overridden_whole_or_key_by_key():
    flags = """--override-generation-config '{"top_k": 5}' --override_generation_config.stop_strings END m"""
    model, flag = vllm.translate([*shlex.split(flags), "--override-generation-config.top_p=0.5"])
    assert (model, json.loads(flag.partition("=")[2])) == ("m", {"top_k": 5, "stop_strings": "END", "top_p": 0.5})
    with pytest.raises(StartupError, match="must be a JSON object"):
        vllm.translate(["m", "--override-generation-config", "[1]"])


@pytest.mark.parametrize("visible", [{"NVIDIA_VISIBLE_DEVICES": "all"}, {"NVIDIA_VISIBLE_DEVICES": "void"}, {}])
def test_sharded_takes_every_gpu_when_none_is_listed(bare, tmp_path, visible):
    os.environ |= visible | {"PATH": str(tmp_path)}
    flags = ["--model-id", bare, "--sharded", "true"]
    with pytest.raises(StartupError, match=r"cannot be counted.*--num-shard"):
        tgi.translate(flags)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert tgi.translate(flags)[0]["tensor_parallel"] == 3
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    with pytest.raises(StartupError, match="can see 1 of them"):
        tgi.translate(flags)


def test_both_servers_speculation_is_taken(bare, capsys):
    assert tgi.translate(["--model-id", bare, "--speculate", "2"])[0]["speculate"] == "ngram"
    given = '{"method": "ngram", "num_speculative_tokens": 4}'
    assert vllm.translate(["m", "--speculative-config", given]) == ["m", "--speculate=ngram"]
    assert "num_speculative_tokens has no meaning here" in capsys.readouterr().err
    assert vllm.translate(["m", '--speculative-config={"model": "small"}']) == ["m", "--speculate=small"]
    with pytest.raises(StartupError, match="eagle3 is not supported"):
        vllm.translate(["m", "--speculative-config", '{"method": "eagle3", "model": "head"}'])


def test_the_launchers_fp8(bare):
    settings, _ = tgi.translate(["--model-id", bare, "--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn"])
    assert (settings["quantize"], settings["kv_cache_dtype"]) == ("fp8", "fp8")
