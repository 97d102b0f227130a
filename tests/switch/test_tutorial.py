"""Runs the commands of docs/move.md as they stand, with real weights on both sides and real training."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
BORDER = "--- next block ---"


def test_the_tutorial_goes_from_a_hosted_model_to_an_adapter_and_back(pavio, tmp_path):
    install, *blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/move.md").read_text(), re.DOTALL)
    assert "train-requirements.txt" in install and (ROOT / ".venv/train/bin/trl").exists(), "run scripts/test"
    script = f"echo '{BORDER}'\n".join(blocks)
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"8000": one.getsockname()[1], "8001": other.getsockname()[1]}
    script = re.sub(r"\b800[01]\b", lambda it: str(ports[it[0]]), script)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PAVIO_")}
    # With more, PyTorch spins while another test has the other core.
    environment |= {"OMP_NUM_THREADS": "1"}
    environment |= {"PATH": f"{pavio.parent}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    with (out := tmp_path / "out").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=ROOT, env=environment, stdout=output, start_new_session=True
        )
        try:
            assert shell.wait() == 0, out.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    print(out.read_text())
    said = dict(zip(blocks, out.read_text().split(BORDER), strict=True))

    def output_of(words):
        (text,) = [text for block, text in said.items() if words in block]
        return text

    def agreement(words):
        return [
            int(it)
            for it in re.search(
                r"on (\d+)% of (\d+) requests \((\d+)% to (\d+)%\)", output_of(words)
            ).groups()
        ]

    def went(words):
        return [int(it) for it in re.search(r"(\d+) here, (\d+) upstream", output_of(words)).groups()]

    assert went("tickets.py 150") == [0, 150] and "Not ready" in output_of("--html")
    before, count, _, best_before = agreement("dataset export")
    after, same_count, worst_after, _ = agreement("train_lora.py")
    assert count == same_count >= 30 and worst_after > best_before and after >= 80, (before, after)
    assert 1 <= went("tickets=10%")[0] <= 14 and went("--fallback") == [40, 0]
    assert went("routes undo")[0] >= 8 and went("routes undo")[1] >= 20
    assert "requests left the machine" in output_of("pavio usage") and "saved 0.00" in output_of(
        "pavio usage"
    )
    receipt = json.loads(output_of("audit erase"))
    assert receipt["adapters"] == [
        {"name": "tickets", "version": 1, "dataset": {"name": "tickets", "version": 1}}
    ]
