"""Compares the tokenizers of GGUF files, in Pavio, with the originals. It needs gguf, sentencepiece and
transformers.

    cargo build --examples -p pavio-chat
    python scripts/check_gguf_tokenizers.py LLAMA_CPP/models  checks the ggml-vocab-*.gguf files there
    python scripts/check_gguf_tokenizers.py --record          writes what the chat crate's tests expect

llama.cpp keeps texts beside each of those files, with the tokens that the model's own tokenizer gave them.
Its tokens for Qwen3.5 skip that tokenizer's NFC normalisation, so those come from transformers.
"""

import argparse
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
import transformers

ROOT = Path(__file__).resolve().parent.parent
VOCABULARIES = [
    "llama-bpe",
    "qwen2",
    "qwen35",
    "starcoder",
    "refact",
    "gpt-2",
    "llama-spm",
    "phi-3",
    "gemma-4",
]
SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = [
    "the tokenizer reads the texts",
    " Leading space, and two  inside",
    "def f():\n\n        return 12345\n" + " " * 11 + "x",
    "Ação em São João 🦩",
]

Json = dict[str, Any]


def expected_tokens(name: str, metadata: Json, path: Path, texts: list[str]) -> list[list[int]]:
    if name == "qwen35":
        vocabulary = {token: index for index, token in enumerate(metadata["tokenizer.ggml.tokens"])}
        merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
        tokenizer = transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=merges)
        return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    lines = Path(f"{path}.out").read_text(encoding="utf-8").splitlines()
    return [[int(token) for token in line.split()] for line in lines]


def check(program: Path, name: str, metadata: Json, path: Path) -> bool:
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = expected_tokens(name, metadata, path, texts)
    stdin = json.dumps([metadata, texts])
    run = subprocess.run([program], input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    faults = [
        f"{text!r}: {got}, not {want}"
        for text, got, want in zip(texts, json.loads(run.stdout), expected, strict=True)
        if got != want
    ]
    print(f"{name}: {len(texts) - len(faults)} of {len(texts)} texts identical", *faults, sep="\n  ")
    return not faults


def check_folder(program: Path, folder: Path) -> bool:
    verdicts = []
    for name in VOCABULARIES:
        path = folder / f"ggml-vocab-{name}.gguf"
        metadata = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
        verdicts.append(check(program, name, metadata, path))
        if metadata["tokenizer.ggml.model"] == "llama":
            # What the converter writes for a folder that has no tokenizer.model.
            flat = {"tokenizer.ggml.scores": [-1000.0] * len(metadata["tokenizer.ggml.tokens"])}
            verdicts.append(check(program, f"{name} without scores", metadata | flat, path))
    return all(verdicts)


def train(adds_space: bool, symbols: list[str]) -> Json:
    """A small SentencePiece model, as llama.cpp's converter stores it, and the tokens that it gives."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*(ROOT / "LICENSE-APACHE").read_text(encoding="utf-8").splitlines(), *TEXTS]),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=not symbols,
        add_dummy_prefix=adds_space,
        user_defined_symbols=symbols,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [processor.id_to_piece(index) for index in range(len(processor))]

    def kind(index: int) -> int:
        kinds = gguf.TokenType
        if pieces[index] in symbols:
            return int(kinds.USER_DEFINED)
        if processor.is_control(index) or processor.is_unknown(index):
            return int(kinds.CONTROL)
        return int(kinds.BYTE if processor.is_byte(index) else kinds.NORMAL)

    settings = {
        "model": "llama",
        "tokens": [piece.replace("▁", " ") if piece in symbols else piece for piece in pieces],
        "scores": [processor.get_score(index) for index in range(len(pieces))],
        "token_type": [kind(index) for index in range(len(pieces))],
        "bos_token_id": processor.bos_id(),
        "eos_token_id": processor.eos_id(),
        "add_space_prefix": adds_space,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return {"metadata": metadata, "texts": {text: processor.encode(text) for text in TEXTS}}


def record() -> None:
    like_llama = train(adds_space=True, symbols=[])
    like_gemma = train(adds_space=False, symbols=["\n", "\n\n", *("▁" * length for length in range(2, 9))])
    lines = [json.dumps(model, ensure_ascii=False) + "\n" for model in (like_llama, like_gemma)]
    (ROOT / "crates/chat/tests/fixtures/sentencepiece.jsonl").write_text("".join(lines), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", nargs="?", type=Path)
    task.add_argument("--record", action="store_true")
    parser.add_argument("--program", type=Path, default=ROOT / "target/debug/examples/gguf_tokens")
    arguments = parser.parse_args()
    if arguments.record:
        record()
    else:
        sys.exit(not check_folder(arguments.program, arguments.folder))


if __name__ == "__main__":
    main()
