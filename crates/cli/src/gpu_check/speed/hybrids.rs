//! Qwen3.5's 27B and 35B-A3B shapes in 4 bits.

use anyhow::Result;
use futures::future::try_join_all;
use pavio_kernels::{DType, Precision, check::Shape};

use super::{Bench, Size, Speed, Stage, no_fields};
use crate::gpu_check::hybrid::{HYBRIDS, Scale};

const NUM_AGENTS: usize = 8;
/// Past this many bytes a second, launches take most of a step with few active weights.
const MAX_DESKTOP_BANDWIDTH: f64 = 1.5e12;
const PRECISION: Precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false };

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut stage = Stage::without_model(bench, bench.size().shape)?;
    let (Size { long_context, stream_len, .. }, folder) = (*stage.size, bench.folder.join("hybrid"));
    for hybrid in HYBRIDS {
        let config = hybrid.write(&folder, if bench.is_small { Scale::Tiny } else { Scale::Whole })?;
        stage.shape = Shape { vocabulary: config.vocab_size, ..stage.shape };
        let server = bench.serve(&folder, &["--no-speculation".to_owned()]).await?;
        let is_dense = config.mixture.is_none();

        let rate = stage.plain_rate(&server, 1).await?;
        let share = rate * config.active_bytes(PRECISION) as f64 / stage.bandwidth;
        let goal = (is_dense || stage.bandwidth < MAX_DESKTOP_BANDWIDTH).then_some(hybrid.goal);
        stage.report(
            Speed::rate(format!("{}, 1 stream", hybrid.name), rate).being(share, "the copy").needing(goal),
        );
        let rate = stage.plain_rate(&server, NUM_AGENTS).await?;
        stage.report(Speed::rate(format!("{}, {NUM_AGENTS} streams", hybrid.name), rate));

        if is_dense {
            let requests = stage.requests(NUM_AGENTS, long_context - stream_len, no_fields);
            let stream_all = || try_join_all(requests.iter().map(|body| server.stream(body, stream_len)));
            // Once their prompts are cached, they all start before any ends, if there is room.
            stream_all().await?;
            let timings = stream_all().await?;
            let first_end = timings.iter().map(|it| it.end).min();
            let num_at_once = timings.iter().filter(|it| Some(it.first_token) < first_end).count();
            let name = format!("{}, {NUM_AGENTS} agents of {long_context} tokens", hybrid.name);
            stage.report(
                Speed::new(name, num_at_once as f64, "at once").with_goal("all", num_at_once == NUM_AGENTS),
            );
        }
        server.stop().await?;
        std::fs::remove_dir_all(&folder)?;
    }
    Ok(())
}
