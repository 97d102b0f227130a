"""Writes small random GGUF files with llama.cpp's converter and quantizer, and transformers' logprobs.

usage: python scripts/reference/gguf_files.py LLAMA_CPP   (needs torch and transformers)

LLAMA_CPP is a checkout with llama-quantize and llama-gguf-split in build/bin. The files have no tokenizer,
which keeps them small.
"""

import importlib
import json
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from decoder import FIXTURES
from families import (
    EXPERTS,
    GEMMA4,
    GEMMA4_EXPERTS,
    GEMMA4_SMALL,
    GPT_OSS,
    GRANITE,
    QWEN3_5,
    SHARED_EXPERT,
    SMALL,
    VOCABULARY,
    WINDOW,
    load,
    longrope,
    prompts,
    randomise,
    save_random,
    write_cases,
)
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

LLAMA_CPP = Path(sys.argv[1])
sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]
gguf: Any = importlib.import_module("gguf")
in_8_bits: Any = importlib.import_module("rounding").in_8_bits
conversion: Any = importlib.import_module("conversion")

FILES = FIXTURES / "gguf"
TINY = SMALL | {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
# Every block format. The K-quants need 256 columns, so o_proj and down_proj take the others.
FORMATS = {
    "blk.0.attn_q": "q2_k",
    "blk.0.attn_k": "q3_k",
    "blk.0.attn_v": "q6_k",
    "blk.0.attn_output": "q4_0",
    "blk.0.ffn_gate": "q4_k",
    "blk.0.ffn_up": "q5_k",
    "blk.0.ffn_down": "q4_1",
    "blk.1.attn_q": "q8_0",
    "blk.1.attn_output": "q5_0",
    "blk.1.ffn_down": "q5_1",
}
TABLE_FORMATS = {
    f"blk.{index // 5}.{['attn_q', 'attn_k', 'attn_v', 'ffn_gate', 'ffn_up'][index % 5]}": kind
    for index, kind in enumerate(
        ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs", "iq4_nl", "mxfp4"]
    )
}


def convert(folder: Path, path: Path, file_type: str, has_draft_head: bool = False) -> None:
    # Gemma's converter counts the tokens here.
    tokenizer = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    converter = conversion.get_model_class(
        json.loads((folder / "config.json").read_text())["architectures"][0]
    )
    converter.no_mtp = not has_draft_head
    converter.set_vocab = converter._set_vocab_none
    converter(folder, gguf.LlamaFileType[file_type], path, model_name=path.stem).write()


def floats(name: str, model_type: str, shortest_prompt: int = 1, **settings: Any) -> None:
    dtype, file_type = (torch.float16, "MOSTLY_F16") if name == "qwen2" else (torch.bfloat16, "MOSTLY_BF16")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_random(folder, dtype, model_type, **settings)
        inputs = prompts(lengths=(shortest_prompt, 23, 60))
        write_cases(FILES / f"{name}.json", load(folder), inputs, model=f"gguf/{name}.gguf")
        convert(folder, FILES / f"{name}.gguf", file_type)


def even_importances(path: Path, modules: list[str]) -> None:
    """The smallest formats need to be told how much each of the 256 inputs matters."""
    names = [f"{module}.weight".encode() for module in modules]
    entries = [struct.pack(f"<i{len(name)}sii256f", len(name), name, 1, 256, *[1] * 256) for name in names]
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))


def quantized(fixture: str, formats: dict[str, str]) -> Any:
    """The expected values come from llama.cpp's Python package, which dequantizes the weights, and rounds
    the inputs of each product with them to 8 bits, as its kernels and ours do."""
    path = FILES / f"{fixture}.gguf"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_random(folder, torch.bfloat16, "qwen2", std=0.08, **SMALL | {"hidden_size": 256, "head_dim": 16})
        convert(folder, folder / "whole.gguf", "MOSTLY_BF16")
        choices = [word for it in formats.items() for word in ("--tensor-type", "{}.weight={}".format(*it))]
        if formats is TABLE_FORMATS:
            even_importances(folder / "importances.dat", list(formats))
            choices += ["--imatrix", "importances.dat"]
        quantizer = LLAMA_CPP / "build/bin/llama-quantize"
        subprocess.run(
            [quantizer, *choices, folder / "whole.gguf", path, "Q4_K_M", "1"], check=True, cwd=folder
        )
        model = load(folder)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert all(tensors[f"{name}.weight"].tensor_type.name.lower() == kind for name, kind in formats.items())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, SMALL["num_hidden_layers"])
    for name, parameter in model.named_parameters():
        tensor = tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    for name, module in model.named_modules():
        tensor = tensors.get(f"{names.get_name(name)}.weight", tensors["token_embd.weight"])
        if isinstance(module, torch.nn.Linear) and gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
            module.register_forward_pre_hook(lambda _, inputs: in_8_bits(inputs[0].detach()))
    write_cases(FILES / f"{fixture}.json", model, prompts(), model=f"gguf/{fixture}.gguf")
    return model


def tables() -> None:
    """Also four rows of each matrix, as the package dequantizes them."""
    state = quantized("blocks-tables", TABLE_FORMATS).state_dict()
    rows = {
        name: it[:4].clone() for name, it in state.items() if ".layers." in name and it.shape[1:] == (256,)
    }
    save_file(rows, FILES / "blocks-tables.safetensors")


def blocks() -> None:
    model = quantized("blocks", FORMATS)
    model.name_or_path = model.config.name_or_path = ""
    settings = LoraConfig(r=2, lora_alpha=3, target_modules=["k_proj", "o_proj", "up_proj"], use_dora=True)
    trained = get_peft_model(model, settings).eval()
    randomise(((key, it) for key, it in trained.named_parameters() if "lora_B" in key), std=1.0)
    trained.save_pretrained(FILES / "blocks-dora")
    (FILES / "blocks-dora/README.md").unlink(missing_ok=True)
    write_cases(FILES / "blocks-dora.json", trained, prompts(), model="gguf/blocks.gguf")


def mixtures() -> None:
    floats("granitemoe", "granitemoe", **TINY | GRANITE | EXPERTS | {"head_dim": 8})
    floats("qwen3moe", "qwen3_moe", **TINY | EXPERTS, moe_intermediate_size=8, norm_topk_prob=True)


def hybrids() -> None:
    """The first is the base of adapters too. llama.cpp joins some matrices of the dense model only."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(FIXTURES / "families/qwen3.5-vision", Path(temporary, "model")))
        convert(folder, FILES / "qwen35.gguf", "MOSTLY_BF16")
        write_cases(FILES / "qwen35.json", load(folder), prompts(), model="gguf/qwen35.gguf")
    floats("qwen35moe", "qwen3_5_moe_text", **QWEN3_5 | SHARED_EXPERT | {"hidden_size": 16})


def gpt_oss() -> None:
    """After packed.py, whose model in MXFP4 it converts too."""
    floats("gpt-oss", "gpt_oss", **GPT_OSS | {"hidden_size": 16})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(FIXTURES / "packed/mxfp4", Path(temporary, "model")))
        (folder / "dequantized.safetensors").unlink()
        convert(folder, FILES / "blocks-mxfp4.gguf", "MOSTLY_BF16")
    cases = (FIXTURES / "packed/mxfp4.json").read_text()
    (FILES / "blocks-mxfp4.json").write_text(cases.replace("packed/mxfp4", "gguf/blocks-mxfp4.gguf"))


def gemma4() -> None:
    for name, settings in [
        ("gemma4", GEMMA4),
        ("gemma4-experts", GEMMA4_EXPERTS),
        ("gemma4-small", GEMMA4_SMALL),
    ]:
        floats(name, "gemma4_text", **settings | {"hidden_size": 16, "intermediate_size": 16})


def parts() -> None:
    (FILES / "parts").mkdir()
    splitter, whole = LLAMA_CPP / "build/bin/llama-gguf-split", FILES / "qwen3moe.gguf"
    subprocess.run([splitter, "--split-max-tensors", "10", whole, FILES / "parts/qwen3moe"], check=True)
    cases = (FILES / "qwen3moe.json").read_text()
    (FILES / "qwen3moe-parts.json").write_text(cases.replace("qwen3moe", "parts/qwen3moe-00001-of-00003"))


def main() -> None:
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    original = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
    llama3 = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    } | original
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    floats("llama3", "llama", **TINY | heads, rope_parameters=llama3, attention_bias=True)
    floats("qwen2", "qwen2", **TINY, rope_parameters={"rope_type": "yarn", "factor": 4.0} | original)
    floats("qwen3", "qwen3", **TINY, tie_word_embeddings=True)
    floats("smollm3", "smollm3", **TINY | {"num_hidden_layers": 4})

    phi = {key: value for key, value in TINY.items() if key != "head_dim"} | {"hidden_size": 32}
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75} | longrope(6)
    floats(
        "phi3",
        "phi3",
        17,
        **phi,
        sliding_window=WINDOW,
        original_max_position_embeddings=16,
        rope_parameters=rope,
    )

    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    gemma = TINY | {"num_hidden_layers": 6, "query_pre_attn_scalar": 16, "sliding_window": WINDOW}
    floats("gemma3", "gemma3_text", **gemma, rope_parameters=ropes)
    mixtures()
    hybrids()
    gpt_oss()
    gemma4()
    parts()
    blocks()
    tables()


if __name__ == "__main__":
    main()
