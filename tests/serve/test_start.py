"""What `pavio serve` prints, where it listens, and what it refuses before loading."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import openai
import pytest

SIZE = r"([\d.]+ [KMGT]?i?B)"
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def summary(server):
    return dict(re.findall(r"^(\w+(?: URL)?) {2,}(.*)$", server.stderr(), re.MULTILINE))


def size(text):
    number, unit = text.split()
    return float(number) * UNITS[unit]


def paste(command):
    return json.loads(
        subprocess.run(command, shell=True, check=True, capture_output=True, timeout=300).stdout
    )


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_summary_gives_the_device_the_memory_plan_and_a_command_that_works(serve):
    name = "it's $HOME"
    flags = ("--device", "cpu", "--kv-memory", "45MiB", "--max-context", 64, "--name", name)
    with serve("smollm2-135m", *flags) as server:
        lines = summary(server)
        assert lines["device"].lower().startswith("cpu") and "bf16" in lines["model"]
        plan = re.match(rf"{SIZE} weights \+ {SIZE} KV cache \((\d+) tokens\)", lines["memory"])
        # The model card's 134.5M parameters, and 30 layers of 3 KV heads of size 64, at two bytes each.
        assert size(plan[1]) == pytest.approx(134.5e6 * 2, rel=0.01)
        assert int(plan[3]) == size(plan[2]) / (30 * 2 * 3 * 64 * 2) == 2048
        assert lines["context"] == "64 tokens"
        reply = paste(lines["try"])
        assert reply["model"] == name and reply["choices"][0]["message"]["content"]


def test_a_model_without_a_template_gets_a_command_that_completes_text(serve, tiny):
    with serve(tiny) as server:
        assert "--chat-template" in server.stderr()
        assert paste(summary(server)["try"])["object"] == "text_completion"


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="it reads Linux's table of sockets")
def test_it_listens_on_loopback_alone_by_default(serve, tiny):
    with serve(tiny) as server:
        port = int(re.fullmatch(r"http://127\.0\.0\.1:(\d+)/v1", server.base_url)[1])
        tables = Path("/proc/net").glob("tcp*")
        sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        listening = [it[1] for it in sockets if it[3] == "0A" and it[1].endswith(f":{port:04X}")]
        assert listening == [f"0100007F:{port:04X}"]


def test_the_default_context_shrinks_to_what_the_cache_holds(serve, tiny):
    with serve(tiny, "--kv-memory", "1MiB") as server:
        assert summary(server)["context"] == "256 tokens"
    with serve(tiny, "--kv-memory", "100KiB") as server:
        assert re.match(r"96 tokens: .* 256", summary(server)["context"])
        assert server.client.models.list().data[0].max_model_len == 96
        request = {"model": server.model, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
        assert server.client.completions.create(prompt=[5] * 90, **request).usage.total_tokens == 96
        with pytest.raises(openai.BadRequestError, match="context length is 96 tokens"):
            server.client.completions.create(prompt=[5] * 96, **request)


def test_an_embedding_model_saved_under_torch_compile_gives_the_same_vector(serve, tiny, tmp_path):
    def embed(model):
        with serve(tiny, "--threads", 1, "--embedding-model", model) as server:
            reply = server.client.embeddings.create(model=str(model), input="Olá")
            return reply.data[0].embedding, summary(server)

    expected, lines = embed("sentence-transformers/all-MiniLM-L6-v2")
    repository, commit = lines["commit"].replace("/", "--").split("@")
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    snapshot = Path(os.environ.get("HF_HUB_CACHE", home / "hub"), f"models--{repository}/snapshots/{commit}")
    weights = Path(shutil.copytree(snapshot, tmp_path / "compiled"), "model.safetensors")
    contents = weights.read_bytes()
    header_end = 8 + int.from_bytes(contents[:8], "little")
    tensors = json.loads(contents[8:header_end])
    header = json.dumps({f"_orig_mod.{name}": it for name, it in tensors.items() if "dtype" in it}).encode()
    weights.write_bytes(len(header).to_bytes(8, "little") + header + contents[header_end:])
    assert embed(weights.parent)[0] == expected


def test_a_context_past_the_models_is_refused(refusal, tiny):
    assert re.search(r"256 positions, not 257.*--max-context 256", refusal(tiny, "--max-context", 257))


def test_a_context_past_the_cache_is_refused_with_a_size_that_works(refusal, serve, tiny):
    error = refusal(tiny, "--max-context", 200, "--kv-memory", "64KiB")
    assert re.search(r"200 tokens needs 208\.0 KiB .* has 64\.0 KiB", error)
    with serve(
        tiny, "--max-context", 200, "--kv-memory", re.search(r"--kv-memory (\w+)", error)[1]
    ) as server:
        assert summary(server)["context"] == "200 tokens"


def figures(error):
    needed, weights, kv, working, free = map(size, re.findall(SIZE, error)[:5])
    assert needed == pytest.approx(weights + kv + working, rel=0.05) and needed > free
    return weights, kv, free


def test_a_cache_past_the_free_memory_is_refused(refusal, tiny):
    error = refusal(tiny, "--kv-memory", "100TiB")
    _, kv, free = figures(error)
    assert kv == 100 * 2**40
    assert int(re.search(r"--kv-memory (\d+)MiB or less", error)[1]) * 2**20 < free * 1.05


def test_a_context_past_the_free_memory_is_refused(refusal, tiny):
    edit_config(tiny, max_position_embeddings=2**20, num_hidden_layers=64, num_attention_heads=512)
    edit_config(tiny, num_key_value_heads=512, hidden_size=32)
    error = refusal(tiny, "--max-context", 2**20)
    _, kv, free = figures(error)
    token_bytes = 64 * 2 * 512 * 64 * 2
    assert kv == 2**20 * token_bytes
    assert 0 < int(re.search(r"--max-context (\d+) or less", error)[1]) * token_bytes < free


def test_weights_past_the_free_memory_are_refused_with_quantizing_only_if_it_would_help(refusal, tiny):
    def refuse(weight_bytes, width):
        edit_config(tiny, hidden_size=width, intermediate_size=width)
        edit_config(tiny, num_hidden_layers=int(weight_bytes / (2 * width * (3 * width + 4 * 128))))
        error = refusal(tiny)
        assert figures(error)[0] == pytest.approx(weight_bytes, rel=0.1)
        return error

    error = refuse(100 * 2**40, 2**17)
    assert "smaller model" in error and "pass --quantize" not in error
    assert "pass --quantize q8_0" in refuse(1.3 * figures(error)[2], 4096)


def test_a_port_that_is_taken_is_refused(refusal, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(rf"port {port}.*--port", refusal(tiny, port=port))


def test_an_unknown_name_is_refused_with_the_catalog(refusal):
    assert re.search(r"smolm2.*smollm2-1\.7b", refusal("smolm2"))


def test_a_truncated_shard_is_refused_with_both_sizes(refusal, tiny):
    shard = tiny / "model-00002-of-00003.safetensors"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1])
    assert re.search(rf"{shard.name}.* {len(whole) - 1} bytes.* {len(whole)}; download", refusal(tiny))
