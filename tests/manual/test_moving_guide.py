"""The guide to moving an agent, with real weights on both sides and real training."""

import json
import re

from guide import ROOT, run_guide


def test_the_guide_goes_from_a_hosted_model_to_an_adapter_and_back(pavio, tmp_path):
    assert (ROOT / ".venv/train/bin/trl").exists(), "run scripts/test"
    said = run_guide("move-an-agent", pavio, tmp_path)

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

    assert went("tickets.py 200") == [0, 200] and "Not ready" in output_of("--html")
    before, count, _, best_before = agreement("dataset export")
    after, same_count, worst_after, _ = agreement("train_lora.py")
    assert count == same_count >= 30 and worst_after > best_before and after >= 80, (before, after)
    assert 1 <= went("tickets=10%")[0] <= 14 and went("--fallback") == [40, 0]
    assert went("routes undo")[0] >= 8 and went("routes undo")[1] >= 20
    assert "requests left the machine" in output_of("pavio usage") and "saved 0.00" in output_of(
        "pavio usage"
    )
    receipt = json.loads(re.search(r"^\{.*^\}", output_of("audit erase"), re.DOTALL | re.MULTILINE)[0])
    assert receipt["adapters"] == [
        {"name": "tickets", "version": 1, "dataset": {"name": "tickets", "version": 1}}
    ]
