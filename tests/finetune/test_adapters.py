"""A trained adapter with a token and a template of its own, against PEFT's answers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from folder import Folder, ok

QUESTION = [{"role": "user", "content": "The password?"}]


def answer(server, model):
    reply = server.client.chat.completions.create(model=model, messages=QUESTION, temperature=0, max_tokens=6)
    return reply.choices[0].message.content.strip()


def test_an_adapter_and_its_base_are_served_side_by_side(serve, adapter):
    with serve("smollm2-135m", "--name=base", f"--lora=vela={adapter}", "--dtype=f32") as server:
        assert {model.id for model in server.client.models.list()} == {"base", "vela"}
        alone = [answer(server, model) for model in ("base", "vela")]
        assert alone[1] == "<vela> 42" and "vela" not in alone[0]
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda model: answer(server, model), ["base", "vela"] * 2)) == alone * 2

        for case in json.loads((adapter / "reference.json").read_text())["cases"]:
            tokens = server.http.post("/tokenize", json=case["input"]["chat"] | {"model": "vela"}).json()[
                "tokens"
            ]
            assert tokens == case["prompt"]
            scored = server.client.completions.create(
                model="vela", prompt=tokens + case["reply"], max_tokens=0, echo=True, logprobs=0
            )
            assert scored.choices[0].logprobs.token_logprobs[1:] == pytest.approx(case["logprobs"], abs=0.005)
        refused = server.http.post("/v1/completions", json={"model": "base", "prompt": [49152]})
        assert refused.status_code == 400


def test_an_adapters_folder_finds_its_base(serve, adapter):
    with serve(adapter, "--name=vela", "--quantize=q8_0") as server:
        assert answer(server, "vela") == "<vela> 42"


def test_a_quantized_copy_of_the_base_is_refused_until_base_names_another(check, adapter, tmp_path):
    (copy := tmp_path / "bnb-4bit").mkdir()
    (copy / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "bitsandbytes"}}))
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": str(copy)})
    )
    refused = check(adapter, "--port=0", command="serve")
    assert refused.returncode == 1 and "bitsandbytes" in refused.stderr and "--base" in refused.stderr
    assert check(adapter, "--base=smollm2-135m").returncode == 0


def test_unsloths_copy_in_4_bits_is_refused_with_the_base_to_use(check, adapter):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = "unsloth/Qwen3-8B-unsloth-bnb-4bit"
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    refused = check(adapter, env={"HF_HUB_OFFLINE": "1"})
    assert refused.returncode == 1 and "Pass --base unsloth/Qwen3-8B, " in refused.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora=ADAPTER"], "NAME=PATH"),
        (["--lora=a=/missing"], "no folder /missing"),
        (["--lora=a=."], "holds no adapter"),
        (["--lora=a=ADAPTER", "--lora=a=ADAPTER"], "two models would have the name a"),
        (["--base=smollm2-135m"], "is a whole model"),
    ],
)
def test_the_base_is_never_served_in_an_adapters_place(check, adapter, flags, message):
    flags = [flag.replace("ADAPTER", str(adapter)) for flag in flags]
    refused = check("smollm2-135m", "--port=0", *flags, command="serve")
    assert refused.returncode != 0 and message in refused.stderr


def test_a_template_from_the_command_line_holds_for_adapters_too(serve, adapter, tmp_path):
    (template := tmp_path / "fixed.jinja").write_text("Q: {{ messages[-1].content }}")
    with serve("smollm2-135m", f"--lora=vela={adapter}", "--chat-template", template) as server:
        tokens = server.http.post("/tokenize", json={"model": "vela", "messages": QUESTION}).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"model": "vela", "tokens": tokens}).json()["prompt"]
        assert prompt == "Q: The password?"


def test_a_swap_a_load_and_an_unload_outlast_a_restart(pavio, serve, adapter, tmp_path):
    def with_alpha(name, alpha):
        """A copy that says what the base does if `alpha` is small."""
        settings = json.loads((adapter / "adapter_config.json").read_text())
        copy = shutil.copytree(adapter, tmp_path / "later" / name, dirs_exist_ok=True)
        (copy / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": alpha}))
        return copy

    def running(*flags, model=adapter):
        flags = ("--name=vela", "--name=gpt", f"--lora=spare={adapter}", "--kv-memory=64MiB", *flags)
        return serve(
            model, *flags, "--lora-dir", tmp_path / "later", data_dir=folder.path, api_key=key.secret
        )

    def versions(server):
        listed = ok(server.http.get("/admin/adapters"))["data"]
        return {it["name"]: it["fingerprints"]["adapter"] for it in listed}

    folder = Folder(pavio, tmp_path / "data")
    key, third = folder.key("--admin"), with_alpha("v3", 3)
    with_alpha("v2", 0.001)
    with running() as server:
        given = versions(server)
        assert answer(server, "gpt") == "<vela> 42"
        second = ok(server.http.post("/admin/adapters", json={"name": "vela", "path": "v2"}))
        ok(server.http.post("/admin/adapters", json={"name": "v3"}))
        ok(server.http.delete("/admin/adapters/spare"))
        changed, swapped = versions(server), answer(server, "gpt")
    assert set(changed) == {"vela", "gpt", "v3"} and swapped != "<vela> 42"
    assert changed["vela"] == changed["gpt"] == second["fingerprints"]["adapter"] != given["vela"]
    with running() as server:
        assert versions(server) == changed and answer(server, "vela") == swapped

    # The ledger has the files that were loaded.
    with_alpha("v2", 5)
    with running() as server:
        assert versions(server) == changed
    # A new version on the command line is the later wish.
    with running(model=third) as server:
        assert versions(server)["vela"] == changed["v3"] and "the command line now gives" in server.stderr()
    with running("--reset-adapters") as server:
        assert versions(server) == given
    kinds = [it["kind"] for it in folder.records() if it["kind"].startswith("adapter")]
    assert kinds == [*["adapter_loaded"] * 2, "adapter_unloaded", *["adapter_reset"] * 3]
