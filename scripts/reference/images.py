"""Writes test images, small random models with vision towers, and what transformers answers about the images.

usage: python scripts/reference/images.py   (needs torch, torchvision, transformers and pillow)

SmolVLM runs on its real weights. All goes through each model's own processor, in f32.
"""

import json
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from families import GEMMA4, GEMMA4_SMALL, QWEN3_5, randomise
from PIL import Image, ImageDraw, ImageFont, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

FOLDER = Path(__file__).resolve().parents[2] / "tests/server/images"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LETTERS = [*string.ascii_letters, *"?.,:", "Ġ", "Ċ"]
MARKERS = [
    "<pad>",
    "<end>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<|image>",
    "<|image|>",
    "<image|>",
]
VOCABULARY = {token: index for index, token in enumerate(MARKERS + LETTERS)}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else 'MARKER' }}"
    "{% endfor %}{% endif %}<end>{% endfor %}assistant:"
)
ORIENTATION = 0x0112


def draw_images() -> None:
    sign = Image.new("RGB", (400, 100), "navy")
    ImageDraw.Draw(sign).text((30, 15), "PAVIO 42", "yellow", ImageFont.load_default(64))
    sign.save(FOLDER / "sign.png")
    shapes = Image.new("RGB", (45, 70), "white")
    ImageDraw.Draw(shapes).ellipse((5, 5, 40, 40), "red")
    ImageDraw.Draw(shapes).rectangle((10, 48, 30, 66), "green")
    shapes.save(FOLDER / "shapes.png")
    ImageOps.invert(shapes).save(FOLDER / "inverted.png")
    # The same picture, as a camera and a drawing program save it.
    turn = Image.Exif()
    turn[ORIENTATION] = 6
    shapes.rotate(90, expand=True).save(FOLDER / "turned.webp", lossless=True, exif=turn)
    cut_out = Image.new("RGBA", shapes.size)
    cut_out.paste(shapes, mask=ImageOps.invert(shapes).convert("L").point(lambda grey: 255 * (grey > 0)))
    cut_out.save(FOLDER / "transparent.png")
    shapes.save(FOLDER / "shapes.gif")
    shapes.save(FOLDER / "shapes.jpg", quality=100, subsampling=0)


def answer(model: Any, processor: Any, parts: list[str], banned: list[int], **settings: Any) -> Any:
    """A part that ends in .png is an image."""
    content = [
        {"type": "image"} if part.endswith(".png") else {"type": "text", "text": part} for part in parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [Image.open(FOLDER / part) for part in parts if part.endswith(".png")]
    inputs = processor(text=[text], images=[images], return_tensors="pt", **settings)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=6, suppress_tokens=banned or None, **options)
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    tokens = [token for token in tokens if token != processor.tokenizer.eos_token_id]
    return {
        "parts": parts,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "text": processor.tokenizer.decode(tokens),
        "logprobs": [
            float(it[0].log_softmax(-1)[token]) for it, token in zip(output.logits, tokens, strict=False)
        ],
    }


def small_tokenizer(**named: str) -> Any:
    tokenizer = Tokenizer(models.BPE(VOCABULARY, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", extra_special_tokens=named
    )


def random_model(name: str, model_type: str, processor: Any, text: dict[str, Any], **settings: Any) -> Any:
    torch.manual_seed(0)
    text = text | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 1024, "pad_token_id": 0}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(model_type, text_config=text, **settings)
    )
    randomise(model.named_parameters())
    randomise((it, buffer) for it, buffer in model.named_buffers() if "std_" in it)
    for it, buffer in model.named_buffers():
        if it.endswith(("put_min", "put_max")):
            buffer.fill_(float(1 + torch.rand(1)) * (-1 if it.endswith("min") else 1))
    model.to(torch.bfloat16).save_pretrained(FOLDER / name)
    processor.save_pretrained(FOLDER / name)
    (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
    model = AutoModelForImageTextToText.from_pretrained(FOLDER / name, dtype=torch.float32).eval()
    prompts = [["shapes.png", "What is it?"], ["Compare this, " * 15, "sign.png", "inverted.png", "Well?"]]
    return [answer(model, processor, parts, list(range(len(MARKERS)))) for parts in prompts]


def qwen() -> Any:
    sizes = {"shortest_edge": 64 * 64, "longest_edge": 96 * 96}
    images = transformers.Qwen2VLImageProcessor(
        size=sizes, patch_size=4, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.5, 0.7]
    )
    template = TEMPLATE.replace("MARKER", "<|vision_start|><|image_pad|><|vision_end|>")
    processor = transformers.Qwen3VLProcessor(
        images, small_tokenizer(), transformers.Qwen3VLVideoProcessor(), chat_template=template
    )
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 3, 1],
    }
    vision = {"depth": 2, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 4, "num_position_embeddings": 25}
    text = QWEN3_5 | {"head_dim": 32, "rope_parameters": rope}
    return random_model(
        "qwen3.5",
        "qwen3_5",
        processor,
        text,
        vision_config=vision,
        image_token_id=VOCABULARY["<|image_pad|>"],
    )


def gemma(name: str, text: dict[str, Any], **tower: Any) -> Any:
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {f"{kind}_token": "<|vision_start|>" for kind in ("audio", "boa", "eoa")}
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer=small_tokenizer(**named),
        video_processor=transformers.Gemma4VideoProcessor(),
        chat_template=TEMPLATE.replace("MARKER", "<|image|>"),
    )
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"num_key_value_heads": 1, "head_dim": 12, "patch_size": 4, "position_embedding_size": 64}
    text = text | {"vocab_size_per_layer_input": len(VOCABULARY)}
    return random_model(
        name, "gemma4", processor, text, vision_config=vision | tower, image_token_id=VOCABULARY["<|image|>"]
    )


def smolvlm() -> Any:
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    tiled = answer(model, processor, ["sign.png", "What does the sign say?"], [])
    coarse = answer(
        model, processor, ["What colour is the circle?", "shapes.png"], [], do_image_splitting=False
    )
    return [tiled, coarse | {"detail": "low"}]


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    draw_images()
    answers = {
        "qwen3.5": qwen(),
        "gemma4": gemma("gemma4", GEMMA4 | {"use_bidirectional_attention": "vision"}, standardize=True),
        "gemma4-small": gemma("gemma4-small", GEMMA4_SMALL, use_clipped_linears=True),
        SMOLVLM: smolvlm(),
    }
    text = json.dumps({"transformers": transformers.__version__, "answers": answers})
    (FOLDER / "answers.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
