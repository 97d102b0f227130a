//! Streams on adapters, against streams on the base model of the same server.

use anyhow::Result;
use serde_json::json;

use super::{Speed, Stage, streams};
use crate::gpu_check::checkpoint::{NUM_ADAPTERS, adapter_flags, adapter_name};

pub async fn measure(stage: &Stage<'_>) -> Result<()> {
    let server = stage.serve(&adapter_flags(&stage.bench.model_folder, NUM_ADAPTERS)).await?;
    for (num_streams, goal) in [(1, 0.95), (stage.size.num_streams, 0.9)] {
        let base = stage.plain_rate(&server, num_streams).await?;
        let adapted = |index| json!({"model": adapter_name(index % NUM_ADAPTERS)});
        let rate = stage.rate(&server, &stage.requests(num_streams, stage.size.stream_len, adapted)).await?;
        let name = format!("{} on {} of the adapters", streams(num_streams), num_streams.min(NUM_ADAPTERS));
        stage.report(Speed::rate(name, rate).being(rate / base, "the base model").needing(goal));
    }
    server.stop().await
}
