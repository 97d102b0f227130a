"""Compares Pavio's chat templating with transformers', byte for byte. Needs transformers and jinja2.

    cargo build --examples -p pavio-chat
    python scripts/check_chat_templates.py FOLDER    checks every *.jinja file in FOLDER
    python scripts/check_chat_templates.py --record  writes the prompts that the chat crate's tests expect

Each template renders each conversation twice in Pavio. Rendered alone, it must give transformers' text, or
fail where transformers does. Served as a request, it must give transformers' text and tokens whenever that
text holds the whole conversation; otherwise Pavio has to add what the template refused or left out.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "crates/chat/tests/fixtures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What these formats' templates would drop or misplace, so that Pavio must hand it to them otherwise: a second
# call, words beside calls, and reasoning under another key.
REWRITTEN = {"harmony": ["parallel calls", "reasoned call"], "gemma4": ["parallel calls"]}
# The tests give these templates' markers tokens of their own, which the tokenizer here lacks.
UNRECORDED = ["channels", "marked"]

Json = dict[str, Any]


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(call_id: str, name: str, **arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def conversations() -> dict[str, Json]:
    """Template variables, by the case's name. Each word that begins with `Kept` must reach the prompt."""
    properties = {
        "z": {"type": "string", "description": 'x < y & z\'s "ação" [1] 🙂'},
        "a": {"type": "number", "minimum": 1e-07, "maximum": 1e16, "default": 2.0},
        "more": {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
    }
    schema = {"type": "object", "properties": properties, "required": ["z"]}
    tools = [
        {
            "type": "function",
            "function": {"name": "find", "description": "KeptTool <b>", "parameters": schema},
        },
        {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}},
    ]
    system = say("system", "KeptSystem: be brief.")
    question = say("user", "Where is São Paulo, KeptQuestion?")
    find = call("abcDEF123", "find", z='KeptArgument <a> & "b"\n', a=0.5, more={"list": [1, None, True]})
    found = say("tool", '{"KeptResult": "23°S < 0"}', tool_call_id="abcDEF123", name="find")
    one_call = [question, say("assistant", "", tool_calls=[find]), found]
    two_calls = say("assistant", "Looking.", tool_calls=[find, call("ghiJKL456", "now")])
    time = say("tool", "KeptTime", tool_call_id="ghiJKL456", name="now")
    # transformers gives a template both keys, whichever a message has.
    thought = say("assistant", "", reasoning_content="Hmm.", thinking="Hmm.", tool_calls=[find])
    later = [say("assistant", "<think>\nEasy.\n</think>\n\nIn Brazil. "), say("user", " Why, KeptAgain?\n")]
    return {
        "question": {"messages": [question]},
        "turns": {"messages": [system, question, *later]},
        "lone system": {"messages": [system]},
        "no thinking": {"messages": [system, question], "enable_thinking": False},
        "tools": {"messages": [system, question], "tools": tools},
        "call and result": {"messages": one_call, "tools": tools},
        "system and result": {"messages": [system, *one_call], "tools": tools},
        "parallel calls": {"messages": [question, two_calls, found, time], "tools": tools},
        "reasoned call": {"messages": [question, thought, found], "tools": tools},
        "after a call": {"messages": [system, *one_call, *later], "tools": tools},
        "xml_tools": {"messages": [question], "xml_tools": tools},
    }


def reference(tokenizer: Any, template: Path, variables: Json) -> str | None:
    """What transformers renders, or None if the template refuses."""
    options = {key: value for key, value in variables.items() if key != "messages"}
    source = template.read_text(encoding="utf-8")
    try:
        text = tokenizer.apply_chat_template(
            variables["messages"], chat_template=source, add_generation_prompt=True, tokenize=False, **options
        )
    except (jinja2.TemplateError, TypeError):
        return None
    return str(text)


def holds_all(text: str | None, variables: Json) -> bool:
    given = json.dumps([variables["messages"], variables.get("tools")])
    words = ["System", "Question", "Tool", "Argument", "Result", "Time", "Again"]
    return text is not None and all(f"Kept{word}" in text for word in words if f"Kept{word}" in given)


def check(program: Path, tokenizer: Any, template: Path) -> bool:
    cases = conversations()
    common = {
        "add_generation_prompt": True,
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
    }
    folder = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
    command = [program, folder, template]
    stdin = json.dumps([variables | common for variables in cases.values()])
    run = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    ours = json.loads(run.stdout)

    faults = []
    completed = 0
    for (name, variables), got in zip(cases.items(), ours["results"], strict=True):
        want = reference(tokenizer, template, variables)
        if got["rendered"] != want:
            faults.append(f"{name}: rendered {got['rendered']!r}, not {want!r}")
        if got["prompt"] == want and got["tokens"] == tokenizer.encode(want or "", add_special_tokens=False):
            continue
        is_whole = holds_all(want, variables) and name not in REWRITTEN.get(ours["format"], [])
        if is_whole or not holds_all(got["prompt"], variables):
            faults.append(f"{name}: served {got['prompt']!r}, where transformers gives {want!r}")
        completed += 1
    verdict = "DIFFERS" if faults else f"{len(cases)} renderings identical, {completed} completed when served"
    print(f"{template.name} ({ours['format']}): {verdict}", *faults, sep="\n  ")
    return not faults


def record(tokenizer: Any) -> None:
    cases = conversations()
    del cases["xml_tools"]
    expected = []
    for template in sorted((FIXTURES / "templates").glob("*.jinja")):
        for name, variables in cases.items():
            text = reference(tokenizer, template, variables)
            if holds_all(text, variables) and template.stem not in UNRECORDED:
                tokens = len(tokenizer.encode(text, add_special_tokens=False))
                expected.append({"template": template.stem, "case": name, "text": text, "num_tokens": tokens})
    lines = [json.dumps(line, ensure_ascii=False) for line in [cases, *expected]]
    (FIXTURES / "prompts.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", nargs="?", type=Path)
    task.add_argument("--record", action="store_true")
    parser.add_argument("--program", type=Path, default=ROOT / "target/debug/examples/render")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if arguments.record:
        record(tokenizer)
        return
    templates = sorted(arguments.folder.glob("*.jinja"))
    verdicts = [check(arguments.program, tokenizer, template) for template in templates]
    if not verdicts:
        sys.exit(f"{arguments.folder} holds no *.jinja file")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
