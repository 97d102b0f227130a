import pytest
from wire import chunks

PROMPT = "A ação: one, two, three,"


@pytest.fixture
def complete(server):
    def create(prompt=PROMPT, **options):
        options = {"temperature": 0, "max_tokens": 6} | options
        return server.client.completions.create(model=server.model, prompt=prompt, **options)

    return create


def token_ids(server, text):
    return server.http.post("/tokenize", json={"model": server.model, "prompt": text}).json()["tokens"]


def test_it_continues_for_sixteen_tokens_by_default(complete):
    reply = complete(max_tokens=None)
    assert reply.choices[0].text.startswith(" four, five")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_texts_token_ids_and_lists_of_them_agree(server, complete):
    prompts = [PROMPT, "The capital of France is"]
    ids = [token_ids(server, prompt) for prompt in prompts]
    alone = [complete(prompt).choices[0].text for prompt in prompts]
    assert complete(ids[0]).choices[0].text == alone[0]
    for batch in (prompts, ids):
        reply = complete(batch, n=2)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(alone[:1] * 2 + alone[1:] * 2))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 24)


def test_echoed_logprobs_score_the_prompt_as_generating_it_did(complete):
    generated = complete(logprobs=2).choices[0]
    text = PROMPT + generated.text
    echoed = complete(text, echo=True, logprobs=1, max_tokens=0).choices[0]
    logprobs = echoed.logprobs
    assert echoed.text == text
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[-6:] == pytest.approx(generated.logprobs.token_logprobs, abs=1e-3)
    assert logprobs.text_offset[-6:] == generated.logprobs.text_offset
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert text.startswith(token, offset) or token.startswith("bytes:")
    own = generated.logprobs
    for token, logprob, top in zip(own.tokens, own.token_logprobs, own.top_logprobs, strict=True):
        assert len(top) == 2 and top[token] == logprob == max(top.values())


def test_a_stream_is_the_same_reply(server, complete):
    options = {"echo": True, "logprobs": 0, "stop": " six", "max_tokens": 12}
    whole = complete(**options).choices[0]
    assert (whole.text, whole.finish_reason) == (PROMPT + " four, five,", "stop")
    body = {"model": server.model, "prompt": PROMPT, "temperature": 0, "stream": True} | options
    body["stream_options"] = {"include_usage": True}
    *pieces, last = chunks(server.http.post("/v1/completions", json=body))
    choices = [piece["choices"][0] for piece in pieces]
    assert "".join(choice["text"] for choice in choices) == whole.text
    for field in ("tokens", "text_offset"):
        assert [x for choice in choices for x in choice["logprobs"][field]] == getattr(whole.logprobs, field)
    assert (choices[-1]["finish_reason"], last["choices"], last["usage"]["completion_tokens"]) == (
        "stop",
        [],
        5,
    )


def test_detokenize_undoes_tokenize(server):
    text = "Olá, 🦩!\r\n<|im_end|>"
    assert server.http.post("/detokenize", json={"tokens": token_ids(server, text)}).json() == {
        "prompt": text
    }
