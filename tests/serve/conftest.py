"""A tiny model, and a way to see `pavio serve` refuse one."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

TINY_LLAMA = Path(__file__).parents[2] / "crates/engine/tests/fixtures/tiny-llama"


@pytest.fixture
def tiny(tmp_path):
    """A folder with three shards of random weights: 256 positions, and 1 KiB of KV cache for each."""
    folder = Path(shutil.copytree(TINY_LLAMA, tmp_path / "tiny"))
    # Byte-level BPE writes a space as Ġ and a line break as Ċ.
    vocabulary = ["<unk>", "<s>", "</s>", "Ġ", "Ċ", *map(chr, range(33, 127))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": vocabulary[id]} | flags for id in range(3)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(vocabulary)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


@pytest.fixture
def refusal(pavio, tmp_path):
    """`refusal(*arguments)` gives the error of a `pavio serve` that must stop before it loads any weights."""

    def run(*arguments, port=0, env=None):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PAVIO_")}
        result = subprocess.run(
            [pavio, "serve", *map(str, arguments), "--device", "cpu", "--port", str(port)],
            capture_output=True,
            text=True,
            timeout=300,
            cwd=tmp_path,
            env=environment | {"PAVIO_DATA_DIR": str(tmp_path / "data")} | (env or {}),
        )
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        assert "Loading the weights" not in result.stderr and "panicked" not in result.stderr, result.stderr
        return result.stderr.partition("error: ")[2]

    return run
