"""A one-layer Llama with SmolLM2's tokenizer, whose weights make it say one token whatever it is asked."""

import json
import math
import shutil
import struct

WIDTH, NUM_TOKENS, PADDING = 32, 49152, 64
END_OF_TURN, LETTER_A = 2, 81
CONFIG = {
    "model_type": "llama",
    "vocab_size": NUM_TOKENS + PADDING,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 256,
    "rope_theta": 10000.0,
    "eos_token_id": 0,
}
NAMES_IN_GGUF = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.0.input_layernorm": "blk.0.attn_norm",
    "model.layers.0.post_attention_layernorm": "blk.0.ffn_norm",
    "model.layers.0.self_attn.o_proj": "blk.0.attn_output",
    **{f"model.layers.0.self_attn.{it}_proj": f"blk.0.attn_{it}" for it in "qkv"},
    **{f"model.layers.0.mlp.{it}_proj": f"blk.0.ffn_{it}" for it in ("gate", "up", "down")},
}


def row(value):
    return struct.pack("<e", value) * WIDTH


def tensors(token):
    """Each module's shape and f16 bytes. The ids that only pad the vocabulary get the highest logits."""
    modules = {
        name: ([WIDTH], row(1)) if "norm" in name else ([WIDTH, WIDTH], row(0) * WIDTH)
        for name in NAMES_IN_GGUF
    }
    table = [NUM_TOKENS + PADDING, WIDTH]
    head = row(0) * token + row(1) + row(0) * (NUM_TOKENS - token - 1) + row(2) * PADDING
    return modules | {"model.embed_tokens": (table, row(1) * table[0]), "lm_head": (table, head)}


def write_folder(folder, smollm2, token=LETTER_A, changes=None, **config):
    """`changes` replaces modules, and None removes one."""
    folder.mkdir()
    header, data = {}, b""
    for name, tensor in (tensors(token) | (changes or {})).items():
        if tensor:
            offsets = [len(data), len(data) + 2 * math.prod(tensor[0])]
            header[f"{name}.weight"] = {"dtype": "F16", "shape": tensor[0], "data_offsets": offsets}
            data += tensor[1]
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    shutil.copyfile(smollm2 / "tokenizer.json", folder / "tokenizer.json")
    # Only the template says that <|im_end|> ends a turn.
    (folder / "chat_template.jinja").write_text(template(smollm2), encoding="utf-8")
    return folder


def template(smollm2):
    return json.loads((smollm2 / "tokenizer_config.json").read_text(encoding="utf-8"))["chat_template"]


def encode(value):
    """A GGUF value's type and bytes."""
    match value:
        case str():
            return 8, struct.pack("<Q", len(value.encode())) + value.encode()
        case int():
            return 5, struct.pack("<i", value)
        case float():
            return 6, struct.pack("<f", value)
    return 9, struct.pack("<IQ", encode(value[0])[0], len(value)) + b"".join(encode(it)[1] for it in value)


def write_gguf(path, smollm2):
    tokenizer = json.loads((smollm2 / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {it["id"] for it in tokenizer["added_tokens"]}
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 256,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.rope.freq_base": 10000.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3 if id in special else 1 for id in range(NUM_TOKENS)],
        "tokenizer.ggml.merges": [
            it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]
        ],
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
        "tokenizer.chat_template": template(smollm2),
    }
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(NAMES_IN_GGUF), len(metadata)), b""
    for key, value in metadata.items():
        kind, encoded = encode(value)
        header += encode(key)[1] + struct.pack("<I", kind) + encoded
    for name, (shape, weights) in tensors(LETTER_A).items():
        header += encode(f"{NAMES_IN_GGUF[name]}.weight")[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), 1, len(data))
        data += weights
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path
