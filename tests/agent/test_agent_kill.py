"""A real SIGKILL wherever a run waits on the world. The library's tests cover every journal prefix."""

import signal

import pytest
from scripted_model import calls, in_order, says

# Each tool logs that it ran, then kills its parent if that step is the chosen one.
CONFIG = """
[agent]
allow = ["refund"]
[agent.command_tools.look]
description = "Look."
command = ["sh", "-c", "echo look >> log; [ x$KILL_AT != xlook ] || kill -9 $PPID"]
read_only = true
[agent.command_tools.refund]
description = "Refund."
command = ["sh", "-c", "echo refund >> log; [ x$KILL_AT != xrefund ] || kill -9 $PPID"]
"""
SCRIPT = in_order(calls("look"), calls("refund"), says("Done."))


@pytest.mark.parametrize("step", ["request1", "look", "request2", "refund", "request3"])
def test_a_killed_run_resumes_and_never_repeats_a_side_effect(agent, model, step):
    config = agent.write("shop.toml", CONFIG)
    model.reply = lambda request: (
        process.kill() if step == f"request{len(model.requests)}" else SCRIPT(request)
    )
    with agent.start("run", "Go", "--config", config, env={"KILL_AT": step}) as process:
        assert process.wait(60) == -signal.SIGKILL
    config.unlink()

    run_id = agent.record("runs", "--outcome", "unfinished")["run_id"]
    record = agent.record("resume", run_id, status=None)
    if step == "refund":
        assert record["outcome"] == "awaiting_approval" and record["pending"][0]["interrupted"]
        record = agent.record("deny", run_id, record["pending"][0]["id"])
    assert (record["answer"], record["turns"]) == ("Done.", 3)
    assert (agent.folder / "log").read_text().split() == ["look"] * (1 + (step == "look")) + ["refund"]
    assert len(model.requests) == 3 + step.startswith("request")


def test_a_run_in_progress_cannot_be_resumed_or_deleted(agent, model):
    refusals = []

    def interfere(_):
        run_id = model.requests[0]["headers"]["x-pavio-run"]
        refusals.extend(agent(command, run_id, status=None).stderr for command in ("resume", "delete"))
        return says("ok")

    model.reply = interfere
    agent("run", "Go")
    assert len(refusals) == 2 and all("in progress elsewhere" in refusal for refusal in refusals)
