"""Compares Pavio's perplexity with llama.cpp's on the same GGUF files and the same text.

usage: python3 scripts/check_gguf_perplexity.py --llama-cpp BIN_FOLDER [--pavio PATH] [--text FILE] GGUF...

Both sides cut the text into chunks and score the second half of each. It prints Markdown, and exits with 1 if the
tokens differ or a perplexity is more than 1% off.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CHUNK = 256


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def theirs(programs: Path, gguf: Path, text: Path, num_chunks: int) -> tuple[list[int], float]:
    def run(program: str, *flags: object) -> "subprocess.CompletedProcess[str]":
        command = [programs / program, "-m", gguf, "-f", text, "--no-escape", *flags]
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)

    scored = run("llama-perplexity", "-c", CHUNK, "-b", CHUNK, "--chunks", num_chunks)
    perplexity = re.search(r"Final estimate: PPL = ([\d.]+)", scored.stdout + scored.stderr)
    assert perplexity, scored.stderr
    return json.loads(run("llama-tokenize", "--ids", "--log-disable").stdout), float(perplexity[1])


def ours(pavio: Path, gguf: Path, text: Path, num_chunks: int) -> tuple[list[int], float]:
    command = [str(pavio), "serve", str(gguf), "--name=model", "--port=0"]
    with (
        tempfile.TemporaryDirectory() as data,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PAVIO_DATA_DIR": data}) as server,
    ):
        try:
            assert server.stderr
            url = next(match[1] for line in server.stderr if (match := re.match(r"base URL\s+(\S+)/v1", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            tokens, first = (
                post(f"{url}/tokenize", {"model": "model", "prompt": prompt})["tokens"]
                for prompt in (text.read_text(encoding="utf-8"), "")
            )
            logprobs = []
            for start in range(0, num_chunks * CHUNK, CHUNK):
                # Where the tokenizer adds a BOS, llama.cpp puts one over the first token of each chunk.
                chunk = first + tokens[start + len(first) : start + CHUNK]
                body = {"model": "model", "prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": 0}
                scored = post(f"{url}/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
                logprobs += scored[CHUNK // 2 + 1 :]
        finally:
            server.terminate()
    return tokens, math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--pavio", type=Path, default=ROOT / "target/release/pavio")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE-APACHE")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    print("| file | same tokens | llama.cpp | Pavio | difference |\n|---|---|---|---|---|")
    agree = True
    for gguf in args.files:
        their_tokens, expected = theirs(args.llama_cpp, gguf, args.text, args.chunks)
        tokens, got = ours(args.pavio, gguf, args.text, args.chunks)
        same = tokens[: args.chunks * CHUNK] == their_tokens[: args.chunks * CHUNK]
        print(f"| {gguf.name} | {'yes' if same else 'no'} | {expected:.3f} | {got:.3f} | {got / expected - 1:+.2%} |")
        agree &= same and abs(got / expected - 1) <= 0.01
    sys.exit(not agree)


if __name__ == "__main__":
    main()
