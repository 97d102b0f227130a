"""Writes the vectors that tests/server/test_embeddings.py expects, from sentence-transformers.

pip install sentence-transformers
python scripts/reference/embedding.py
"""

import json
from importlib.metadata import version
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OUTPUT = Path(__file__).resolve().parents[2] / "tests/server/embeddings.json"
TEXTS = [
    "The cat sleeps.",
    "A ação do coração não é óbvia 🙂",
    " Two lines,\r\nand a [SEP] among them. ",
    # Past the 128 tokens at which the model's tokenizer.json would cut it.
    "Pavio is the wick of a candle, and it burns slowly. " * 15,
]
POOLING_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Enough to tell the modes apart, and it keeps the file small.
NUM_POOLED_DIMENSIONS = 4


def encode(model: SentenceTransformer, num_dimensions: int | None = None) -> list[list[float]]:
    return [[round(x, 6) for x in model.encode(text).tolist()[:num_dimensions]] for text in TEXTS]


def main() -> None:
    model = SentenceTransformer(MODEL, device="cpu")
    vectors = encode(model)
    pooled = {}
    for mode in POOLING_MODES:
        variant = SentenceTransformer(modules=[model[0], Pooling(len(vectors[0]), mode)], device="cpu")
        pooled[mode] = encode(variant, NUM_POOLED_DIMENSIONS)
    reference = {
        "source": f"sentence-transformers {version('sentence-transformers')}",
        "model": MODEL,
        "texts": TEXTS,
        "num_tokens": [len(model.tokenizer(text, truncation=False).input_ids) for text in TEXTS],
        "vectors": vectors,
        "pooled_without_normalizing": pooled,
    }
    OUTPUT.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
