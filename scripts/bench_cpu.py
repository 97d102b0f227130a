"""Measures Pavio beside stock candle-transformers and the processor's own limits, on an idle machine.

usage: python3 scripts/bench_cpu.py [--model NAME] [--rounds N] [--no-build]

It prints Markdown, and exits with 1 if a goal is missed. A speed goal is a ratio to the baseline; where that
ratio would pass the processor's limit, it is 70% of the limit. Memory is read from /proc, so it needs Linux.
"""

import argparse
import statistics
import subprocess
import sys
from typing import Any

from bench_servers import PAVIO, RELEASE, ROOT, run_json, serving

INPUT_TOKENS, OUTPUT_TOKENS = 512, 64
BASELINE_OUTPUT_TOKENS = 16
GOAL_RATIOS = {"bf16": 3.0, "q8_0": 1.5}
GOAL_SHARE_OF_LIMIT = 0.7
MEMORY_ALLOWANCE = 300e6


def measure_pavio(model: str, weights: str) -> dict[str, Any]:
    """Both speeds on a fresh server, its peak resident memory, and the tokens that it has cached."""
    quantize = "none" if weights == "bf16" else weights
    flags = ["--device=cpu", "--dtype=bf16", f"--quantize={quantize}", "--no-speculation"]
    with serving(PAVIO, "serve", model, *flags) as server:
        sizes = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        results = [server.bench(workload, **sizes) for workload in ("prefill", "decode")]
        return {result["workload"]: result["tokens_per_second"] for result in results} | {
            "resident": server.peak_resident_bytes(),
            "kv_tokens": sum(result["input_tokens"] + result["output_tokens"] for result in results),
        }


def median(rounds: list[dict[str, Any]], key: str) -> float:
    return float(statistics.median(figures[key] for figures in rounds))


def report(weights: str, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> bool:
    model = theirs[0]
    bytes_per_step = model["weight_bytes"] + (INPUT_TOKENS + OUTPUT_TOKENS / 2) * model["kv_bytes_per_token"]
    flops, bandwidth = median(theirs, "peak_flops"), median(theirs, "read_bandwidth")
    limits = {"prefill": flops / model["flops_per_prompt_token"], "decode": bandwidth / bytes_per_step}
    print(
        f"\n{weights}; {model['cpu']}; FMA peak {flops / 1e9:.0f} GFLOP/s; reads {bandwidth / 1e9:.1f} GB/s\n"
    )
    print("| tokens/s | Pavio | candle | ratio | limit | share of it | goal | met |\n" + "|---" * 8 + "|")
    all_met = True
    for phase, limit in limits.items():
        speed, baseline = median(ours, phase), median(theirs, phase)
        goal = GOAL_RATIOS[weights] * baseline
        goal = GOAL_SHARE_OF_LIMIT * limit if goal > limit else goal
        all_met &= speed >= goal
        cells = f"{speed:.1f} | {baseline:.1f} | {speed / baseline:.2f}"
        cells += f" | {limit:.1f} | {speed / limit:.0%} | {goal:.1f}"
        print(f"| {phase} | {cells} | {'yes' if speed >= goal else 'NO'} |")
    extra = max(
        it["resident"] - model["weight_bytes"] - it["kv_tokens"] * model["kv_bytes_per_token"] for it in ours
    )
    print(f"\nPeak resident memory beyond the weights and the KV in use: {extra / 1e6:.0f} MB")
    return all_met and bool(extra <= MEMORY_ALLOWANCE)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="smollm2-360m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-build", action="store_true", help="use the release build that is there")
    args = parser.parse_args()
    if not args.no_build:
        build = ["cargo", "build", "--release", "--workspace", "--bin", "pavio", "--example", "baseline"]
        subprocess.run(build, cwd=ROOT, check=True)
    all_met = True
    for weights in GOAL_RATIOS:
        ours, theirs = [], []
        for _ in range(args.rounds):
            theirs.append(
                run_json(
                    RELEASE / "examples/baseline", args.model, weights, INPUT_TOKENS, BASELINE_OUTPUT_TOKENS
                )
            )
            ours.append(measure_pavio(args.model, weights))
        all_met &= report(weights, ours, theirs)
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
