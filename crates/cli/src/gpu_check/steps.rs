//! Counts what the decoder asks of the card in one step of each kind.

use anyhow::Result;
use pavio_kernels::{
    DType, Quantization,
    check::{Shape, Workload},
};
use pavio_runtime::{Quantize, Settings, steps::StepCounter};

use super::{
    Bench, checkpoint,
    hybrid::{HYBRIDS, Scale},
    report::{Entry, STEP_COLUMNS, STEP_WIDTH, Step},
    size::{FULL, SMALL, Size},
};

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
        let num_blocks = cases.iter().map(|case| case.workload.num_blocks()).max().unwrap_or(1);
        let num_adapters = cases.iter().map(|case| case.num_adapters).max().unwrap_or(0);
        let adapter = |index| checkpoint::adapter_folder(&folder, index).display().to_string();
        let adapters = Vec::from_iter((0..num_adapters).map(adapter));
        let quantize =
            if cases[0].workload.is_quantized { Quantize::To(Quantization::Q4K) } else { Quantize::Never };
        let settings =
            Settings { dtype: Some(DType::BF16), quantize, tiles: bench.tiles, ..Settings::default() };
        let mut counter =
            StepCounter::load(&bench.gpu, &folder.to_string_lossy(), &adapters, num_blocks, &settings)?;
        for case in cases {
            bench.report.add(Entry::Step(case.count(&mut counter)?));
        }
    }
    count_hybrids(bench)
}

fn count_hybrids(bench: &Bench) -> Result<()> {
    let Size { stream_len, long_context, .. } = FULL;
    for hybrid in HYBRIDS {
        let folder = bench.folder.join(format!("narrow-{}", hybrid.name));
        hybrid.write(&folder, if bench.is_small { Scale::Tiny } else { Scale::Narrow })?;
        let workloads = [
            ("prefill", Workload::prefill(stream_len, 0)),
            ("1 stream", Workload::decode(1, stream_len)),
            (&format!("8 agents at {long_context}"), Workload::decode(8, long_context)),
        ];
        let (settings, num_blocks) =
            (Settings { tiles: bench.tiles, ..Settings::default() }, workloads[2].1.num_blocks());
        let mut counter =
            StepCounter::load(&bench.gpu, &folder.to_string_lossy(), &[], num_blocks, &settings)?;
        for (name, workload) in workloads {
            let case = Case {
                name: format!("{}, {name}", hybrid.name),
                workload,
                num_adapters: 0,
                has_logprobs: false,
            };
            bench.report.add(Entry::Step(case.count(&mut counter)?));
        }
    }
    Ok(())
}

impl Case {
    fn count(&self, counter: &mut StepCounter) -> Result<Step> {
        let activity = counter.count(self.workload, self.num_adapters, self.has_logprobs)?;
        let [active_weights, held_cache] = counter.least_bytes(self.workload.num_blocks());
        Ok(Step {
            name: self.name.clone(),
            launches: activity.kernel_launches + activity.graph_launches,
            kernels_in_graphs: activity.graph_kernels,
            syncs: activity.syncs,
            allocations: activity.allocations,
            uploaded_bytes: activity.uploaded_bytes,
            downloaded_bytes: activity.downloaded_bytes,
            weights_read: activity.weight_bytes as f64 / active_weights as f64,
            cache_read: activity.cache_bytes as f64 / held_cache as f64,
            attention_pieces: activity.attention_pieces,
        })
    }
}
