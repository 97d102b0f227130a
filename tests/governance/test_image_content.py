"""An image is content."""

import openai
import pytest
from batches import client_of, line
from pictures import FOLDER, data_url, encoded


def look(client, user, **source):
    content = [{"type": "input_image"} | source, {"type": "input_text", "text": "Well?"}]
    return client.responses.create(
        model="m", input=[{"role": "user", "content": content}], max_output_tokens=1, user=user
    )


def test_it_is_logged_only_in_full_and_goes_with_its_subject(serve, fresh):
    keys = {level: fresh.key("--log-content", level) for level in ("none", "redacted", "full")}
    sample = encoded("sign.png")[200:260]
    with serve(FOLDER / "qwen3.5", "--name", "m", data_dir=fresh.path, api_key=keys["none"].secret) as server:
        for level, key in keys.items():
            response = look(client_of(server, key), "ana", image_url=data_url("sign.png"))
            assert fresh.holds(sample) == (level == "full")
        assert fresh.holds("[IMAGE]")

        client = server.client
        hers, his = (client.files.create(file=FOLDER / "shapes.png", purpose="vision") for _ in range(2))
        look(client, "ana", file_id=hers.id)
        look(client, "rui", file_id=his.id)
        assert client.files.content(his.id).content == (FOLDER / "shapes.png").read_bytes()
        fresh.run("audit", "erase", "--subject", "ana")
        assert list(client.files.list()) == [his] and not fresh.holds(sample)
        with pytest.raises(openai.NotFoundError):
            client_of(server, keys["full"]).responses.retrieve(response.id)


def test_a_file_goes_with_whoever_named_it_even_if_no_model_saw_it(governed, shared):
    client = client_of(governed, shared.key())
    files = [client.files.create(file=FOLDER / "shapes.png", purpose="vision") for _ in range(4)]
    contents = [[{"type": "input_image", "file_id": it.id}] for it in files]
    with pytest.raises(openai.NotFoundError):
        look(client, "eva-5", file_id=files[0].id)
    client.conversations.create(
        items=[{"role": "user", "content": contents[1]}], extra_body={"user": "eva-5"}
    )
    unrun = client.files.create(
        file=("a.jsonl", line("a", contents[2], user="eva-5").encode()), purpose="batch"
    )
    with pytest.raises(openai.NotFoundError):
        look(governed.client, "eva-5", file_id=files[3].id)
    shared.run("audit", "erase", "--subject", "eva-5")
    assert list(client.files.list()) == [unrun, files[3]], "another key cannot tie it"
