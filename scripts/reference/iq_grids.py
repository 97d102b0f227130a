"""Writes the grids that define GGML's IQ formats, from llama.cpp's Python package.

usage: python scripts/reference/iq_grids.py   (needs gguf)
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

GRIDS = Path(__file__).parents[2] / "crates/kernels/src/spec/ggml/grids"


def main() -> None:
    for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]:
        kind: Any = getattr(gguf.quants, name)
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid)
        (GRIDS / f"{name.lower()}.bin").write_bytes(ranks.astype(np.uint8).tobytes())


if __name__ == "__main__":
    main()
