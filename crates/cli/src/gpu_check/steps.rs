//! Counts what the decoder asks of the card in one step of each kind.

use std::path::Path;

use anyhow::{Context, Result};
use pavio_kernels::{
    BLOCK_SIZE, Batch, DType, Draw, Precision, Quantization, Query, Runner, Scored,
    check::{Shape, Workload},
};
use pavio_model::{
    Adapter, AdapterRows, AdapterWeights, Decoder, KvCache, MemoryPlan, MemoryRequest, Source,
};

use super::{
    Bench, checkpoint,
    report::{Entry, STEP_COLUMNS, STEP_WIDTH, Step},
    size::{FULL, SMALL, Size, Weights, cache_bytes, step_bytes},
};

/// The alternatives that a request for logprobs asks for.
const NUM_TOP: usize = 5;

struct Case {
    name: String,
    workload: Workload,
    num_adapters: usize,
    has_logprobs: bool,
}

/// Those of the full size even with `--small`, since narrow layers make them quick.
fn cases() -> Vec<Case> {
    let Size { stream_len, num_streams, long_context, turn_len, history_len, .. } = FULL;
    let case = |name: String, workload| Case { name, workload, num_adapters: 0, has_logprobs: false };
    let (one, many) = (Workload::decode(1, stream_len), Workload::decode(num_streams, stream_len));
    let num_adapters = checkpoint::NUM_ADAPTERS;
    vec![
        case(format!("prefill, {stream_len} tokens"), Workload::prefill(stream_len, 0)),
        case("1 stream".into(), one),
        case(format!("{num_streams} streams"), many),
        Case { num_adapters: 1, ..case("1 stream on an adapter".into(), one) },
        Case { num_adapters, ..case(format!("{num_streams} streams on {num_adapters} adapters"), many) },
        case(format!("{turn_len} tokens after {history_len}"), Workload::prefill(turn_len, history_len)),
        case(
            format!("{num_streams} agents sharing {long_context}"),
            Workload { context: long_context, is_shared: true, ..many },
        ),
        Case { has_logprobs: true, ..case("1 stream with logprobs".into(), one) },
        case("1 stream in Q4_K".into(), Workload { is_quantized: true, ..one }),
        case(format!("{num_streams} streams in Q4_K"), Workload { is_quantized: true, ..many }),
    ]
}

pub fn count(bench: &Bench) -> Result<()> {
    // The counts depend on the number of layers, and not on their width.
    let shape = Shape { num_layers: bench.size().shape.num_layers, ..SMALL.shape };
    let (folder, cases) = (bench.folder.join("narrow"), cases());
    checkpoint::write(&folder, shape)?;
    bench.report.note(format!("The model has {} narrow layers.", shape.num_layers));
    bench.report.columns(STEP_COLUMNS, STEP_WIDTH);
    for cases in cases.chunk_by(|case, next| case.workload.is_quantized == next.workload.is_quantized) {
        let mut model = Model::load(bench, &folder, shape, cases)?;
        for case in cases {
            bench.report.add(Entry::Step(model.count(case)?));
        }
    }
    Ok(())
}

/// A decoder that has warmed up as a server's does.
struct Model {
    shape: Shape,
    decoder: Decoder,
    adapters: Vec<Adapter>,
    cache: KvCache,
    runner: Runner,
}

impl Model {
    fn load(bench: &Bench, folder: &Path, shape: Shape, cases: &[Case]) -> Result<Self> {
        let source = Source::find(&folder.to_string_lossy())?;
        let (config, weights) = (source.config()?, source.checkpoint()?);
        let quantization = cases[0].workload.is_quantized.then_some(Quantization::Q4K);
        let precision = Precision { dtype: DType::BF16, quantization, has_int8_cache: false };
        let free_bytes = bench.gpu.free_memory()?;
        let request =
            MemoryRequest { is_gpu: true, free_bytes, precision, kv_bytes: None, max_context: None };
        let plan = MemoryPlan::new(&config, request)?;
        bench.gpu.set_tiles(bench.tiles);
        let decoder = Decoder::load(&bench.gpu, precision, &config, &weights, &plan)?;

        let num_blocks = cases.iter().map(|case| case.workload.num_blocks()).max().unwrap_or(1);
        let mut cache = decoder.new_cache(num_blocks)?;
        cache.wipe(&Vec::from_iter(0..num_blocks as u32))?;
        let runner = decoder.warm_up(plan.limits, &mut cache)?;
        let load_adapter = |index| {
            let source = Source::find(&checkpoint::adapter_folder(folder, index).to_string_lossy())?;
            let settings = source.adapter()?.context("an adapter that was just written is gone")?;
            Ok(decoder.load_adapter(AdapterWeights::read(&settings, &config, &weights)?)?)
        };
        let num_adapters = cases.iter().map(|case| case.num_adapters).max().unwrap_or(0);
        let adapters = (0..num_adapters).map(load_adapter).collect::<Result<_>>()?;
        Ok(Self { shape, decoder, adapters, cache, runner })
    }

    /// The first such step since the warm-up, with its draws.
    fn count(&mut self, case: &Case) -> Result<Step> {
        let Self { shape, decoder, adapters, cache, runner } = self;
        let Workload { num_sequences, context, len, .. } = case.workload;
        let (mut batch, mut adapted) = (Batch::default(), Vec::new());
        for (index, (tokens, blocks)) in case.workload.sequences(shape.vocabulary).enumerate() {
            batch.push(&tokens, context, &[blocks], 1);
            if case.num_adapters > 0 {
                let adapter = &adapters[index * case.num_adapters / num_sequences];
                adapter.join(&mut batch);
                adapted.push(AdapterRows {
                    adapter,
                    rows: index * len..(index + 1) * len,
                    logit_rows: index..index + 1,
                });
            }
        }
        let draws = Vec::from_iter((0..num_sequences).map(Draw::greedy));
        let query =
            |row| Query { row, scored: Scored::Drawn(row), num_top: NUM_TOP, num_tokens: shape.vocabulary };
        let queries = Vec::from_iter((0..num_sequences).filter(|_| case.has_logprobs).map(query));

        decoder.backend().take_activity();
        let logits = runner.run(&batch, &mut |batch| decoder.forward(batch, &adapted, cache))?;
        runner.sample(&logits.context("a step gave no logits")?, shape.vocabulary, &draws, &queries)?;
        runner.sampled()?;
        let activity = decoder.backend().take_activity();

        let held_cache = shape.num_layers * cache_bytes(*shape, case.workload.num_blocks() * BLOCK_SIZE);
        Ok(Step {
            name: case.name.clone(),
            launches: activity.kernel_launches + activity.graph_launches,
            kernels_in_graphs: activity.graph_kernels,
            syncs: activity.syncs,
            allocations: activity.allocations,
            uploaded_bytes: activity.uploaded_bytes,
            downloaded_bytes: activity.downloaded_bytes,
            weights_read: activity.weight_bytes as f64 / step_bytes(*shape, Weights::Bf16, 0),
            cache_read: activity.cache_bytes as f64 / held_cache as f64,
            attention_pieces: activity.attention_pieces,
        })
    }
}
