"""Reranking, and XLM-RoBERTa. scripts/reference/encoders.py writes what is expected."""

import json
from pathlib import Path

import pytest
from wire import error

REFERENCE = json.loads(Path(__file__).with_name("encoders.json").read_text())
QUERY, DOCUMENTS = REFERENCE["query"], REFERENCE["documents"]
RERANKER, TINY = "cross-encoder/ms-marco-MiniLM-L6-v2", Path(__file__).with_name("xlm-roberta")


@pytest.fixture(scope="module")
def start(serve, tmp_path_factory):
    (script := tmp_path_factory.mktemp("encoders") / "script.json").write_text("[]")
    return lambda *flags: serve("smollm2-135m", "--script", script, *flags)


@pytest.fixture(scope="module")
def encoders(start):
    with start("--rerank-model", RERANKER, "--embedding-model", TINY, "--threads", 1) as server:
        yield server


def rerank(server, **changes):
    return server.http.post(
        "/v1/rerank", json={"model": RERANKER, "query": QUERY, "documents": DOCUMENTS} | changes
    )


def assert_ranks_as_expected(server, model):
    results = rerank(server, model=model).raise_for_status().json()["results"]
    expected = sorted(zip(REFERENCE["scores"][model], DOCUMENTS, strict=True), reverse=True)
    assert [it["document"]["text"] for it in results] == [document for _, document in expected]
    assert [it["relevance_score"] for it in results] == pytest.approx(
        [score for score, _ in expected], rel=1e-3
    )


def test_a_real_cross_encoder_scores_as_in_sentence_transformers(encoders):
    assert_ranks_as_expected(encoders, RERANKER)
    documents = [{"text": text} for text in DOCUMENTS]
    [best] = rerank(encoders, documents=documents, top_n=1, return_documents=False).json()["results"]
    assert best["index"] == 2 and "document" not in best


def test_xlm_roberta_embeds_and_scores_as_in_sentence_transformers(encoders, start):
    vectors = [
        it.embedding for it in encoders.client.embeddings.create(model=TINY.name, input=DOCUMENTS).data
    ]
    assert vectors == [pytest.approx(vector, abs=2e-5) for vector in REFERENCE["vectors"]]
    assert encoders.http.get(f"/v1/models/{TINY.name}").json()["max_model_len"] == 200
    with start("--rerank-model", TINY, "--rerank-name", "rerank-*") as server:
        assert rerank(server, model="rerank-v3.5").status_code == 200
        assert_ranks_as_expected(server, TINY.name)


def test_a_marker_in_a_document_is_text(encoders):
    tokens = [
        rerank(encoders, documents=[text]).json()["usage"]["total_tokens"] for text in ("[SEP]", "[ SEP ]")
    ]
    assert tokens[0] == tokens[1]


def test_each_encoder_has_the_threads_that_it_is_given(encoders, start):
    def num_helpers(server):
        """The thread that asks for the work is the first."""
        names = [it.read_text() for it in Path(f"/proc/{server.process.pid}/task").glob("*/comm")]
        return sum(name.startswith("compute") for name in names)

    with start("--rerank-model", TINY, "--threads", 4) as server:
        assert (num_helpers(encoders), num_helpers(server)) == (0, 3)


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"query": None}, 400, "query"),
        ({"query": "a " * 600}, 400, "query"),
        ({"documents": []}, 400, "documents"),
        ({"documents": ["a", 1]}, 400, "documents[1]"),
        ({"documents": ["a", "a " * 600]}, 400, "documents[1]"),
        ({"top_n": 0}, 400, "top_n"),
        ({"model": TINY.name}, 404, "model"),
    ],
)
def test_a_bad_request_names_its_field(encoders, changes, status, param):
    assert error(rerank(encoders, **changes), status)["param"] == param


def test_a_model_without_a_head_cannot_rerank(check):
    flags = ("--rerank-model", "sentence-transformers/all-MiniLM-L6-v2", "--port", 0)
    result = check("smollm2-135m", *flags, command="serve")
    assert result.returncode == 1 and "use a cross-encoder" in result.stderr
