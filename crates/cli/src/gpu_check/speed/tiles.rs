//! Times a few layers with each tile size.

use anyhow::Result;
use pavio_kernels::{
    Tiles,
    check::{Workload, measure_speeds},
};

use super::{Bench, Size, few_layers};
use crate::gpu_check::report::{Entry, TILES_WIDTH};

pub fn compare(bench: &Bench) -> Result<()> {
    let Size { shape, prefill_len, stream_len, num_streams, long_context, turn_len, history_len, .. } =
        *bench.size();
    let quantized = |workload| Workload { is_quantized: true, ..workload };
    let workloads = [
        Workload::prefill(prefill_len, 0),
        Workload::prefill(turn_len, history_len),
        Workload::decode(1, stream_len),
        Workload::decode(num_streams / 2, stream_len),
        Workload::decode(1, long_context),
        Workload { is_shared: true, ..Workload::decode(num_streams, long_context) },
        quantized(Workload::decode(num_streams, stream_len)),
        quantized(Workload::prefill(turn_len, 0)),
    ];
    let speeds = measure_speeds(&bench.gpu, few_layers(shape), prefill_len, &workloads, true)?;

    bench.report.note("Decoding is written as streams x context.");
    bench.report.columns(workloads, TILES_WIDTH);
    let variations = speeds.variations.iter().map(|(tiles, times)| (tiles.as_str(), times));
    for (tiles, times) in [("default", &speeds.default)].into_iter().chain(variations) {
        let microseconds = workloads.iter().zip(times).map(|(it, seconds)| (it.to_string(), 1e6 * seconds));
        bench.report.add(Entry::Tiles { tiles: tiles.to_owned(), microseconds: microseconds.collect() });
    }
    bench.report.note(match speeds.better_tiles() {
        Some(tiles) => format!("Faster in this run: --cuda-tiles {tiles}"),
        None => format!("No size is faster than the default, {}", Tiles::default()),
    });
    Ok(())
}
