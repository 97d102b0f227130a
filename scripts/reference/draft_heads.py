"""Gives random Qwen3.5 models a draft head that has learnt their greedy replies by heart.

usage: python scripts/reference/draft_heads.py LLAMA_CPP   (after families.py; needs what gguf_files.py does)

transformers ignores the `mtp.*` tensors, so the head is built here from its decoder layer, joined as
llama.cpp's `qwen35.cpp` joins it. Its guesses are right only where an engine computes it the same way.
"""

import json
import shutil
from typing import Any

import torch
from decoder import FIXTURES, case
from families import load, prompts, randomise
from gguf_files import convert
from safetensors.torch import load_file, save_file

DRAFTS = FIXTURES / "drafts"
REPLY_LEN = 24
DEPTH = 3


class DraftHead(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, text: Any) -> None:
        super().__init__()
        width, layer = text.config.hidden_size, text.config.layer_types.index("full_attention")
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(text.norm)(width, eps=text.config.rms_norm_eps) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([type(text.layers[layer])(text.config, layer)])

    def forward(self, embedded: Any, hidden: Any, rotation: Any, mask: Any) -> Any:
        joined = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        return self.norm(self.layers[0](self.fc(joined), position_embeddings=rotation, attention_mask=mask))


def guesses(model: Any, text: Any, head: DraftHead, reply: dict[str, Any]) -> tuple[Any, Any]:
    """The logits of every chain of guesses within the reply, and the tokens that they should give.

    A row of depth 0 has the model's own hidden state. A deeper one has that of the row above it, and sees
    its own chain and the rows of depth 0 up to where that started."""
    tokens = torch.tensor(reply["prompt"] + reply["tokens"] + [0] * (DEPTH + 1))
    length = len(tokens) - DEPTH - 1
    hidden = text(tokens[None, :length]).last_hidden_state
    for num_depths in range(1, DEPTH + 1):
        depths, starts = torch.cartesian_prod(torch.arange(num_depths), torch.arange(length)).T
        is_context = (depths == 0) & (starts <= starts[:, None])
        is_chain = (starts == starts[:, None]) & (depths <= depths[:, None])
        mask = torch.where(is_context | is_chain, 0.0, -torch.inf)[None, None]
        positions = starts + depths
        rotation = text.rotary_emb(hidden, positions.expand(3, 1, -1))
        output = head(text.embed_tokens(tokens[positions + 1])[None], hidden, rotation, mask)
        hidden = torch.cat([hidden, output[:, -length:]], 1)
    is_wanted = (starts >= len(reply["prompt"]) - 1) & (positions + 2 < length)
    return model.lm_head(output[0, is_wanted]), tokens[positions + 2][is_wanted]


def train(model: Any, cases: list[dict[str, Any]]) -> DraftHead:
    torch.manual_seed(0)
    text = getattr(model.model, "language_model", model.model)
    head = DraftHead(text)
    randomise(head.named_parameters())
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)
    for _ in range(400):
        logits, wanted = map(torch.cat, zip(*(guesses(model, text, head, it) for it in cases), strict=True))
        loss = torch.nn.functional.cross_entropy(logits, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    least = logits.softmax(-1).gather(1, wanted[:, None]).min()
    print(f"the least certain of {len(wanted)} guesses has {least:.3f}")
    return head


def write(name: str, base: str) -> None:
    folder = DRAFTS / name
    shutil.copytree(FIXTURES / "families" / base, folder)
    model = load(folder)
    cases = [case(model, prompt, REPLY_LEN) for prompt in prompts(lengths=(23, 60))]
    learnt = {f"mtp.{key}": it.to(torch.bfloat16) for key, it in train(model, cases).state_dict().items()}
    save_file(load_file(folder / "model.safetensors") | learnt, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    (DRAFTS / f"{name}.json").write_text(json.dumps({"cases": cases}) + "\n")


def main() -> None:
    shutil.rmtree(DRAFTS, ignore_errors=True)
    write("dense", "qwen3.5-vision")
    write("experts", "qwen3.5-moe")
    convert(DRAFTS / "dense", DRAFTS / "dense.gguf", "MOSTLY_BF16", has_draft_head=True)
    (DRAFTS / "dense/tokenizer.json").unlink()
    cases = json.loads((DRAFTS / "dense.json").read_text())
    (DRAFTS / "converted.json").write_text(json.dumps(cases | {"model": "drafts/dense.gguf"}) + "\n")


if __name__ == "__main__":
    main()
