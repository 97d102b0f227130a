"""Writes a random PEFT adapter of each kind, for the checkpoints of families.py, and its logprobs in f32.

usage: python scripts/reference/adapters.py   (needs torch, transformers and peft)
"""

import os
import shutil
from typing import Any

import peft
import torch
from decoder import FIXTURES
from families import VOCABULARY, load, prompts, randomise, write_cases
from peft import LoraConfig, PeftModel, get_peft_model

ADAPTERS = FIXTURES / "adapters"
ATTENTION = ["q_proj", "v_proj"]
TABLES = ["embed_tokens", "lm_head"]


def resized(base: str, vocabulary: int) -> Any:
    torch.manual_seed(0)
    model = load(FIXTURES / base)
    model.name_or_path = model.config.name_or_path = f"../../{base}"
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def adapter(
    name: str, base: str, vocabulary: int = VOCABULARY, save_tables: Any = "auto", **settings: Any
) -> None:
    base, folder = f"families/{base}", ADAPTERS / name
    # PEFT looks for the base by its relative path, to see whether the vocabulary has changed.
    folder.mkdir(parents=True)
    os.chdir(folder)
    config = LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ATTENTION} | settings)
    trained: Any = get_peft_model(resized(base, vocabulary), config).eval()
    trainable = [(key, it) for key, it in trained.named_parameters() if it.requires_grad]
    randomise((key, it) for key, it in trainable if "magnitude" not in key)
    for key, parameter in trainable:
        if "magnitude" in key:
            parameter.data *= 0.7 + 0.6 * torch.rand_like(parameter)
    trained.save_pretrained(folder, save_embedding_layers=save_tables)
    (folder / "README.md").unlink(missing_ok=True)

    inputs = prompts(vocabulary, (23, 40))
    inputs[0][5:9] = range(vocabulary - 4, vocabulary)
    loaded: Any = PeftModel.from_pretrained(resized(base, vocabulary), folder).eval()
    tokens = torch.tensor([inputs[0]])
    torch.testing.assert_close(
        loaded(tokens).logits, trained(tokens).logits, msg=f"{name} did not survive saving"
    )
    write_cases(ADAPTERS / f"{name}.json", trained, inputs, peft=peft.__version__, model=base)


def mixtures() -> None:
    # PEFT turns these modules of transformers 4 into the fused tensors, and doubles the rank of `gate | up`.
    adapter("experts", "qwen3-moe", target_modules=["q_proj", "gate", "gate_proj", "up_proj", "down_proj"])
    adapter(
        "experts-down", "qwen3-moe", target_parameters=["layers.3.mlp.experts.down_proj"], use_rslora=True
    )
    fused = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    patterns: dict[str, Any] = {
        "alpha_pattern": {"block_sparse_moe.experts.down_proj": 9, "router.weight": 1}
    }
    adapter("granite-experts", "granitemoe", target_parameters=fused, **patterns)
    adapter("granite-saved-router", "granitemoe", modules_to_save=["router", "model.norm"])


def hybrids() -> None:
    adapter("delta", "qwen3.5-vision", target_modules="all-linear", use_dora=True)
    adapter("delta-biases", "qwen3.5-vision", target_modules=["in_proj_qkv", "in_proj_a"], lora_bias=True)
    saved = ["linear_attn.norm", "q_norm", "input_layernorm", "in_proj_z"]
    adapter("delta-saved", "qwen3.5-vision", modules_to_save=saved)
    modules = ["out_proj", "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"]
    adapter(
        "shared-expert", "qwen3.5-moe", target_modules=modules, target_parameters=["experts.gate_up_proj"]
    )


def gpt_oss() -> None:
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    adapter("gpt-oss", "gpt-oss", target_modules="all-linear", target_parameters=fused)


def gemma4() -> None:
    adapter("gemma4-small", "gemma4-small", target_modules="all-linear", use_dora=True)
    norms = ["q_norm", "k_norm", "per_layer_projection_norm", "post_per_layer_input_norm"]
    adapter("gemma4-norms", "gemma4-small", modules_to_save=norms)
    modules, fused = ["q_proj", "k_proj", "router.proj"], ["experts.gate_up_proj", "experts.down_proj"]
    saved = ["q_norm", "post_feedforward_layernorm_2"]
    adapter("gemma4-experts", "gemma4-experts", target_modules=modules, target_parameters=fused)
    adapter("gemma4-saved", "gemma4-experts", modules_to_save=saved)


def main() -> None:
    shutil.rmtree(ADAPTERS, ignore_errors=True)
    grown = VOCABULARY + 3
    new_tokens = [7, *range(VOCABULARY, grown)]

    # This base has biases, and its head is its embedding.
    adapter("lora", "qwen2", target_modules="all-linear")
    adapter("rslora", "qwen2", target_modules=["o_proj"], r=16, use_rslora=True)
    patterns: dict[str, Any] = {
        "rank_pattern": {"layers.1.mlp.up_proj": 32},
        "alpha_pattern": {r"^model\.layers\.1\..*up_proj": 128},
    }
    adapter("patterns", "qwen2", target_modules=["up_proj"], r=8, lora_alpha=16, **patterns)
    adapter("dora", "qwen2", target_modules="all-linear", use_dora=True)
    adapter("biases", "qwen2", bias="all", lora_bias=True)
    adapter("one-layer", "qwen2", layers_to_transform=[1], modules_to_save=["input_layernorm", "model.norm"])
    adapter("tied-saved-embedding", "qwen2", grown, modules_to_save=["embed_tokens"])
    adapter("tied-saved-together", "qwen2", grown, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    adapter("tied-resized", "qwen2", VOCABULARY - 4)
    adapter("tied-tokens", "qwen2", grown, save_tables=False, trainable_token_indices=new_tokens)
    adapter("tied-tokens-and-tables", "qwen2", grown, trainable_token_indices=new_tokens)
    adapter("tied-tokens-lora-head", "qwen2", target_modules=["lm_head"], trainable_token_indices=[7, 60])
    adapter("tied-lora-embedding", "qwen2", grown, target_modules=["embed_tokens"])
    adapter("tied-lora-together", "qwen2", target_modules=["embed_tokens"], ensure_weight_tying=True)

    # This one has a head of its own.
    adapter("saved-tables", "mistral", grown, modules_to_save=TABLES)
    adapter("saved-linear", "mistral", target_modules=["gate_proj"], modules_to_save=["up_proj"])
    adapter("lora-tables", "mistral", save_tables=False, target_modules=TABLES)
    adapter("dora-tables", "mistral", grown, target_modules=TABLES, use_dora=True)
    adapter(
        "tokens", "mistral", grown, trainable_token_indices={"embed_tokens": new_tokens, "lm_head": [3, 65]}
    )

    adapter("fused", "phi3", target_modules=["qkv_proj", "gate_up_proj"], use_dora=True)
    norms = ["q_norm", "post_feedforward_layernorm"]
    targets = [*ATTENTION, "embed_tokens"]
    adapter("vision", "gemma3-vision", save_tables=False, target_modules=targets, modules_to_save=norms)
    mixtures()
    hybrids()
    gpt_oss()
    gemma4()


if __name__ == "__main__":
    main()
