"""Speculation beside a real grammar, and the threads at rest."""

import time
from pathlib import Path

SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "complaint": {"type": "string", "maxLength": 80}},
    "required": ["order", "complaint"],
    "additionalProperties": False,
}
TICKET = "Copy the order and the complaint. Order: OR-482913. Complaint: the coffee grinder came broken."


def test_speculation_changes_no_reply(server, serve):
    def replies(*flags):
        with serve(server.model, "--max-context", 512, *flags) as own:
            ask = {
                "model": own.model,
                "messages": [{"role": "user", "content": TICKET}],
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "ticket", "schema": SCHEMA},
                },
                "max_tokens": 60,
            }
            texts = [
                own.client.chat.completions.create(**ask, **sampling).choices[0].message.content
                for sampling in [{"temperature": 0}, {"temperature": 0.8, "seed": 3}] * 2
            ]
            return texts, own.health()["num_accepted_draft_tokens"]

    # The tokens that the schema forces at a reply's start count as guesses on both sides.
    (guessed, num_accepted), (plain, num_forced) = replies(), replies("--no-speculation")
    assert guessed == plain and num_accepted > num_forced + 20


def test_an_idle_server_sleeps(server):
    def states():
        threads = Path(f"/proc/{server.process.pid}/task").glob("*/stat")
        return {path.read_text().rpartition(")")[2].split()[0] for path in threads}

    server.client.completions.create(model=server.model, prompt="One, two,", max_tokens=4)
    deadline = time.monotonic() + 60
    # A thread that spins or yields is always runnable.
    while states() != {"S"}:
        assert time.monotonic() < deadline
        time.sleep(0.01)
