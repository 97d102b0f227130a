"""embeddings.json comes from sentence-transformers, through scripts/reference/embedding.py."""

import base64
import json
import math
import os
import struct
from pathlib import Path

import pytest
from langchain_openai import OpenAIEmbeddings
from wire import error

REFERENCE = json.loads(Path(__file__).with_name("embeddings.json").read_text())
MODEL, TEXTS = REFERENCE["model"], REFERENCE["texts"]


def embed(server, texts, **options):
    return server.http.post("/v1/embeddings", json={"model": MODEL, "input": texts} | options)


def vectors(reply):
    return [item["embedding"] for item in reply.raise_for_status().json()["data"]]


def close_to(rows, tolerance=2e-5):
    return [pytest.approx(row, abs=tolerance) for row in rows]


def test_alone_and_in_padded_batches_they_match_sentence_transformers(server):
    assert [vectors(embed(server, text))[0] for text in TEXTS] == close_to(REFERENCE["vectors"])
    reply = embed(server, TEXTS * 6)
    assert vectors(reply) == close_to(REFERENCE["vectors"] * 6)
    assert [item["index"] for item in reply.json()["data"]] == list(range(len(TEXTS) * 6))
    assert reply.json()["usage"]["prompt_tokens"] == sum(REFERENCE["num_tokens"]) * 6


def test_base64_holds_little_endian_floats(server):
    [encoded] = vectors(embed(server, TEXTS[0], encoding_format="base64"))
    assert [list(struct.unpack("<384f", base64.b64decode(encoded)))] == close_to(REFERENCE["vectors"][:1])


@pytest.mark.parametrize("name", [MODEL, "all-MiniLM-L6-v2", "gpt-4o-mini"])
def test_the_sdk_reads_them_under_each_name(server, name):
    reply = server.client.embeddings.create(model=name, input=TEXTS[:1], dimensions=384)
    assert (reply.model, [reply.data[0].embedding]) == (name, close_to(REFERENCE["vectors"][:1]))


def test_langchain_reads_them_once_told_to_send_text(server):
    model = OpenAIEmbeddings(
        base_url=server.base_url, api_key="unused", check_embedding_ctx_length=False, model=MODEL
    )
    assert model.embed_documents(TEXTS[:2]) == close_to(REFERENCE["vectors"][:2])


def test_token_ids_of_openais_tokenizer_are_read_as_their_text(server):
    """LangChain sends these by default. tiktoken's cookbook gives the ids."""
    ids, name = [83, 1609, 5963, 374, 2294, 0], "text-embedding-3-small"
    expected = close_to(vectors(embed(server, "tiktoken is great!")))
    assert vectors(embed(server, [ids], model=name)) == vectors(embed(server, ids, model=name)) == expected
    chat = server.http.post("/v1/chat/completions", json={"model": name, "messages": []})
    assert "only makes embeddings" in error(chat, 400)["message"]


def test_fewer_dimensions_are_the_first_ones_normalised_again(server):
    start = REFERENCE["vectors"][0][:64]
    expected = [x / math.hypot(*start) for x in start]
    assert vectors(embed(server, TEXTS[0], dimensions=64)) == close_to([expected], 1e-4)


def test_a_text_past_the_models_length_is_refused(server):
    assert embed(server, "word " * 254).json()["usage"]["prompt_tokens"] == 256
    found = error(embed(server, ["short", "word " * 255]), 400)
    assert (found["code"], found["param"]) == ("context_length_exceeded", "input[1]")
    assert "257" in found["message"] and "256" in found["message"]


def test_a_models_own_pooling_is_used(server, serve, tmp_path):
    """The `server` fixture has downloaded the model. This copy joins every mode, and does not normalise."""
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    cache = Path(os.environ.get("HF_HUB_CACHE", home / "hub"))
    weights = next(cache.glob(f"models--{MODEL.replace('/', '--')}/snapshots/*/model.safetensors"))
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        (tmp_path / name).symlink_to(weights.with_name(name))
    pooled = REFERENCE["pooled_without_normalizing"]
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": list(pooled)}))
    (tmp_path / "modules.json").write_text(
        json.dumps(json.loads(weights.with_name("modules.json").read_text())[:2])
    )
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 300}')

    with serve(server.model, "--embedding-model", tmp_path) as own:
        joined = vectors(embed(own, TEXTS, model=tmp_path.name))
        assert own.http.get(f"/v1/models/{tmp_path.name}").json()["max_model_len"] == 300
    for place, expected in enumerate(pooled.values()):
        assert [vector[place * 384 :][:4] for vector in joined] == close_to(expected, 2e-4)
