"""Measures Pavio beside llama-server, on the same GGUF files and threads, in turns, on an idle machine.

usage: python3 scripts/bench_llama_cpp.py FOLDER [PART ...] [--rounds N] [--threads N] [--avx2]

FOLDER is the one that scripts/llama-cpp-setup filled. The parts are small, agents, large, experts,
experts_agents, hybrid, hybrid_agents, speculation and growth; the default is all. It prints Markdown, and
exits with 1 if a goal is missed. growth needs matplotlib, and draws docs/growth.svg.

Build first: cargo build --release --workspace --bin pavio --example limits
"""

import argparse
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench_servers import PAVIO, RELEASE, ROOT, Server, run_json, serving

Start = Callable[[], AbstractContextManager[Server]]
Figures = dict[str, float]

SMALL = "smollm2-360M-q8_0.gguf"
MIXTURE = "granite-3.1-1b-q8_0.gguf"
HYBRID = "qwen3.5-0.8b-shape-q8_0.gguf"
CONTEXTS = [512, 2000, 4000, 8000]
STREAMS = [1, 2, 4, 8, 16, 32, 64]
# llama-server's options that bear on agent traffic. Pavio is compared with the fastest.
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "8")
AGENT_SETUPS = {
    "plain": (),
    "unified": ("--kv-unified",),
    "ngrams": NGRAMS,
    "both": ("--kv-unified", *NGRAMS),
}
# The small file's keys and values, in 16 bits: 32 layers of 5 heads of 64.
SMALL_KV_BYTES_PER_TOKEN = 32 * 5 * 64 * 2 * 2


@dataclass
class Bench:
    folder: Path
    rounds: int
    threads: int
    is_avx2: bool
    agent_setup: str | None
    all_met: bool = True

    def pavio(self, file: str, *flags: str) -> Start:
        model = self.folder / "gguf" / file
        return partial(serving, PAVIO, "serve", model, "--device=cpu", f"--threads={self.threads}", *flags)

    def plain(self, file: str) -> Start:
        """Each step then gives one token, so that the kernels are measured and not the text."""
        return self.pavio(file, "--no-speculation")

    def llama(self, file: str, slots: int, context: int, *flags: str) -> Start:
        """It touches its whole cache, so it gets no more than the workload needs. It reads the file and does
        not map it, or the weights that it repacks would count twice as resident."""
        name = "llama-server-avx2" if self.is_avx2 else "llama.cpp/build/bin/llama-server"
        program, model = self.folder / name, self.folder / "gguf" / file
        sizes = ["--threads", self.threads, "--parallel", slots, "--ctx-size", slots * context]
        return partial(serving, program, "--model", model, "--load-mode", "none", *sizes, *flags)

    def alternate(self, starts: list[Start], measure: Callable[[Server], Figures]) -> list[Figures]:
        """Each server's medians, over rounds that start it afresh."""
        seen: list[dict[str, list[float]]] = [defaultdict(list) for _ in starts]
        for _ in range(self.rounds):
            for start, figures in zip(starts, seen, strict=True):
                with start() as server:
                    for name, value in measure(server).items():
                        figures[name].append(value)
        print([dict(figures) for figures in seen], file=sys.stderr)
        return [{name: statistics.median(values) for name, values in figures.items()} for figures in seen]

    def row(self, name: str, ours: float, theirs: float, goal: float | None, is_cost: bool = False) -> None:
        ratio = ours / theirs
        is_met = goal is None or (ratio <= goal if is_cost else ratio >= goal)
        self.all_met &= is_met
        verdict = "" if goal is None else f"{goal}{'' if is_met else ', MISSED'}"
        print(f"| {name} | {ours:.4g} | {theirs:.4g} | {ratio:.2f} | {verdict} |", flush=True)


def heading(title: str, ours: str = "Pavio", theirs: str = "llama.cpp") -> None:
    print(f"\n| {title} | {ours} | {theirs} | ratio | goal |\n|---|---|---|---|---|")


def speed(server: Server, workload: str, **flags: object) -> float:
    return float(server.bench(workload, **flags)["tokens_per_second"])


def small(bench: Bench) -> None:
    def measure(server: Server) -> Figures:
        figures = {workload: speed(server, workload) for workload in ("prefill", "decode", "concurrent")}
        return figures | {"bandwidth": run_json(RELEASE / "examples/limits", bench.threads)["read_bandwidth"]}

    ours, theirs = bench.alternate([bench.plain(SMALL), bench.llama(SMALL, 8, 768)], measure)
    heading("SmolLM2-360M, Q8_0")
    bench.row("prefill, 512 tokens, tokens/s", ours["prefill"], theirs["prefill"], 2.0)
    bench.row("decode at 512, sampled, tokens/s", ours["decode"], theirs["decode"], 1.9)
    bench.row("decode, 8 streams, tokens/s", ours["concurrent"], theirs["concurrent"], 2.5)
    # A step reads the whole file but for its tokenizer, and on average the keys and values of 544 tokens.
    step_bytes = (bench.folder / "gguf" / SMALL).stat().st_size + 544 * SMALL_KV_BYTES_PER_TOKEN
    heading("memory bandwidth", "decode", "reading alone")
    bench.row("GB/s", ours["decode"] * step_bytes / 1e9, ours["bandwidth"] / 1e9, 0.85)


def converse(server: Server, workload: str) -> Figures:
    result = server.bench(workload)
    counts = {name: result[name] for name in ("input_tokens", "output_tokens", "wrong_replies")}
    return counts | {workload: result["turns_per_second"]}


def agent_starts(bench: Bench, file: str) -> list[Start]:
    def trial(flags: tuple[str, ...]) -> float:
        with bench.llama(file, 8, 2048, *flags)() as server:
            rate = converse(server, "agents")["agents"]
        print(f"llama-server {' '.join(flags)}: {rate:.3f} turns/s", flush=True)
        return rate

    flags = AGENT_SETUPS[bench.agent_setup] if bench.agent_setup else max(AGENT_SETUPS.values(), key=trial)
    return [bench.pavio(file), bench.llama(file, 8, 2048, *flags)]


def agents(bench: Bench) -> None:
    starts = agent_starts(bench, SMALL)
    ours, theirs = bench.alternate(starts, partial(converse, workload="agents"))
    warm = replace(bench, rounds=1).alternate(starts, partial(converse, workload="agents-warm"))
    heading("8 agents, 4 turns each")
    bench.row("a new system prompt, turns/s", ours["agents"], theirs["agents"], 5.0)
    bench.row("one that both have cached, in one round", warm[0]["agents-warm"], warm[1]["agents-warm"], None)
    bench.row("tokens read in a turn", ours["input_tokens"], theirs["input_tokens"], None)
    bench.row("tokens written in a turn", ours["output_tokens"], theirs["output_tokens"], None)
    if ours["wrong_replies"] or theirs["wrong_replies"]:
        print("\nReplies were cut short or ignored the schema, so these figures do not compare.")
        bench.all_met = False


def large(bench: Bench) -> None:
    def measure(server: Server) -> Figures:
        result = server.bench("decode", output_tokens=32)
        prefill = result["input_tokens"] / result["first_token_ms"]["p50"] * 1e3
        return {
            "prefill": prefill,
            "decode": result["tokens_per_second"],
            "GB": server.peak_resident_bytes() / 1e9,
        }

    for weights in ("bf16", "q4_k_m"):
        file = f"smollm2-1.7B-{weights}.gguf"
        ours, theirs = bench.alternate([bench.plain(file), bench.llama(file, 1, 768)], measure)
        heading(f"SmolLM2-1.7B, {weights.upper()}")
        bench.row("prefill, 512 tokens, tokens/s", ours["prefill"], theirs["prefill"], 1.0)
        bench.row("decode at 512, sampled, tokens/s", ours["decode"], theirs["decode"], 1.0)
        bench.row("peak resident memory, GB", ours["GB"], theirs["GB"], 1.0, is_cost=True)


def rates(bench: Bench, file: str, title: str) -> None:
    def measure(server: Server) -> Figures:
        return {workload: speed(server, workload) for workload in ("prefill", "decode", "concurrent")}

    ours, theirs = bench.alternate([bench.plain(file), bench.llama(file, 8, 768)], measure)
    heading(title)
    bench.row(
        "prefill, 512 tokens, tokens/s", ours["prefill"], theirs["prefill"], 2.0 if bench.is_avx2 else 2.5
    )
    bench.row("decode at 512, sampled, tokens/s", ours["decode"], theirs["decode"], 1.3)
    bench.row("decode, 8 streams, tokens/s", ours["concurrent"], theirs["concurrent"], 2.0)


def turns(bench: Bench, file: str, title: str) -> None:
    ours, theirs = bench.alternate(agent_starts(bench, file), partial(converse, workload="agents"))
    heading(title)
    bench.row(
        "8 agents, 4 turns each, turns/s", ours["agents"], theirs["agents"], 5.0 if bench.is_avx2 else 8.0
    )
    bench.row("tokens written in a turn", ours["output_tokens"], theirs["output_tokens"], None)


def experts(bench: Bench) -> None:
    rates(bench, MIXTURE, "Granite 3.1 1B-A400M, Q8_0")


def experts_agents(bench: Bench) -> None:
    turns(bench, MIXTURE, "Granite 3.1 1B-A400M, Q8_0")


def hybrid(bench: Bench) -> None:
    rates(bench, HYBRID, "Qwen3.5 0.8B's shape, random weights, Q8_0")


def hybrid_agents(bench: Bench) -> None:
    turns(bench, HYBRID, "Qwen3.5 0.8B's shape, random weights, Q8_0")


def speculation(bench: Bench) -> None:
    """3% is less than a machine drifts by in a minute. So both servers stay up and take short turns, and the
    pair with the median ratio is given."""
    with bench.pavio(SMALL)() as on, bench.plain(SMALL)() as off:

        def median_pair(count: int, measure: Callable[[Server], float]) -> tuple[float, float]:
            pairs = [(measure(on), measure(off)) for _ in range(count)]
            return sorted(pairs, key=lambda pair: pair[0] / pair[1])[count // 2]

        def turn_rate(num_agents: int) -> Callable[[Server], float]:
            return lambda server: server.bench("agents", streams=num_agents)["turns_per_second"]

        heading("speculation", "on", "off")
        sampled = median_pair(31, partial(speed, workload="decode", input_tokens=32))
        bench.row("sampled text, where nothing repeats, tokens/s", *sampled, 0.97)
        counts = on.get("/health")
        bench.row("1 agent, turns/s", *median_pair(bench.rounds, turn_rate(1)), None)
        bench.row("8 agents, turns/s", *median_pair(bench.rounds, turn_rate(8)), None)
    generated, accepted = counts["num_generated_tokens"], counts["num_accepted_draft_tokens"]
    print(f"\nOf {generated} sampled tokens, {accepted} were accepted drafts.")


def growth(bench: Bench) -> None:
    from matplotlib import pyplot

    def by_context(server: Server) -> Figures:
        figures = {}
        for context in CONTEXTS:
            result = server.bench("decode", input_tokens=context, output_tokens=32)
            figures[f"prefill {context}"] = result["input_tokens"] / result["first_token_ms"]["p50"] * 1e3
            figures[f"decode {context}"] = result["tokens_per_second"]
        return figures

    def by_streams(server: Server) -> Figures:
        sizes = {"input_tokens": 32, "output_tokens": 32}
        return {f"streams {count}": speed(server, "concurrent", streams=count, **sizes) for count in STREAMS}

    ours, theirs = bench.alternate([bench.plain(SMALL), bench.llama(SMALL, 1, 8192)], by_context)
    more = bench.alternate([bench.plain(SMALL), bench.llama(SMALL, max(STREAMS), 256)], by_streams)
    ours, theirs = ours | more[0], theirs | more[1]
    panels = [
        ("prefill", "Prefill", "tokens of context", CONTEXTS),
        ("decode", "Decode, one stream", "tokens of context", CONTEXTS),
        ("streams", "Decode, all streams", "streams", STREAMS),
    ]
    figure, plots = pyplot.subplots(1, 3, figsize=(10, 3), layout="constrained")
    for plot, (key, title, unit, steps) in zip(plots, panels, strict=True):
        heading(f"{title}, tokens/s, by {unit}")
        for step in steps:
            bench.row(str(step), ours[f"{key} {step}"], theirs[f"{key} {step}"], None)
        for label, figures, colour in (("Pavio", ours, "#d9480f"), ("llama.cpp", theirs, "#6c757d")):
            plot.plot(steps, [figures[f"{key} {step}"] for step in steps], "o-", label=label, color=colour)
        plot.set(title=title, xlabel=unit, ylim=(0, None))
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set(ylabel="tokens/s")
    plots[0].legend(frameon=False)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(ROOT / "docs/growth.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    every = (small, agents, large, experts, experts_agents, hybrid, hybrid_agents, speculation, growth)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", choices=[*parts, "all"], default="all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, help="for both servers; by default as many as Pavio takes")
    parser.add_argument("--avx2", action="store_true", help="hold both servers to AVX2")
    parser.add_argument("--agent-setup", choices=AGENT_SETUPS, help="llama-server's, in place of trying each")
    args = parser.parse_args()
    if args.avx2:
        os.environ["PAVIO_CPU_ISA"] = "avx2"
    threads = args.threads or int(
        re.findall(r"(\d+) thread", run_json(RELEASE / "examples/limits")["cpu"])[0]
    )
    bench = Bench(args.folder, args.rounds, threads, args.avx2, args.agent_setup)
    for name in parts if "all" in args.parts else args.parts:
        parts[name](bench)
    sys.exit(not bench.all_met)


if __name__ == "__main__":
    main()
