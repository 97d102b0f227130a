import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def check(pavio, tmp_path_factory):
    """Runs `pavio check`, or another command, to its end."""

    def run(*args, command="check", env=None):
        folder = tmp_path_factory.mktemp("run")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PAVIO_")}
        environment |= {"PAVIO_DATA_DIR": str(folder)} | (env or {})
        words = [pavio, command, *map(str, args)]
        result = subprocess.run(
            words, capture_output=True, text=True, cwd=folder, env=environment, timeout=900
        )
        assert "panicked" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def smollm2(check):
    """SmolLM2-135M's folder in the Hugging Face cache."""
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    repository = Path(
        os.environ.get("HF_HUB_CACHE", home / "hub"), "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    )
    if not any(repository.glob("snapshots/*/model.safetensors")):
        check("smollm2-135m")
    return repository / "snapshots" / (repository / "refs/main").read_text().strip()


@pytest.fixture
def adapter(smollm2, tmp_path):
    """The adapter from scripts/reference/served_adapter.py, with the tokenizer that it was trained with."""
    folder = Path(shutil.copytree(Path(__file__).parent / "adapter", tmp_path / "adapter"))
    tokenizer = json.loads((smollm2 / "tokenizer.json").read_text(encoding="utf-8"))
    added = tokenizer["added_tokens"]
    added.append(added[0] | {"id": 49152, "content": "<vela>", "special": False, "normalized": True})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    return folder
