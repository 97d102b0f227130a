"""Has release 0.1.0 write the runs, the session and the half-done batches that test_agent_upgrade.py opens.

python tests/agent/released_data.py PATH/TO/pavio-0.1.0
"""

import json
import shutil
import sys
from pathlib import Path

from scripted_model import Cli, Model, calls, in_order, says

FIXTURE = Path(__file__).with_name("release-0.1.0")
# A batch's run ids are a hash of its path, so the tests must put it back where it was.
PLACE = Path("/tmp/pavio-upgrade-test")
# Stands in the fixture for the address of the scripted model, whose port varies.
SERVER = "http://127.0.0.1:1"

SHOP = """
[agent]
tools = ["refund"]
allow = ["refund"]
[agent.command_tools.refund]
description = "Refund an order."
command = ["sh", "-c", "echo $0 >> refunds.log; [ $0 != 2 ] || kill -9 $PPID", "{order}"]
parameters.order = "The order's number"
"""
ORDERS = [{"id": 89550312345678901234, "question": "1"}, {"question": "2"}, {"question": "3"}]
REFUNDS = ("batch", "orders.jsonl", "--config", "shop.toml", "--concurrency", 1)
QUESTIONS = ("batch", "questions.csv", "--no-tools", "--concurrency", 1)


def refund(request):
    return in_order(calls("refund", order=request["messages"][0]["content"]), says("Done."))(request)


def write_runs(agent, model):
    def run(question, *replies, flags=()):
        script = iter(replies)
        model.reply = lambda _: next(script)
        run_id = agent.record("run", question, *flags, status=None)["run_id"]
        return agent.record("show", run_id)

    read, add = calls("read_file", path="shop.toml"), calls("calculate", expression="1+1")
    write = calls("write_file", path="out.txt", content="olá") | {"reasoning_content": "I should save it."}
    return {
        "fetched": run("What is in shop.toml?", says("A guess."), read, says("A tool.")),
        "failed in a fetch": run("What does console.log do?", says("It prints."), 400),
        "looped": run("What is 1+1?", add, add, says("")),
        "parked": run("Save it.", write, flags=["--allow-write"]),
    }


def main():
    shutil.rmtree(PLACE, ignore_errors=True)
    PLACE.mkdir()
    with Model() as model:
        agent = Cli(Path(sys.argv[1]).resolve(), PLACE, f"{model.root}/v1")
        agent.write("shop.toml", SHOP)
        shown = write_runs(agent, model)

        model.reply = lambda request: says("Noted." if len(model.requests) != 8 else "The user is Ana.")
        model.requests.clear()
        for number in range(8):
            agent("run", f"Fact {number}", "--session", "s", "--no-tools", "--no-journal")

        agent.write("orders.jsonl", "".join(json.dumps(order) + "\n" for order in ORDERS))
        model.reply = refund
        agent(*REFUNDS, status=-9)
        agent.write("questions.csv", "id;question\na;One\nb;Two\n")
        model.reply = lambda request: says("Old.") if request["messages"][0]["content"] == "One" else 400
        agent(*QUESTIONS, status=1)

    (PLACE / "shown.json").write_text(json.dumps(shown, ensure_ascii=False) + "\n")
    shutil.rmtree(FIXTURE, ignore_errors=True)
    copy(PLACE, FIXTURE, model.root, SERVER)
    shutil.rmtree(PLACE)


def copy(source, target, old_server, new_server):
    for path in shutil.copytree(source, target).rglob("*.json*"):
        path.write_text(path.read_text().replace(f"{old_server}/", f"{new_server}/"))


if __name__ == "__main__":
    main()
