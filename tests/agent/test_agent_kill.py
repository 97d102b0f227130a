"""A real signal wherever a run waits on the world. The library's tests cover every journal prefix."""

import os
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
env.KILL_AT = "${KILL_AT}"
read_only = true
[agent.command_tools.refund]
description = "Refund."
command = ["sh", "-c", "echo refund >> log; [ x$KILL_AT != xrefund ] || kill -9 $PPID"]
env.KILL_AT = "${KILL_AT}"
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
    agent.env["KILL_AT"] = "nothing"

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


@pytest.mark.parametrize("command", [("run", "Go"), ("chat",)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_tools_program_too(agent, model, command, number):
    os.mkfifo(agent.folder / "alive")
    tool = 'description = "Wait."\ncommand = ["sh", "-c", "exec > alive; sleep 20; echo survived"]'
    config = agent.write("wait.toml", f"[agent.command_tools.wait]\nread_only = true\n{tool}")
    model.reply = in_order(calls("wait"))
    with agent.start(*command, "--config", config, preexec_fn=hangups(signal.SIG_DFL)) as process:
        print("Go", file=process.stdin, flush=True)
        with open(agent.folder / "alive") as alive:
            process.send_signal(number)
            assert alive.read() == ""
        assert process.wait(60) == 128 + number


def test_under_nohup_a_hangup_is_ignored(agent, model):
    model.reply = lambda _: process.send_signal(signal.SIGHUP) or says("ok")
    with agent.start("run", "Go", preexec_fn=hangups(signal.SIG_IGN)) as process:
        assert process.communicate(timeout=60)[0] == "ok\n"


def test_a_chat_that_waits_for_a_line_can_be_terminated(agent):
    with agent.start("chat") as process:
        process.stderr.readline()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def hangups(action):
    return lambda: signal.signal(signal.SIGHUP, action)
