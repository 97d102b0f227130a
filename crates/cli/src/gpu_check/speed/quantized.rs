//! Weights of 4 bits and a cache of 8, against bf16.

use anyhow::Result;

use super::{Size, Speed, Stage, Weights, no_fields, streams};

pub async fn measure(stage: &Stage<'_>) -> Result<()> {
    let Size { num_streams, long_context, .. } = *stage.size;
    let server = stage.serve(&["--kv-dtype=int8".to_owned()]).await?;
    let long = stage.rate(&server, &stage.requests(1, long_context, no_fields)).await?;
    server.stop().await?;

    let server = stage.serve(&[]).await?;
    let in_bf16 = stage.plain_rate(&server, 1).await?;
    server.stop().await?;
    let name = format!("1 stream at {long_context} tokens, 8-bit cache");
    stage.report(Speed::rate(name, long).being(long / in_bf16, "1 stream"));

    let server = stage.serve(&["--quantize=q4_k".to_owned()]).await?;
    for (count, goal) in [(1, 0.75), (num_streams, 0.5)] {
        let rate = stage.plain_rate(&server, count).await?;
        let speed = || Speed::rate(format!("{} in Q4_K", streams(count)), rate);
        stage.report(speed().being(stage.of_bandwidth(rate, Weights::Q4K, count), "the copy").needing(goal));
        if count == 1 {
            stage.report(speed().being(rate / in_bf16, "1 stream in bf16").needing(1.5));
        }
    }
    server.stop().await
}
