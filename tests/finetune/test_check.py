"""`pavio check` passes what is sound, and names each kind of fault."""

import json

from parrot import WIDTH, row, write_folder


def mismatches(result):
    """Each topic's faults."""
    found = {}
    for line in result.stdout.splitlines():
        if line.startswith("MISMATCH"):
            found[line[9:22].strip()] = found.get(line[9:22].strip(), "") + line[22:]
    assert result.returncode == bool(found), result.stdout + result.stderr
    return found


def test_every_faulty_tensor_is_listed(check, smollm2, tmp_path):
    changes = {"model.norm": None, "score": ([WIDTH], row(1))}
    changes["model.layers.0.input_layernorm"] = ([WIDTH], row(float("nan")))
    found = mismatches(check(write_folder(tmp_path / "model", smollm2, changes=changes)))
    assert set(found) == {"tensors", "values"}
    assert (
        "model.norm.weight is missing" in found["tensors"] and "score.weight has no place" in found["tensors"]
    )
    assert "input_layernorm.weight holds a NaN" in found["values"]


def test_memory_is_planned_for_a_named_size(check, smollm2, tmp_path):
    model = write_folder(tmp_path / "model", smollm2)
    fitting = check(model, "--gpu-memory=23GiB")
    assert not mismatches(fitting) and "of 23.0 GiB free" in fitting.stdout and "256 tokens" in fitting.stdout
    assert "does not fit" in mismatches(check(model, "--gpu-memory=512MiB"))["memory"]


def test_an_adapter_that_does_not_fit_is_a_mismatch(check, smollm2, adapter, tmp_path):
    found = mismatches(check(write_folder(tmp_path / "model", smollm2), "--lora", adapter))
    assert "does not fit the base" in found["adapter"]


def test_a_reference_shows_another_template_and_other_weights(check, adapter):
    def compare():
        return check(adapter, "--dtype=f32", "--reference", adapter / "reference.json")

    agreeing = compare()
    assert not mismatches(agreeing) and "all 2 have the trainer's tokens" in agreeing.stdout

    (adapter / "chat_template.jinja").unlink()
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"use_rslora": True}))
    found = mismatches(compare())
    assert set(found) == {"prompts", "logprobs"} and "case 1: from token 1" in found["prompts"]


def test_a_file_that_is_no_reference_is_refused(check, adapter):
    refused = check(adapter, "--reference", adapter / "adapter_config.json")
    assert refused.returncode == 1 and "trainer.py" in refused.stderr
