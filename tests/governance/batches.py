"""Batches, as OpenAI's SDK makes and reads them."""

import json

import openai
from folder import CHAT, MODEL, eventually


def client_of(server, key):
    return openai.OpenAI(base_url=server.base_url, api_key=key.secret, max_retries=0)


def line(custom_id, text="Hi", **fields):
    body = {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": 2} | fields
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}, ensure_ascii=False
    )


def start(client, lines, endpoint=CHAT, **fields):
    content = lines if isinstance(lines, bytes) else "".join(f"{it}\n" for it in lines).encode()
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def when(client, batch, is_reached):
    return eventually(lambda: is_reached(now := client.batches.retrieve(batch.id)) and now, timeout_s=240)


def ended(client, batch):
    return when(client, batch, lambda now: now.status not in ("in_progress", "cancelling"))


def results(client, file_id):
    return [json.loads(it) for it in client.files.content(file_id).text.splitlines()] if file_id else []


def cost(outputs):
    """At the prices of `PRICED`."""
    usages = [it["response"]["body"]["usage"] for it in outputs]
    return sum(usage["prompt_tokens"] + 2 * usage["completion_tokens"] for usage in usages)
