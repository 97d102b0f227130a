"""Validates a running server's replies and stream events against OpenAI's OpenAPI description.

pavio serve smollm2-135m --embedding-model sentence-transformers/all-MiniLM-L6-v2
python scripts/check_openapi.py openapi.json.gz http://127.0.0.1:8000/v1

The description is that of github.com/openai/openai-openapi, as JSON, gzipped or not.
"""

import argparse
import gzip
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

Json = dict[str, Any]

QUESTION = "What is the capital of France?"
PLACE = {"type": "object", "properties": {"city": {"enum": ["Paris", "Porto"]}}, "required": ["city"]}
FUNCTION = {"name": "locate", "description": "Finds a city.", "parameters": PLACE}
FORMAT = {"name": "place", "schema": PLACE}


def allow_nulls(node: Any) -> Any:
    """Rewrites OpenAPI 3.0's `nullable: true`, which JSON Schema does not know."""
    if isinstance(node, list):
        return [allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    rewritten = {key: allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [rewritten, {"type": "null"}]} if node.get("nullable") is True else rewritten


def load_components(path: Path) -> Any:
    data = path.read_bytes()
    components = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["components"]
    schemas = components["schemas"]
    # The description gives a chunk the schema of a whole reply, though only the last chunk has a reason.
    chunk = schemas["CompletionChunk"] = json.loads(json.dumps(schemas["CreateCompletionResponse"]))
    chunk["properties"]["choices"]["items"]["properties"]["finish_reason"]["nullable"] = True
    return allow_nulls(components)


class Checker:
    def __init__(self, components: Any, base_url: str) -> None:
        self.components = components
        self.http = httpx.Client(base_url=base_url, timeout=600)
        self.checked: Counter[str] = Counter()
        self.num_failures = 0

    def validate(self, schema: str, value: Json) -> None:
        root = {"$ref": f"#/components/schemas/{schema}", "components": self.components}
        self.checked[value["type"] if schema == "ResponseStreamEvent" else schema] += 1
        if error := best_match(Draft202012Validator(root).iter_errors(value)):
            self.num_failures += 1
            print(f"{schema} at {error.json_path}: {error.message[:300]}\n  {json.dumps(value)[:600]}")

    def reply(self, schema: str, path: str, body: Json | None = None) -> Json:
        reply = self.http.request("GET" if body is None else "POST", path, json=body)
        if reply.is_success == (schema == "ErrorResponse"):
            sys.exit(f"{path} gave status {reply.status_code}: {reply.text[:600]}")
        value: Json = reply.json()
        self.validate(schema, value)
        return value

    def stream(self, schema: str, path: str, body: Json) -> None:
        reply = self.http.post(path, json=body | {"stream": True}).raise_for_status()
        lines = [line for line in reply.text.split("\n") if line.startswith("data: {")]
        if not lines:
            sys.exit(f"{path} streamed no event")
        for line in lines:
            self.validate(schema, json.loads(line.removeprefix("data: ")))


def check_completions(checker: Checker, model: str) -> None:
    shared = {"model": model, "temperature": 0, "max_tokens": 60, "stream_options": {"include_usage": True}}
    chat_variants: list[Json] = [
        {},
        {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 3},
        {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
    ]
    for variant in chat_variants:
        body = shared | {"messages": [{"role": "user", "content": QUESTION}]} | variant
        checker.reply("CreateChatCompletionResponse", "chat/completions", body)
        checker.stream("CreateChatCompletionStreamResponse", "chat/completions", body)
    # Not `echo` with `logprobs`: the first token's null, which evaluation tools rely on, is not described.
    text_variants: list[Json] = [{"echo": True}, {"prompt": [[100, 200], [300]], "logprobs": 2}]
    for variant in text_variants:
        body = shared | {"prompt": QUESTION, "max_tokens": 4} | variant
        checker.reply("CreateCompletionResponse", "completions", body)
        checker.stream("CompletionChunk", "completions", body)


def check_responses(checker: Checker, model: str) -> None:
    tool = {"type": "function", **FUNCTION}
    namespace = {"type": "namespace", "name": "map", "description": "Maps.", "tools": [tool]}
    variants: list[Json] = [
        {"instructions": "Be brief.", "metadata": {"team": "a"}, "reasoning": {"effort": "low"}},
        {"max_output_tokens": 3, "top_logprobs": 2},
        {"tools": [tool], "tool_choice": {"type": "function", "name": "locate"}},
        {"tools": [namespace], "tool_choice": "required", "parallel_tool_calls": False},
        {"text": {"format": {"type": "json_schema", **FORMAT}}},
    ]
    for variant in variants:
        body = {"model": model, "input": QUESTION, "temperature": 0, "max_output_tokens": 60} | variant
        stored = checker.reply("Response", "responses", body)["id"]
        checker.reply("Response", f"responses/{stored}")
        checker.stream("ResponseStreamEvent", "responses", body)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("description", type=Path)
    parser.add_argument("base_url")
    arguments = parser.parse_args()
    checker = Checker(load_components(arguments.description), arguments.base_url)

    models = [model["id"] for model in checker.reply("ListModelsResponse", "models")["data"]]
    checker.reply("Model", f"models/{models[0]}")
    check_completions(checker, models[0])
    check_responses(checker, models[0])
    checker.reply("CreateEmbeddingResponse", "embeddings", {"model": models[-1], "input": ["One", "Two"]})
    checker.reply("ErrorResponse", "chat/completions", {"model": models[0]})
    checker.reply("ErrorResponse", "responses/resp_unknown")
    checker.reply("ErrorResponse", "unknown")

    for name, count in sorted(checker.checked.items()):
        print(f"{count:5} {name}")
    print(f"{checker.checked.total()} checked, {checker.num_failures} invalid")
    sys.exit(checker.num_failures > 0)


if __name__ == "__main__":
    main()
