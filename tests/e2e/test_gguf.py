"""A deployment of a GGUF model from a stand-in hub, with another as its draft model."""

from support.gguf_models import save_original
from support.hub import Hub
from support.llama_cpp import convert, llama_cpp_source
from support.models import reference_tokenizer, reference_tokens
from support.servers import Server


def test_a_repository_and_a_quantisation_serve_chat_as_the_original_would(tmp_path):
    original, messages = save_original(tmp_path / "original", "llama"), [{"role": "user", "content": "a banana"}]
    (folder := tmp_path / "repository").mkdir()
    convert(llama_cpp_source(), original, folder / "m-Q8_0.gguf", "MOSTLY_Q8_0", split_max_tensors=12)
    draft = convert(llama_cpp_source(), original, folder / "m-F16.gguf", "MOSTLY_F16")
    prompt = reference_tokenizer(original).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    flags = ("--dtype", "float32", "--speculate", draft, "--hf-overrides", '{"max_position_embeddings": 64}')
    with Hub(folder, tmp_path / "home") as hub, Server("org/on-main:q8_0", *flags, env=hub.env) as server:
        body = {"model": "org/on-main:q8_0", "messages": messages, "max_tokens": 6, "temperature": 0}
        _, reply = server.ready().call("/v1/chat/completions", body | {"return_token_ids": True})
        assert reply["choices"][0]["token_ids"] == reference_tokens(original, prompt, 6)
        [listed] = server.call("/v1/models")[1]["data"]
        assert (listed["id"], listed["max_model_len"]) == ("org/on-main:q8_0", 64)
        assert hub.downloads == [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
        server.assert_healthy()
