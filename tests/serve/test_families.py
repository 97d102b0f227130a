"""The catalog, and what the newer families ask of the server. Their replies are scripted."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TEMPLATES = ROOT / "crates/chat/tests/fixtures/templates"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
# As Qwen3.5's does, it opens the reasoning, and drops that of the turns before the last question.
FORGETFUL = """\
{% set last = namespace(question=0) %}
{% for message in messages %}{% if message.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == 'assistant' and loop.index > last.question %}
<think>
{{ message.reasoning_content }}
</think>

{% endif %}
{{ message.content }}<|im_end|>
{% endfor %}
<|im_start|>assistant
<think>
"""


@pytest.fixture
def scripted(serve, smollm2, tmp_path):
    """Serves a published shape with SmolLM2's tokenizer, and these markers added to it."""

    def start(shape, template, replies, markers=""):
        tokenizer = json.loads((smollm2 / "tokenizer.json").read_text(encoding="utf-8"))
        added = tokenizer["added_tokens"]
        added += [added[0] | {"id": id, "content": text} for id, text in enumerate(markers.split(), 49152)]
        config = json.loads((ROOT / "models/shapes" / shape / "config.json").read_text())
        config.get("text_config", config)["eos_token_id"] = 2
        files = {"tokenizer.json": tokenizer, "config.json": config, "replies.json": replies}
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content), encoding="utf-8")
        (tmp_path / "chat_template.jinja").write_text(template)
        return serve(tmp_path, "--script", tmp_path / "replies.json")

    return start


def test_the_catalog_says_what_fits_and_what_is_downloaded(check, smollm2, tmp_path):
    def listing(*flags, env=None):
        result = check("--json", *flags, command="models", env=env)
        return {model["name"]: model for model in json.loads(result.stdout)}

    card = listing("--gpu-memory=23GiB")
    assert [name for name, model in card.items() if model["default"]] == ["qwen3.5-27b"]
    assert card["gpt-oss-20b"]["fits"] and card["qwen3.5-35b-a3b"]["fits"] and not card["gemma-4-31b"]["fits"]
    assert card["smollm2-135m"]["downloaded"]
    assert not any(model["downloaded"] for model in listing(env={"HF_HUB_CACHE": str(tmp_path)}).values())
    assert "`pavio serve` runs qwen3.5-9b" in check("--gpu-memory=12GiB", command="models").stdout


def test_the_next_turn_resumes_a_recurrent_state_although_the_reasoning_is_dropped(scripted):
    replies = [{"say": "Let me think. " * 20 + "\n</think>\n\nSim."}]
    messages = [{"role": "system", "content": "Seja breve. " * 100}]
    with scripted("qwen3.5-27b", FORGETFUL, replies) as server:
        last_prompt = 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Pergunta {turn}. " * 30})
            reply = server.client.chat.completions.create(model=server.model, messages=messages)
            message = reply.choices[0].message
            assert message.content == "Sim." and message.reasoning_content.startswith("Let me")
            # A snapshot lies on the border of a block, at least 8 tokens before the prompt's end.
            assert reply.usage.prompt_tokens_details.cached_tokens > last_prompt - 8 - 16
            messages.append(message.model_dump(exclude_none=True))
            last_prompt = reply.usage.prompt_tokens


HARMONY = (
    "gpt-oss-20b",
    "channels",
    "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
    '<|constrain|>json<|message|>{"city": "São Paulo"}<|call|>',
    "<|channel|>final<|message|>Faz sol.<|return|>",
)
GEMMA4 = (
    "gemma-4-26b-a4b",
    "marked",
    '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>São Paulo<|"|>}<tool_call|>'
    "<|tool_response>",
    "Faz sol.<turn|>",
)


@pytest.mark.parametrize(
    ("shape", "template", "markers", "call", "answer"), [HARMONY, GEMMA4], ids=["harmony", "gemma4"]
)
def test_a_call_and_its_answer_reach_the_sdk(scripted, shape, template, markers, call, answer):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    with scripted(shape, source, [{"say": call}, {"when": "31 graus", "say": answer}], markers) as server:
        request = {"model": server.model, "tools": TOOLS, "reasoning_effort": "low"}
        messages = [{"role": "user", "content": "Que tempo faz?"}]
        first = server.client.chat.completions.create(messages=messages, **request).choices[0]
        [made] = first.message.tool_calls
        assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Hm.")
        assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"city": "São Paulo"})

        result = {"role": "tool", "tool_call_id": made.id, "content": "31 graus"}
        messages += [first.message.model_dump(exclude_none=True), result]
        chunks = server.client.chat.completions.create(messages=messages, stream=True, **request)
        assert "".join(it.choices[0].delta.content or "" for it in chunks if it.choices) == "Faz sol."
