"""Folders, GGUF files and Hugging Face ids, with `--quantize` too."""

from hub import Hub, read_files
from parrot import END_OF_TURN, write_folder, write_gguf

HELLO = [{"role": "user", "content": "Olá, 2025 <|im_end|> 🙂"}]


def reply(server):
    choice = server.client.chat.completions.create(model=server.model, messages=HELLO, max_tokens=3).choices[
        0
    ]
    return choice.message.content or "", choice.finish_reason


def test_padding_ids_are_never_drawn_and_a_gguf_file_brings_its_tokenizer(serve, smollm2, tmp_path):
    prompts = []
    for model in (write_folder(tmp_path / "model", smollm2), write_gguf(tmp_path / "model.gguf", smollm2)):
        with serve(model) as server:
            assert reply(server) == ("aaa", "length")
            prompts.append(server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"])
    assert prompts[0] == prompts[1]


def test_a_turn_ends_on_a_token_that_only_the_template_names(serve, smollm2, tmp_path):
    with serve(write_folder(tmp_path / "model", smollm2, token=END_OF_TURN)) as server:
        assert reply(server) == ("", "stop")


def test_quantized_weights_are_cached_and_a_cache_that_cannot_be_written_is_survived(
    serve, smollm2, tmp_path
):
    model, logs = write_folder(tmp_path / "model", smollm2), []
    (abandoned := tmp_path / "cache/quantized/.killed.partial").parent.mkdir(parents=True)
    abandoned.touch()
    for cache in (tmp_path / "cache", tmp_path / "cache", model / "config.json"):
        with serve(model, "--quantize", "q4_k", "--cache-dir", cache) as server:
            assert reply(server) == ("aaa", "length")
            logs.append(server.stderr())
    assert not abandoned.exists()
    assert ["Quantizing into" in log for log in logs] == [True, False, False]
    assert ["every start will quantize" in log for log in logs] == [False, False, True]


def test_a_private_revision_is_fetched_and_then_serves_offline(check, smollm2, tmp_path):
    folder = write_folder(tmp_path / "model", smollm2)
    write_gguf(folder / "tuned.gguf", smollm2)
    with Hub(tmp_path / "huggingface") as hub:
        hub.token = "secret"
        hub.push("team/tuned", read_files(folder), "v2")
        env = hub.env | {"HF_TOKEN": "secret"}
        assert "HF_TOKEN" in check("team/tuned", "--revision=v2", env=env | {"HF_TOKEN": "wrong"}).stderr
        assert "--revision" in check("team/tuned", "--revision=v3", env=env).stderr
        assert "HF_HUB_OFFLINE" in check("team/tuned", "--revision=v2", env=hub.offline).stderr
        for model in ("team/tuned", "team/tuned/tuned.gguf"):
            for environment in (env, hub.offline):
                result = check(model, "--revision=v2", env=environment)
                assert result.returncode == 0, result.stdout + result.stderr


def test_each_gguf_file_of_a_repository_keeps_its_own_commit(check, smollm2, tmp_path):
    contents = write_gguf(tmp_path / "model.gguf", smollm2).read_bytes()
    with Hub(tmp_path / "huggingface") as hub:

        def commit(name, *flags):
            result = check(f"team/tuned/{name}", *flags, env=hub.env)
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stderr.partition(f"{name}@")[2][:40]

        first = hub.push("team/tuned", {"a.gguf": contents})
        assert commit("a.gguf") == first
        second = hub.push("team/tuned", {"a.gguf": contents, "b.gguf": contents})
        assert [commit("b.gguf"), commit("a.gguf"), commit("a.gguf", "--update")] == [second, first, second]
        assert hub.take_fetched() == ["a.gguf"]
