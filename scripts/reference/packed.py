"""Writes a small random model as AWQ, GPTQ, compressed-tensors, FP8 and MXFP4 pack it.

usage: python scripts/reference/packed.py

It needs torch, transformers, gguf, compressed-tensors, and the sources of autoawq and auto-gptq. Beside each
model are two of its matrices as that library dequantizes them, and transformers' logprobs with all of those.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from decoder import FIXTURES
from families import GPT_OSS, SMALL, load, prompts, save_random, write_cases
from rounding import in_8_bits
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

PACKED = FIXTURES / "packed"
SHAPE = SMALL | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
GROUP = 64
# Gives a weight's tensors, and the weight that they stand for.
Pack = Callable[[Any], tuple[dict[str, Any], Any]]


def without_extensions(name: str) -> Any:
    """Imports a module but not its packages, which need CUDA and an old transformers."""
    parts = name.split(".")
    if parts[0] not in sys.modules:
        root: Any = importlib.util.find_spec(parts[0])
        for count in range(1, len(parts)):
            package = sys.modules[".".join(parts[:count])] = types.ModuleType(".".join(parts[:count]))
            package.__path__ = [str(Path(root.origin).parent.joinpath(*parts[1:count]))]
    return importlib.import_module(name)


def on_levels(weight: Any, is_symmetric: bool) -> tuple[Any, Any, Any]:
    """A module whose weights are on 16 levels, and each group's scale and zero. The libraries pack that."""
    groups = weight.view(len(weight), -1, GROUP)
    scales = (groups.abs().amax(2) / 7).half().float()
    zeros = torch.full_like(scales, 8) if is_symmetric else torch.randint_like(scales, 5, 12)
    levels = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    module = torch.nn.Linear(*weight.T.shape, bias=False)
    module.weight.data = ((levels - zeros[..., None]) * scales[..., None]).view_as(weight)
    return module, scales, zeros


def awq(weight: Any) -> tuple[dict[str, Any], Any]:
    library, (module, scales, zeros) = without_extensions("awq.modules.linear.gemm"), on_levels(weight, False)
    packed = library.WQLinear_GEMM.from_linear(module, 4, GROUP, scales=scales.T, zeros=zeros.T)
    weight = library.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), weight.T


def gptq(is_symmetric: bool, weight: Any) -> tuple[dict[str, Any], Any]:
    library = without_extensions("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
    packed = library.QuantLinear(4, GROUP, *weight.T.shape, bias=True, weight_dtype=torch.float32)
    packed.pack(*on_levels(weight, is_symmetric), None)
    return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(weight.shape[1])).T


def compressed(settings: dict[str, Any], weight: Any) -> tuple[dict[str, Any], Any]:
    arguments, is_float = QuantizationArgs(**settings), settings["type"] == "float"
    groups = weight.view(len(weight), -1, settings.get("group_size", weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    library = FloatQuantizationCompressor if is_float else PackedQuantizationCompressor
    scales = scales.bfloat16()
    packed = library.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return packed, library.decompress(packed | {"weight_scale": scales.float()}, scheme)["weight"]


def fp8(weight: Any) -> tuple[dict[str, Any], Any]:
    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(32, 32)))
    values, scales = Fp8Quantize(quantizer).convert({"it.weight": weight}).values()
    return {"weight": values, "weight_scale_inv": scales}, Fp8Dequantize(quantizer)._dequantize_one(
        values, scales
    )


def write(name: str, pack: Pack, is_blocks: bool = True, **quantization_config: Any) -> None:
    folder = PACKED / name
    with tempfile.TemporaryDirectory() as temporary:
        save_random(Path(temporary), torch.bfloat16, "llama", std=0.15, **SHAPE)
        model, config = load(Path(temporary)), json.loads(Path(temporary, "config.json").read_text())
    tensors = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    for key, module in model.requires_grad_(False).named_modules():
        if key.endswith("_proj"):
            packed, module.weight.data = pack(tensors.pop(f"{key}.weight").float())
            tensors |= {f"{key}.{part}": tensor.contiguous() for part, tensor in packed.items()}
            if is_blocks:
                # As Pavio's CPU kernels do for blocks.
                module.register_forward_pre_hook(lambda _, inputs: in_8_bits(inputs[0]))
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    samples = {
        key: it.contiguous() for key, it in model.state_dict().items() if "k_proj" in key or "down" in key
    }
    save_file(samples, folder / "dequantized.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    write_cases(PACKED / f"{name}.json", model, prompts(), model=f"packed/{name}")


def write_compressed(name: str, layout: str, **weights: Any) -> None:
    groups = {
        "group_0": {"targets": ["Linear"], "weights": QuantizationArgs(**weights).model_dump(mode="json")}
    }
    settings: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
    }
    write(name, partial(compressed, weights), weights["type"] == "int", **settings)


def write_mxfp4() -> None:
    """Any bytes are valid blocks, so these are random. transformers dequantizes them as it loads."""
    folder = PACKED / "mxfp4"
    save_random(folder, torch.bfloat16, "gpt_oss", **GPT_OSS | {"hidden_size": 64, "intermediate_size": 32})
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        num_experts, num_inputs, num_outputs = tensors.pop(name).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )

    settings = {"quantization_config": Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings).float()
    for layer in model.requires_grad_(False).eval().model.layers:
        experts = layer.mlp.experts
        experts.register_forward_pre_hook(lambda _, inputs: (in_8_bits(inputs[0]), *inputs[1:]))
        experts._apply_gate = partial(lambda gate, x: in_8_bits(gate(x)), experts._apply_gate)
    up, down = experts.gate_up_proj[3].T[1::2], experts.down_proj[4].T
    samples = {"3.up_proj": up.contiguous(), "4.down_proj": down.contiguous()}
    samples = {f"model.layers.1.mlp.experts.{name}.weight": it for name, it in samples.items()}
    save_file(samples, folder / "dequantized.safetensors")
    write_cases(PACKED / "mxfp4.json", model, prompts(), model="packed/mxfp4")


def main() -> None:
    shutil.rmtree(PACKED, ignore_errors=True)
    four: dict[str, Any] = {"bits": 4, "group_size": GROUP}
    write("awq", awq, quant_method="awq", version="gemm", zero_point=True, **four)
    write("gptq", partial(gptq, True), quant_method="gptq", sym=True, desc_act=False, **four)
    write("gptq-zeros", partial(gptq, False), quant_method="gptq", sym=False, desc_act=False, **four)
    integers: dict[str, Any] = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    write_compressed("compressed", "pack-quantized", **integers)
    write_compressed("compressed-zeros", "pack-quantized", **integers, symmetric=False)
    write_compressed("fp8-rows", "float-quantized", type="float", num_bits=8, strategy="channel")
    write("fp8", fp8, False, quant_method="fp8", weight_block_size=[32, 32])
    write_mxfp4()


if __name__ == "__main__":
    main()
