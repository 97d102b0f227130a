"""Writes a small random checkpoint of each family with transformers, and its logprobs in f32.

usage: python scripts/reference/families.py   (needs torch and transformers)

A fixture names a checkpoint and may carry another config.json for it, so that one set of weights covers
several RoPE scalings, windows and older spellings.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from decoder import FIXTURES, case
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

FAMILIES = FIXTURES / "families"
VOCABULARY = 64
SMALL: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ONE_HEAD = {"num_attention_heads": 1}
# No multiple of a KV block, and shorter than the prompts.
WINDOW = 20
SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
GRANITE: dict[str, Any] = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.09,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    # Large enough to show beside the residual multiplier.
    "rms_norm_eps": 0.05,
}
EXPERTS: dict[str, Any] = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN3_5: dict[str, Any] = SMALL | {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHARED_EXPERT: dict[str, Any] = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
GPT_OSS: dict[str, Any] = (
    SMALL | EXPERTS | {"head_dim": 16, "sliding_window": WINDOW, "intermediate_size": 24}
)
# The blocks of the layers without a window are half the size of the others'.
GEMMA4: dict[str, Any] = SMALL | {
    "num_hidden_layers": 4,
    "layer_types": SLIDING_THEN_FULL * 2,
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS: dict[str, Any] = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": SLIDING_THEN_FULL,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 8,
}
GEMMA4_SMALL: dict[str, Any] = GEMMA4 | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}


def randomise(parameters: Any, std: float = 0.2) -> None:
    """Wide enough that every weight shows in the logits. A norm's weights stay around their initial value."""
    for name, parameter in parameters:
        mean = float(parameter.detach().mean().round()) if "norm" in name or "scal" in name else 0.0
        torch.nn.init.normal_(parameter, mean=mean, std=std)
        if name.endswith("A_log"):
            # Heads that forget within a few tokens, and heads that remember the whole prompt.
            parameter.data += torch.linspace(-4, 0, len(parameter))
        if name.endswith(("sinks", "gate_up_proj_bias")):
            # Sinks that outweigh the keys, and activations past their limit.
            parameter.data *= 20


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_random(folder: Path, dtype: Any, model_type: str, std: float = 0.2, **settings: Any) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings)
    model = auto_class(config).from_config(config)
    randomise(model.named_parameters(), std)
    randomise(((name, it) for name, it in model.named_buffers() if name.endswith("layer_scalar")), std)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)


def load(folder: Path) -> Any:
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32).eval()


def prompts(vocabulary: int = VOCABULARY, lengths: tuple[int, ...] = (1, 23, 60)) -> list[list[int]]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def write_cases(path: Path, model: Any, inputs: list[list[int]], /, **about: Any) -> None:
    head = json.dumps({"transformers": transformers.__version__} | about)[:-1]
    cases = ",\n".join(json.dumps(case(model, prompt, 8)) for prompt in inputs)
    path.write_text(f'{head}, "cases": [\n{cases}\n]}}\n', encoding="utf-8")


def family(name: str, dtype: Any, model_type: str, **settings: Any) -> None:
    save_random(FAMILIES / name, dtype, model_type, **settings)
    write_cases(FAMILIES / f"{name}.json", load(FAMILIES / name), prompts(), model=f"families/{name}")


def variant(
    name: str, model: str, without: tuple[str, ...] = (), shortest_prompt: int = 1, **changes: Any
) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(FIXTURES / model, Path(temporary, "model")))
        saved = json.loads((folder / "config.json").read_text())
        config = {key: value for key, value in saved.items() if key not in without} | changes
        (folder / "config.json").write_text(json.dumps(config))
        inputs = prompts(lengths=(shortest_prompt, 23, 60))
        write_cases(FAMILIES / f"{name}.json", load(folder), inputs, model=model, config=config)


def longrope(num_pairs: int) -> dict[str, Any]:
    return {
        "short_factor": [1 + pair / 32 for pair in range(num_pairs)],
        "long_factor": [1 + pair / 2 for pair in range(num_pairs)],
    }


def mixtures() -> None:
    bf16, small = torch.bfloat16, SMALL | ONE_HEAD
    family("granite", bf16, "granite", **small | GRANITE, mlp_bias=True, tie_word_embeddings=True)
    # An expert's `gate | up` is square, as in Granite 3.1 1B, so its shape does not show a transposition.
    family("granitemoe", bf16, "granitemoe", **small | GRANITE | EXPERTS | {"intermediate_size": 16})

    # Only the second and the fourth layer have experts.
    spaced = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [5]}
    qwen = small | EXPERTS | spaced | {"head_dim": 16, "moe_intermediate_size": 8}
    family("qwen3-moe", bf16, "qwen3_moe", **qwen, norm_topk_prob=True)
    window: dict[str, Any] = {"use_sliding_window": True, "sliding_window": WINDOW}
    variant("qwen3-moe-window", "families/qwen3-moe", ("norm_topk_prob",), **window)
    # As Qwen publishes it, which transformers 4 needs too.
    config = FAMILIES / "qwen3-moe/config.json"
    config.write_text(config.read_text().replace("num_local_experts", "num_experts"))


def hybrids() -> None:
    bf16 = torch.bfloat16
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    family("qwen3.5-vision", bf16, "qwen3_5", text_config=QWEN3_5, vision_config=vision)
    wide = {"head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 32}
    # The tests of drafts run it on tiny-qwen3's prompts.
    wide["vocab_size"] = 200
    family("qwen3.5", bf16, "qwen3_5_text", **QWEN3_5 | wide, attention_bias=True, tie_word_embeddings=True)
    variant("qwen3.5-interval", "families/qwen3.5", ("layer_types",), full_attention_interval=2)
    family("qwen3.5-moe", bf16, "qwen3_5_moe_text", **QWEN3_5 | SHARED_EXPERT)


def gpt_oss() -> None:
    family("gpt-oss", torch.bfloat16, "gpt_oss", **GPT_OSS)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
    variant("gpt-oss-published", "families/gpt-oss", ("rope_parameters",), rope_scaling=yarn, rope_theta=900)


def gemma4() -> None:
    bf16 = torch.bfloat16
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4}
    family("gemma4-vision", bf16, "gemma4", text_config=GEMMA4 | {"pad_token_id": 0}, vision_config=vision)
    family("gemma4-experts", bf16, "gemma4_text", **GEMMA4_EXPERTS)
    published: dict[str, Any] = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    variant("gemma4-published", "families/gemma4-experts", ("per_layer_config",), **published)
    family("gemma4-small", bf16, "gemma4_text", **GEMMA4_SMALL)
    wide = GEMMA4 | ONE_HEAD | {"num_hidden_layers": 2, "layer_types": SLIDING_THEN_FULL, "hidden_size": 16}
    wide |= {"num_key_value_heads": 1, "head_dim": 64, "global_head_dim": 512}
    family("gemma4-unified", bf16, "gemma4_unified_text", std=0.1, **wide)


def main() -> None:
    shutil.rmtree(FAMILIES, ignore_errors=True)
    bf16 = torch.bfloat16
    old_rope = ("rope_parameters",)

    family("llama-bias", torch.float32, "llama", **SMALL | ONE_HEAD, attention_bias=True, mlp_bias=True)
    linear = {"type": "linear", "factor": 4.0}
    variant("llama2-linear", "tiny-llama", old_rope, rope_scaling=linear)
    variant("llama2-dynamic", "tiny-llama", old_rope, rope_scaling={"type": "dynamic", "factor": 2.0})

    family("qwen2", torch.float16, "qwen2", **SMALL, tie_word_embeddings=True)
    window: dict[str, Any] = {"sliding_window": WINDOW, "max_window_layers": 1}
    variant("qwen2-window", "families/qwen2", ("layer_types",), use_sliding_window=True, **window)
    variant("qwen2-unused-window", "families/qwen2", ("layer_types",), use_sliding_window=False, **window)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    variant("qwen2-yarn", "families/qwen2", old_rope, rope_theta=1000.0, rope_scaling=yarn)
    tuned_yarn = yarn | {
        "beta_fast": 8,
        "beta_slow": 2,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
    }
    variant("qwen2-tuned-yarn", "families/qwen2", old_rope, rope_theta=1000.0, rope_scaling=tuned_yarn)
    variant("qwen3-window", "tiny-qwen3", use_sliding_window=True, layer_types=SLIDING_THEN_FULL, **window)

    family("mistral", bf16, "mistral", **SMALL | ONE_HEAD | {"head_dim": 128}, sliding_window=WINDOW)
    variant("mistral-no-window", "families/mistral", sliding_window=None)
    variant("mistral-alternating", "families/mistral", layer_types=SLIDING_THEN_FULL)
    # As after merging an adapter that trained the head of a tied model.
    variant("mistral-wrongly-tied", "families/mistral", tie_word_embeddings=True)

    phi = {key: value for key, value in SMALL.items() if key != "head_dim"} | ONE_HEAD | {"hidden_size": 96}
    family("phi3", bf16, "phi3", **phi, sliding_window=WINDOW)
    short = {"rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75} | longrope(36)
    variant(
        "phi4-short-factors", "families/phi3", original_max_position_embeddings=128, rope_parameters=short
    )
    variant(
        "phi3-long-factors",
        "families/phi3",
        old_rope,
        shortest_prompt=17,
        original_max_position_embeddings=16,
        rope_theta=10000.0,
        rope_scaling={"type": "su"} | longrope(48),
    )

    gemma = SMALL | ONE_HEAD | {"sliding_window": WINDOW, "layer_types": SLIDING_THEN_FULL}
    family("gemma3", bf16, "gemma3_text", **gemma | {"head_dim": 256, "query_pre_attn_scalar": 100})
    variant(
        "gemma3-older",
        "families/gemma3",
        (*old_rope, "layer_types", "_sliding_window_pattern", "head_dim", "tie_word_embeddings"),
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2, "vision_use_head": False}
    family("gemma3-vision", bf16, "gemma3", text_config=gemma, vision_config=vision, mm_tokens_per_image=1)

    smol = SMALL | ONE_HEAD | {"no_rope_layer_interval": 2}
    family("smollm3", bf16, "smollm3", **smol)
    derived = (*old_rope, "layer_types", "no_rope_layers")
    variant("smollm3-window", "families/smollm3", derived, use_sliding_window=True, sliding_window=WINDOW)
    mixtures()
    hybrids()
    gpt_oss()
    gemma4()


if __name__ == "__main__":
    main()
