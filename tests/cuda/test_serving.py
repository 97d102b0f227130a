"""The CUDA build as users run it, on a card or under a simulator. scripts/cuda-test runs these."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

ADAPTER = Path(__file__).parent / "adapter"
TINY_MODEL = Path(__file__).parents[2] / "crates/engine/tests/fixtures/tiny-llama"


def counts(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_an_agent_completes_a_tool_call_with_real_weights_and_an_adapter_in_graphs(serve, check):
    with serve("smollm2-135m", "--device=cuda", "--dtype=bf16", f"--lora=caller={ADAPTER}") as server:
        assert "agree with their references" in server.stderr()
        flags = ("--base-url", server.base_url, "--model=caller", "--tools=calculate", "--temperature=0")
        run = check("run", "What is 123*45?", *flags, "--json", command="agent")
        assert run.returncode == 0, run.stderr
        record = json.loads(run.stdout)
        assert (record["answer"], record["tools"]) == ("It is 5535.", ["calculate"])

        # Each of the two prompts takes a step, and so do the tokens that a grammar forces.
        totals = counts(server)
        assert totals["pavio_graph_steps_total"] >= 0.7 * totals["pavio_steps_total"] > 10

        case = json.loads((ADAPTER / "reference.json").read_text())["cases"][0]
        reply = server.client.completions.create(
            model="caller", prompt=case["prompt"], max_tokens=8, temperature=0, logprobs=0
        )
        from_peft = case["logprobs"][len(case["prompt"]) - 1 :][:8]
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(from_peft, abs=0.15)
        assert "WARN" not in server.stderr()


@pytest.fixture(scope="module")
def small_model(check, tmp_path_factory):
    """Random weights, with eight adapters beside them."""
    folder = tmp_path_factory.mktemp("model")
    written = check("--small", "--only=adapters", "--model-dir", folder, command="gpu-check")
    assert written.returncode == 0, written.stderr
    return folder


def test_a_kernel_that_disagrees_stops_the_start_and_is_named(pavio, small_model, tmp_path):
    # The kernels are text in the binary. Only the norms take the inverse of a square root.
    right, wrong = b"\trsqrt.approx.f32", b"\t sqrt.approx.f32"
    assert right in (program := pavio.read_bytes())
    (broken := tmp_path / "pavio").write_bytes(program.replace(right, wrong))
    broken.chmod(0o755)
    command = [broken, "serve", small_model, "--device=cuda", "--port=0", "--data-dir", tmp_path / "data"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert refused.returncode == 1 and "base URL" not in refused.stderr
    assert "the kernel for norms and gates is wrong on this card" in refused.stderr


def test_the_cache_takes_what_the_warm_up_left_and_spares_some_for_later_adapters(serve, small_model):
    def tokens_and_line(*flags):
        with serve(small_model, "--device=cuda", *flags) as server:
            line = re.search(r"^memory .*\((\d+) tokens\).*", server.stderr(), re.MULTILINE)
            return int(line[1]), line[0]

    (alone, line), (beside, other) = tokens_and_line(), tokens_and_line("--lora-dir", small_model)
    # The warm-up of so small a model takes a few MiB, and 256 are spared. The estimate is over 512.
    assert 256 < float(re.search(r"([\d.]+) MiB working", line)[1]) < 512
    # A token takes 512 bytes.
    assert "2.0 GiB for adapters" in other and alone - beside == pytest.approx((2 << 30) / 512, rel=0.01)
