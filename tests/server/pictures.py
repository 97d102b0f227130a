"""The images, models and answers from scripts/reference/images.py."""

import base64
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("images")
ANSWERS = json.loads((FOLDER / "answers.json").read_text())["answers"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RANDOM_MODELS = ["qwen3.5", "gemma4", "gemma4-small"]
# The random models' special tokens, which a reply would not show.
NO_MARKERS = {str(token): -100 for token in range(8)}


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else (FOLDER / image).read_bytes()).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def image_part(url, detail="auto"):
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def ask(server, parts, detail="auto", **fields):
    """A part that is a file's name is that image."""
    content = [
        image_part(data_url(part), detail)
        if (FOLDER / part[:20]).exists()
        else {"type": "text", "text": part}
        for part in parts
    ]
    options = {"max_tokens": 6, "temperature": 0, "logprobs": True} | fields
    return server.client.chat.completions.create(
        model=server.model, messages=[{"role": "user", "content": content}], **options
    )


def logprobs(reply):
    return [it.logprob for it in reply.choices[0].logprobs.content]


def assert_matches(server, case, bound=1e-3, **fields):
    reply = ask(server, case["parts"], case.get("detail", "auto"), **fields)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (
        case["prompt_tokens"],
        case["text"],
    )
    assert logprobs(reply) == pytest.approx(case["logprobs"], abs=bound)
    return reply.usage.prompt_tokens_details.cached_tokens
