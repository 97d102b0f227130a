//! What agents send: a prompt that all share, short turns after a long history, and text that can be guessed.

use anyhow::Result;
use pavio_kernels::check::{Workload, measure_speeds};
use serde_json::json;

use super::{Server, Size, Speed, Stage, few_layers, median, no_fields};
use crate::gpu_check::{
    checkpoint::random_prompt,
    size::{cache_bytes, layer_weights},
};

/// The most that a turn's step may take, over its bound.
const TURN_GOAL: f64 = 1.5;

pub async fn measure(stage: &Stage<'_>) -> Result<()> {
    time_turn_on_card(stage)?;
    let server = stage.serve(&[]).await?;
    time_turn(stage, &server).await?;
    share_prompt(stage, &server).await?;
    let single = stage.plain_rate(&server, 1).await?;
    server.stop().await?;
    speculate(stage, single).await
}

/// The bound is the longer of two times: reading the weights and the cache once at the copy's speed, and the
/// arithmetic at the speed that cuBLAS reaches with many rows.
fn time_turn_on_card(stage: &Stage) -> Result<()> {
    let (Size { turn_len, history_len, prefill_len, .. }, shape) = (*stage.size, stage.shape);
    let (many_rows, turn) = (4 * prefill_len, Workload::prefill(turn_len, history_len));
    let speeds = measure_speeds(&stage.bench.gpu, few_layers(shape), many_rows, &[turn], false)?;

    let reading =
        (2 * layer_weights(shape) + cache_bytes(shape, history_len + turn_len)) as f64 / stage.bandwidth;
    // A row is multiplied with each weight, and each of its heads with every key and value before it.
    let attention = 2 * shape.heads.num_query * shape.heads.dim * (history_len + turn_len / 2);
    let products_a_second = (many_rows * layer_weights(shape)) as f64 / speeds.products;
    let arithmetic = (turn_len * (layer_weights(shape) + attention)) as f64 / products_a_second;

    let (seconds, bound) = (speeds.default[0], reading.max(arithmetic));
    let name = format!("{turn_len} tokens after {history_len}, on the card");
    let speed =
        Speed::new(name, 1e3 * seconds * shape.num_layers as f64, "ms").being(seconds / bound, "its bound");
    stage.report(speed.with_goal(format!("at most {}%", 100.0 * TURN_GOAL), seconds <= TURN_GOAL * bound));
    Ok(())
}

async fn time_turn(stage: &Stage<'_>, server: &Server) -> Result<()> {
    let Size { turn_len, history_len, .. } = *stage.size;
    let history = random_prompt(stage.shape.vocabulary, history_len);
    let seconds = median(async || {
        let prompt = [history.clone(), random_prompt(stage.shape.vocabulary, turn_len)].concat();
        let timing = server.stream(&json!({"prompt": prompt}), 1).await?;
        Ok((timing.first_token - timing.sent).as_secs_f64())
    })
    .await?;
    stage.report(Speed::new(format!("{turn_len} tokens after {history_len}, by HTTP"), 1e3 * seconds, "ms"));
    Ok(())
}

async fn share_prompt(stage: &Stage<'_>, server: &Server) -> Result<()> {
    let Size { num_streams, stream_len, long_context, .. } = *stage.size;
    let short = stage.plain_rate(server, num_streams).await?;
    let shared = random_prompt(stage.shape.vocabulary, long_context);
    let request = |_| {
        let prompt = [shared.clone(), random_prompt(stage.shape.vocabulary, stream_len)].concat();
        json!({"prompt": prompt})
    };
    let rate = stage.rate(server, &Vec::from_iter((0..num_streams).map(request))).await?;
    let speed = Speed::rate(format!("{num_streams} agents sharing {long_context} tokens"), rate);
    stage.report(speed.being(rate / short, "short prompts").needing(0.8));
    Ok(())
}

/// The two ends of what speculation does to one stream: random text gives it nothing, and one token again and again
/// gives it all.
async fn speculate(stage: &Stage<'_>, without: f64) -> Result<()> {
    let server = stage.bench.serve(&stage.bench.model_folder, &[]).await?;
    let len = stage.size.stream_len;
    let texts = [
        ("speculation with nothing to guess", stage.requests(1, len, no_fields)),
        ("speculation on text that repeats", stage.requests(1, len, |_| json!({"logit_bias": {"1": 100}}))),
    ];
    for (name, requests) in texts {
        let rate = stage.rate(&server, &requests).await?;
        stage.report(Speed::rate(name, rate).being(rate / without, "1 stream without it"));
    }
    server.stop().await
}
