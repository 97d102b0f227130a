//! The base model in bf16 on plain traffic.

use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use pavio_kernels::check::measure_speeds;
use serde_json::json;

use super::{Server, Size, Speed, Stage, Weights, few_layers, median, no_fields, streams};

pub async fn measure(stage: &Stage<'_>) -> Result<()> {
    let Size { prefill_len, stream_len, num_streams, stream_counts, long_context, .. } = *stage.size;
    let products =
        measure_speeds(&stage.bench.gpu, few_layers(stage.shape), prefill_len, &[], false)?.products;
    let products_rate = prefill_len as f64 / (products * stage.shape.num_layers as f64);
    stage.report(Speed::rate(format!("ceiling: cuBLAS alone on {prefill_len} rows"), products_rate));

    let server = restart(stage).await?;
    let mut single = 0.0;
    for &count in stream_counts {
        let rate = stage.plain_rate(&server, count).await?;
        single = if count == 1 { rate } else { single };
        let goal = [(1, 0.8), (num_streams, 0.7)].into_iter().find(|it| it.0 == count).map(|it| it.1);
        let share = stage.of_bandwidth(rate, Weights::Bf16, count);
        stage.report(Speed::rate(streams(count), rate).being(share, "the copy").needing(goal));
    }

    let rate = stage.rate(&server, &stage.requests(1, stream_len, |_| json!({"logprobs": 5}))).await?;
    stage.report(Speed::rate("1 stream with logprobs", rate).being(rate / single, "1 stream").needing(0.95));

    let rate = median(async || {
        let timing = server.stream(&stage.requests(1, prefill_len, no_fields)[0], 1).await?;
        Ok(prefill_len as f64 / (timing.first_token - timing.sent).as_secs_f64())
    })
    .await?;
    let prefill = Speed::rate(format!("prefill, {prefill_len} tokens"), rate);
    stage.report(prefill.being(rate / products_rate, "cuBLAS alone").needing(0.65));

    let rate = stage.rate(&server, &stage.requests(1, long_context, no_fields)).await?;
    let long = Speed::rate(format!("1 stream at {long_context} tokens"), rate);
    stage.report(long.being(rate / single, "1 stream").needing(0.85));

    fill_memory(stage, &server).await?;
    server.stop().await
}

fn is_whole(stage: &Stage) -> bool {
    stage.shape.num_layers == stage.size.shape.num_layers
}

/// The first start also hashes the weights, and reads them from a disk that may be cold.
async fn restart(stage: &Stage<'_>) -> Result<Server> {
    stage.serve(&[]).await?.stop().await?;
    let started = Instant::now();
    let server = stage.serve(&[]).await?;
    let timing = server.stream(&stage.requests(1, stage.size.stream_len, no_fields)[0], 1).await?;
    let seconds = (timing.first_token - started).as_secs_f64();
    let speed = Speed::new("the first token after a restart", seconds, "s");
    stage.report(speed.with_goal("15 s", is_whole(stage) && seconds <= 15.0));
    Ok(server)
}

/// Running out of memory fails a stream, and the check with it. A cache that is too small only makes streams wait.
async fn fill_memory(stage: &Stage<'_>, server: &Server) -> Result<()> {
    let Size { num_streams, crowd_len, stream_len, .. } = *stage.size;
    let requests = stage.requests(num_streams, crowd_len, no_fields);
    let timings = try_join_all(requests.iter().map(|body| server.stream(body, stream_len))).await?;
    let first_end = timings.iter().map(|it| it.end).min();
    let num_at_once = timings.iter().filter(|it| Some(it.first_token) < first_end).count();
    let speed =
        Speed::new(format!("{num_streams} streams of {crowd_len} tokens"), num_at_once as f64, "at once");
    stage.report(speed.with_goal("all", is_whole(stage) && num_at_once == num_streams));
    Ok(())
}
