"""Vision towers and BERT on the card, against transformers in f32."""

import json
from pathlib import Path

import pytest
from pictures import ANSWERS, FOLDER, NO_MARKERS, RANDOM_MODELS, ask, assert_matches, logprobs

SERVER_TESTS = Path(__file__).parents[1] / "server"
REFERENCE = json.loads((SERVER_TESTS / "encoders.json").read_text())
SMALL = ("--device=cuda", "--kv-memory=16MiB", "--host-cache=0")


def distance_of_vectors(server):
    vectors = server.client.embeddings.create(model="xlm-roberta", input=REFERENCE["documents"]).data
    pairs = zip(vectors, REFERENCE["vectors"], strict=True)
    return max(abs(a - b) for got, expected in pairs for a, b in zip(got.embedding, expected, strict=True))


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_in_f32_each_tower_gives_the_same_text(serve, name):
    with serve(
        FOLDER / name, *SMALL, "--dtype=f32", "--embedding-model", SERVER_TESTS / "xlm-roberta"
    ) as server:
        assert_matches(server, ANSWERS[name][1], logit_bias=NO_MARKERS)
        assert distance_of_vectors(server) < 2e-5


def test_in_16_bits_their_padded_heads_run_on_tensor_cores(serve):
    case = ANSWERS["gemma4"][1]
    with serve(FOLDER / "gemma4", *SMALL, "--embedding-model", SERVER_TESTS / "xlm-roberta") as server:
        reply = ask(server, case["parts"], logit_bias=NO_MARKERS, max_tokens=1)
        assert logprobs(reply) == pytest.approx(case["logprobs"][:1], abs=0.15)
        assert 0 < distance_of_vectors(server) < 0.02
