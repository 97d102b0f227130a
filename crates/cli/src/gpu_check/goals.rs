//! Measures a served model against the card's two ceilings.

use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use pavio_kernels::check::{Shape, Speeds, hold_memory, measure_copy_bandwidth};

use super::{
    Bench, Size,
    checkpoint::{self, random_prompt},
    server::Server,
};

const NUM_RUNS: usize = 3;
/// What a server needs beside its layers: the embedding, the head, its work, and the KV cache of the streams.
const RESERVE_BYTES: u64 = 8_000_000_000;

fn layer_bytes(shape: Shape) -> usize {
    shape.matrices().iter().map(|(outputs, inputs)| 2 * outputs * inputs).sum()
}

/// What a decode step in bf16 must read: the layers, the head, and the keys and values of `num_cached` tokens.
fn step_bytes(shape: Shape, num_cached: usize) -> f64 {
    let cached = num_cached * 2 * shape.heads.num_kv * shape.heads.dim * 2;
    (shape.num_layers * (layer_bytes(shape) + cached) + 2 * shape.vocabulary * shape.width) as f64
}

/// The median of a few runs, after one that captures the graphs.
async fn median(measure: impl AsyncFn() -> Result<f64>) -> Result<f64> {
    let mut runs = Vec::new();
    for _ in 0..=NUM_RUNS {
        runs.push(measure().await?);
    }
    runs[1..].sort_by(f64::total_cmp);
    Ok(runs[1 + NUM_RUNS / 2])
}

/// Tokens a second, from the first token of any stream to the last of all.
async fn decode_rate(server: &Server, size: &Size, num_streams: usize, prompt_len: usize) -> Result<f64> {
    // The first run leaves the prompts in the cache, so that in the others the streams start together.
    let prompts: Vec<_> = (0..num_streams).map(|_| random_prompt(size.shape, prompt_len)).collect();
    median(async || {
        let timings =
            try_join_all(prompts.iter().map(|prompt| server.stream(prompt, size.stream_len))).await?;
        let start = timings.iter().fold(timings[0].first_token, |first, it| first.min(it.first_token));
        let end = timings.iter().fold(start, |last, it| last.max(it.end));
        Ok((num_streams * (size.stream_len - 1)) as f64 / (end - start).as_secs_f64())
    })
    .await
}

fn print_row(name: &str, measured: &str, result: &str, goal: Option<(&str, bool)>) {
    let goal = goal.map(|(goal, is_met)| format!("goal {goal}: {}", if is_met { "met" } else { "MISSED" }));
    println!(
        "{}",
        format!("  {name:<36}{measured:>16}  {result:<28}{}", goal.unwrap_or_default()).trim_end()
    );
}

/// A rate, and its share of `whole`, which has a goal in percent.
fn print_share(name: &str, rate: f64, share: f64, whole: &str, goal: Option<f64>) {
    let (percent, goal_text) = (100.0 * share, format!("{}%", goal.unwrap_or_default()));
    let goal = goal.map(|goal| (goal_text.as_str(), percent >= goal));
    print_row(name, &format!("{rate:.0} tokens/s"), &format!("{percent:.0}% of {whole}"), goal);
}

pub async fn report(bench: &Bench<'_>, speeds: &Speeds) -> Result<()> {
    let Bench { gpu, size, .. } = bench;
    let Size { prefill_len, stream_len, num_streams, long_context, crowd_len, .. } = **size;
    let bandwidth = measure_copy_bandwidth(gpu, size.copy_bytes)?;
    let _held = hold_memory(gpu, size.memory_bytes)?;
    let free_bytes = gpu.free_memory()?;
    let fitting = (free_bytes.saturating_sub(RESERVE_BYTES) / layer_bytes(size.shape) as u64).max(1) as usize;
    let shape = Shape { num_layers: size.shape.num_layers.min(fitting), ..size.shape };
    let products_rate = prefill_len as f64 / (speeds.products * shape.num_layers as f64);

    let num_weights = (shape.num_layers * layer_bytes(shape) / 2 + 2 * shape.vocabulary * shape.width) as f64;
    println!(
        "\nSpeed of {:.3}B random weights in bf16, through HTTP with the audit trail on and speculation off",
        num_weights / 1e9
    );
    let is_whole = shape.num_layers == size.shape.num_layers;
    if !is_whole {
        println!(
            "  The card has room for only {} of the {} layers, so the goals for memory and the start are missed.",
            shape.num_layers, size.shape.num_layers
        );
    }
    print_row(
        "ceiling: a copy on the card",
        &format!("{:.0} GB/s", bandwidth / 1e9),
        "read plus written",
        None,
    );
    print_row(
        "ceiling: cuBLAS alone",
        &format!("{products_rate:.0} tokens/s"),
        &format!("on {prefill_len} rows"),
        None,
    );

    let model = bench.folder.join("large");
    checkpoint::write(&model, shape)?;
    let with = |flag: &str| [&bench.flags[..], &[flag.to_owned()]].concat();
    let start = async || {
        let started = Instant::now();
        let server = Server::start(&model, &bench.flags).await?;
        let timing = server.stream(&random_prompt(shape, stream_len), 1).await?;
        anyhow::Ok((server, (timing.first_token - started).as_secs_f64()))
    };
    let (server, seconds) = start().await?;
    print_row(
        "first token after the first start",
        &format!("{seconds:.1} s"),
        "which hashes the weights",
        None,
    );
    server.stop().await?;
    let (server, seconds) = start().await?;
    print_row(
        "first token after a restart",
        &format!("{seconds:.1} s"),
        "from a warm disk",
        Some(("15 s", is_whole && seconds <= 15.0)),
    );

    // A stream's context grows from its prompt to twice that.
    let of_bandwidth = |rate: f64, num_streams: usize| {
        rate / num_streams as f64 * step_bytes(shape, num_streams * stream_len * 3 / 2) / bandwidth
    };
    let single = decode_rate(&server, size, 1, stream_len).await?;
    print_share("decode, one stream", single, of_bandwidth(single, 1), "the copy", Some(80.0));
    let rate = decode_rate(&server, size, num_streams, stream_len).await?;
    print_share(
        &format!("decode, {num_streams} streams"),
        rate,
        of_bandwidth(rate, num_streams),
        "the copy",
        Some(70.0),
    );
    let rate = median(async || {
        let timing = server.stream(&random_prompt(shape, prefill_len), 1).await?;
        Ok(prefill_len as f64 / (timing.first_token - timing.sent).as_secs_f64())
    })
    .await?;
    print_share(
        &format!("prefill, {prefill_len} tokens"),
        rate,
        rate / products_rate,
        "cuBLAS alone",
        Some(65.0),
    );
    let (long, rate) =
        (format!("decode at {long_context} tokens"), decode_rate(&server, size, 1, long_context).await?);
    print_share(&long, rate, rate / single, "one stream", Some(85.0));

    // Running out of memory fails a stream, and the check with it.
    let prompts: Vec<_> = (0..num_streams).map(|_| random_prompt(shape, crowd_len)).collect();
    let timings = try_join_all(prompts.iter().map(|prompt| server.stream(prompt, stream_len))).await?;
    // A cache that is too small only makes streams wait.
    let is_at_once = timings.iter().map(|it| it.first_token).max() < timings.iter().map(|it| it.end).min();
    let (crowd, memory) = (format!("{num_streams} streams of {crowd_len} tokens"), free_bytes as f64 / 1e9);
    print_row(
        &crowd,
        if is_at_once { "all at once" } else { "in turns" },
        &format!("in {memory:.1} GB"),
        Some(("24 GB", is_whole && is_at_once)),
    );
    server.stop().await?;

    let server = Server::start(&model, &with("--kv-dtype=int8")).await?;
    let rate = decode_rate(&server, size, 1, long_context).await?;
    print_share(&format!("{long}, 8-bit cache"), rate, rate / single, "one stream", None);
    server.stop().await?;

    let server = Server::start(&model, &with("--quantize=q4_k")).await?;
    let rate = decode_rate(&server, size, 1, stream_len).await?;
    print_share("decode in Q4_K", rate, rate / single, "one stream", Some(150.0));
    server.stop().await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Llama 3 8B has 8,030,261,248 weights, of which the embedding is 525,336,576 and the norms 266,240.
    #[test]
    fn a_step_reads_every_matrix_but_the_embedding() {
        let shape = crate::gpu_check::FULL.shape;
        assert_eq!(step_bytes(shape, 0), 2.0 * (8_030_261_248.0 - 525_336_576.0 - 266_240.0));
        assert_eq!(step_bytes(shape, 8192) - step_bytes(shape, 0), f64::from(1 << 30));
    }
}
