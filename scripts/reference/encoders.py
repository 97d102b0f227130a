"""Writes the scores and vectors that tests/server/test_encoders.py expects, from sentence-transformers.

pip install sentence-transformers
python scripts/reference/encoders.py

The BERT reranker has real weights. The XLM-RoBERTa is tiny and random, with a tokenizer trained on these
texts, and serves both as a reranker and for embeddings.
"""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import SentencePieceUnigramTokenizer, processors
from transformers import PreTrainedTokenizerFast, XLMRobertaConfig, XLMRobertaForSequenceClassification

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TESTS = Path(__file__).resolve().parents[2] / "tests/server"
TINY = TESTS / "xlm-roberta"
QUERY = "What is the capital of Brazil?"
DOCUMENTS = [
    "O Rio de Janeiro já foi a capital.",
    "Cats sleep.",
    "Brasília is the capital of Brazil, and lies in its central highlands.",
    "Brazil grows coffee. " * 8,
]


def write_tiny() -> None:
    pieces = SentencePieceUnigramTokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces.train_from_iterator([QUERY, *DOCUMENTS], vocab_size=64, special_tokens=special, unk_token="<unk>")
    pieces.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B:0 </s>", [("<s>", 0), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, pad_token="<pad>").save_pretrained(TINY)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = XLMRobertaConfig(
        vocab_size=64, max_position_embeddings=202, type_vocab_size=1, num_labels=1, **sizes
    )
    torch.manual_seed(0)
    model = XLMRobertaForSequenceClassification(config)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(TINY)


def scores(model: str) -> list[float]:
    pairs = [(QUERY, document) for document in DOCUMENTS]
    return list(CrossEncoder(model, device="cpu").predict(pairs, activation_fn=torch.nn.Sigmoid()).tolist())


def main() -> None:
    write_tiny()
    reference = {
        "source": f"sentence-transformers {version('sentence-transformers')}",
        "query": QUERY,
        "documents": DOCUMENTS,
        "scores": {RERANKER: scores(RERANKER), TINY.name: scores(str(TINY))},
        "vectors": SentenceTransformer(str(TINY), device="cpu").encode(DOCUMENTS).tolist(),
    }
    (TESTS / "encoders.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
