"""Compares Pavio's perplexity with llama.cpp's on the same GGUF files and the same text.

usage: python3 scripts/check_gguf_perplexity.py FOLDER [--text FILE] [--chunks N]

FOLDER is the one that scripts/llama-cpp-setup filled. Both sides cut the text into chunks and score the
second half of each. It prints Markdown, and exits with 1 if the tokens differ or a perplexity is over 1% off.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from pathlib import Path

from bench_servers import PAVIO, ROOT, serving

CHUNK = 256


def theirs(programs: Path, gguf: Path, text: Path, num_chunks: int) -> tuple[list[int], float]:
    def run(program: str, *flags: object) -> "subprocess.CompletedProcess[str]":
        command = [programs / program, "-m", gguf, "-f", text, "--no-escape", *flags]
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)

    scored = run("llama-perplexity", "-c", CHUNK, "-b", CHUNK, "--chunks", num_chunks)
    perplexity = re.search(r"Final estimate: PPL = ([\d.]+)", scored.stdout + scored.stderr)
    assert perplexity, scored.stderr
    return json.loads(run("llama-tokenize", "--ids", "--log-disable").stdout), float(perplexity[1])


def ours(gguf: Path, text: Path, num_chunks: int) -> tuple[list[int], float]:
    with serving(PAVIO, "serve", gguf, "--name=model") as server:
        tokens, first = (
            server.post("/tokenize", {"model": "model", "prompt": prompt})["tokens"]
            for prompt in (text.read_text(encoding="utf-8"), "")
        )
        logprobs = []
        for start in range(0, num_chunks * CHUNK, CHUNK):
            # Where the tokenizer adds a BOS, llama.cpp puts one over the first token of each chunk.
            chunk = first + tokens[start + len(first) : start + CHUNK]
            body = {"model": "model", "prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": 0}
            scored = server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
            logprobs += scored[CHUNK // 2 + 1 :]
    return tokens, math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE-APACHE")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    if not (files := sorted(args.folder.glob("gguf/*.gguf"))):
        parser.error(f"run scripts/llama-cpp-setup {args.folder} first")
    print("| file | same tokens | llama.cpp | Pavio | difference |\n|---|---|---|---|---|")
    agree = True
    for gguf in files:
        their_tokens, expected = theirs(args.folder / "llama.cpp/build/bin", gguf, args.text, args.chunks)
        tokens, got = ours(gguf, args.text, args.chunks)
        same = tokens[: args.chunks * CHUNK] == their_tokens[: args.chunks * CHUNK]
        cells = f"{'yes' if same else 'no'} | {expected:.3f} | {got:.3f} | {got / expected - 1:+.2%}"
        print(f"| {gguf.name} | {cells} |")
        agree &= same and abs(got / expected - 1) <= 0.01
    sys.exit(not agree)


if __name__ == "__main__":
    main()
