//! Counts what the engine asks of the card in a step.

use anyhow::{Result, bail};
use pavio_engine::{Choice, Engine, EngineOptions, Event, Request};
use pavio_kernels::{Activity, DType, Heads, Precision, check::Shape};
use pavio_model::{Decoder, MemoryPlan, MemoryRequest, Source};

use super::{Bench, FULL, checkpoint};

/// The counts depend on the number of layers, and not on their width.
const SHAPE: Shape = Shape {
    num_layers: FULL.shape.num_layers,
    vocabulary: 500,
    width: 64,
    mlp_width: 64,
    heads: Heads { num_query: 1, num_kv: 1, dim: 64 },
};
/// All but its last token fill whole blocks, which the streams then share.
const PROMPT_LEN: usize = FULL.stream_len + 1;

fn start_engine(bench: &Bench) -> Result<Engine> {
    let folder = bench.folder.join("deep");
    checkpoint::write(&folder, SHAPE)?;
    let source = Source::find(&folder.to_string_lossy())?;
    let config = source.config()?;
    let precision = Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false };
    let (free_bytes, kv_bytes) = (bench.gpu.free_memory()?, Some(64 << 20));
    let request = MemoryRequest { is_gpu: true, free_bytes, precision, kv_bytes, max_context: None };
    let plan = MemoryPlan::new(&config, request)?;
    let decoder = Decoder::load(&bench.gpu, precision, &config, &source.checkpoint()?, &plan)?;
    let options = EngineOptions {
        num_blocks: plan.num_blocks,
        limits: plan.limits,
        num_tokens: SHAPE.vocabulary,
        max_queue: 1,
    };
    Ok(Engine::start(decoder, options)?.without_speculation())
}

/// The counts of one request, in the order of the table's columns.
async fn count(
    bench: &Bench<'_>,
    engine: &Engine,
    prompt: &[u32],
    num_streams: usize,
    max_tokens: usize,
) -> Result<[f64; 10]> {
    bench.gpu.take_activity();
    let choices = std::iter::repeat_with(Choice::default).take(num_streams).collect();
    let mut events =
        engine.submit(Request { prompt: prompt.to_vec(), choices, max_tokens, ..Request::default() })?;
    while let Some(event) = events.recv().await {
        if let Event::Failed { message, .. } = event {
            bail!("a step failed: {message}");
        }
    }
    let it: Activity = bench.gpu.take_activity();
    let counts = [
        it.kernel_launches,
        it.graph_launches,
        it.graph_kernels,
        it.uploads,
        it.uploaded_bytes,
        it.downloads,
        it.downloaded_bytes,
        it.syncs,
        it.allocations,
        it.graph_allocations,
    ];
    Ok(counts.map(|count| count as f64))
}

pub async fn report(bench: &Bench<'_>) -> Result<()> {
    let (engine, prompt) = (start_engine(bench)?, checkpoint::random_prompt(SHAPE, PROMPT_LEN));
    let row = |name: &str, cells: [String; 10]| {
        println!("  {name:<20}{}", cells.map(|cell| format!("{cell:>10}")).concat())
    };
    println!("\nOne step of {} layers, at {PROMPT_LEN} tokens of context", SHAPE.num_layers);
    row(
        "",
        [
            "launches",
            "graphs",
            "in graphs",
            "uploads",
            "bytes",
            "downloads",
            "bytes",
            "syncs",
            "allocs",
            "in graphs",
        ]
        .map(Into::into),
    );
    row("prefill", count(bench, &engine, &prompt, 1, 1).await?.map(|count| count.to_string()));
    for num_streams in [1, FULL.num_streams] {
        // The first request captures the graphs, and the other two differ by two steps in mid-reply.
        count(bench, &engine, &prompt, num_streams, 3).await?;
        let short = count(bench, &engine, &prompt, num_streams, 3).await?;
        let long = count(bench, &engine, &prompt, num_streams, 5).await?;
        let name = format!("decode, {num_streams} stream{}", if num_streams == 1 { "" } else { "s" });
        row(&name, std::array::from_fn(|column| ((long[column] - short[column]) / 2.0).to_string()));
    }
    Ok(())
}
