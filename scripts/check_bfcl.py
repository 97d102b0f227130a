"""Scores a model's tool calls on the first cases of four categories of BFCL v4. It needs jsonschema.

    pip download --no-deps bfcl-eval==2026.3.23
    .venv/bin/python scripts/check_bfcl.py bfcl_eval-2026.3.23-py3-none-any.whl

The cases and their labels are those of the Berkeley Function Calling Leaderboard, read from its wheel. It
prints Markdown, and exits with 1 if a whole call does not fit its tool's schema.
"""

import argparse
import itertools
import json
import re
import sys
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
from bench_servers import PAVIO, Server, serving

Json = dict[str, Any]
Call = tuple[str, Json]

CATEGORIES = {
    "simple_python": "one tool, one call",
    "multiple": "several tools, one call",
    "parallel": "parallel calls",
    "irrelevance": "no tool fits",
}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
# Among an argument's accepted values, this one lets a call leave it out.
OMITTED = ""


class Reply(NamedTuple):
    calls: list[Call]
    fault: str | None


def read(wheel: Path, name: str) -> list[Json]:
    text = zipfile.Path(wheel, f"bfcl_eval/data/{name}").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def json_schema(schema: Json) -> Json:
    """The leaderboard names types as Python does."""
    converted = schema | {"type": JSON_TYPES.get(schema["type"], schema["type"])}
    if "properties" in schema:
        converted["properties"] = {key: json_schema(part) for key, part in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    return converted


def ask(server: Server, model: str, case: Json) -> Reply:
    schemas = {function["name"]: json_schema(function["parameters"]) for function in case["function"]}
    functions = [function | {"parameters": schemas[function["name"]]} for function in case["function"]]
    tools = [{"type": "function", "function": function} for function in functions]
    request = {"model": model, "messages": case["question"][0], "tools": tools}
    [choice] = server.post("/v1/chat/completions", request | {"temperature": 0, "max_tokens": 512})["choices"]
    calls: list[Call] = []
    for function in (call["function"] for call in choice["message"].get("tool_calls") or []):
        try:
            arguments = json.loads(function["arguments"])
            jsonschema.validate(arguments, schemas[function["name"]])
            calls.append((function["name"], arguments))
        except (KeyError, ValueError, jsonschema.ValidationError):
            return Reply(calls, "cut off" if choice["finish_reason"] == "length" else "malformed")
    return Reply(calls, None)


def is_same(value: Any, label: Any) -> bool:
    if isinstance(value, str) and isinstance(label, str):
        return re.sub(r"[\W_]", "", value.lower()) == re.sub(r"[\W_]", "", label.lower())
    if isinstance(value, list) and isinstance(label, list):
        return len(value) == len(label) and all(map(is_same, value, label))
    if isinstance(value, dict) and isinstance(label, dict):
        return has_accepted_values(value, label)
    return bool(value == label)


def has_accepted_values(arguments: Json, accepted: Json) -> bool:
    return arguments.keys() <= accepted.keys() and all(
        any(is_same(arguments.get(key, OMITTED), label) for label in labels)
        for key, labels in accepted.items()
    )


def is_correct(calls: list[Call], labels: list[Json]) -> bool:
    def matches(call: Call, label: Json) -> bool:
        name, arguments = call
        return name in label and has_accepted_values(arguments, label[name])

    orders = itertools.permutations(calls)
    return len(calls) == len(labels) and any(all(map(matches, order, labels)) for order in orders)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--model", default="smollm2-1.7b")
    parser.add_argument("--cases", type=int, default=50, help="of each category")
    args = parser.parse_args()

    print(f"| Cases | Correct, of {args.cases} |\n|---|---|")
    faults: Counter[str | None] = Counter()
    with serving(PAVIO, "serve", args.model, "--quantize=q8_0") as server, ThreadPoolExecutor(8) as clients:
        for category, title in CATEGORIES.items():
            file = f"BFCL_v4_{category}.json"
            cases = read(args.wheel, file)[: args.cases]
            answers = [] if category == "irrelevance" else read(args.wheel, f"possible_answer/{file}")
            labels = {answer["id"]: answer["ground_truth"] for answer in answers}
            replies = clients.map(partial(ask, server, args.model), cases)
            num_correct = 0
            for case, (calls, fault) in zip(cases, replies, strict=True):
                num_correct += fault is None and is_correct(calls, labels.get(case["id"], []))
                faults[fault] += 1
            print(f"| {title} | {num_correct} |", flush=True)
    print(f"\nReplies with a malformed call: {faults['malformed']}. Cut off in a call: {faults['cut off']}.")
    sys.exit(faults["malformed"] > 0)


if __name__ == "__main__":
    main()
