//! `pavio gpu-check`: whether a card gives right results, and how near to its limits it runs.
//!
//! It needs nothing but this binary. Its models are random weights in a temporary folder, and a second `pavio`
//! process serves them, so that the figures include HTTP and the audit trail.

mod agreement;
mod checkpoint;
mod goals;
mod server;
mod steps;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use pavio_kernels::{
    Backend, DeviceChoice, Heads, Tiles,
    check::{self, CHECKS, Shape, Speeds, Workload},
};

#[derive(clap::Args)]
pub struct Args {
    /// The card to check: cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    device: DeviceChoice,
    /// Use tiny models, which checks the results in seconds and says nothing about speed
    #[arg(long)]
    small: bool,
    /// Where the random models are written for the time of the check, which takes 22 GB [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Tile sizes for the served models, as this command prints them
    #[arg(long, value_name = "TILES")]
    cuda_tiles: Option<Tiles>,
}

/// How much is measured.
struct Size {
    shape: Shape,
    copy_bytes: usize,
    /// The memory that the server gets.
    memory_bytes: u64,
    prefill_len: usize,
    /// The prompt of a stream, and its reply.
    stream_len: usize,
    num_streams: usize,
    long_context: usize,
    /// The prompt of each stream when they fill the memory together.
    crowd_len: usize,
}

/// Llama 3 8B.
const FULL: Size = Size {
    shape: Shape {
        num_layers: 32,
        vocabulary: 128_256,
        width: 4096,
        mlp_width: 14_336,
        heads: Heads { num_query: 32, num_kv: 8, dim: 128 },
    },
    copy_bytes: 1 << 30,
    memory_bytes: 24_000_000_000,
    prefill_len: 512,
    stream_len: 128,
    num_streams: 32,
    long_context: 8000,
    crowd_len: 1024,
};

const SMALL: Size = Size {
    shape: Shape {
        num_layers: 2,
        vocabulary: 500,
        width: 256,
        mlp_width: 256,
        heads: Heads { num_query: 4, num_kv: 1, dim: 64 },
    },
    copy_bytes: 1 << 20,
    memory_bytes: FULL.memory_bytes,
    prefill_len: 32,
    stream_len: 6,
    num_streams: 4,
    long_context: 160,
    crowd_len: 20,
};

/// What the parts of the check share.
struct Bench<'a> {
    gpu: Backend,
    /// The flags that make a server use this card.
    flags: Vec<String>,
    folder: &'a Path,
    size: &'a Size,
}

pub fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let ordinal = match args.device {
        DeviceChoice::Cpu => bail!("gpu-check checks a GPU; pass --device cuda, or cuda:N for another card"),
        DeviceChoice::Auto => 0,
        DeviceChoice::Cuda(ordinal) => ordinal,
    };
    ensure!(
        cfg!(feature = "cuda"),
        "this build has no CUDA support; build it with --features cuda (see docs/cuda.md)"
    );
    let gpu = Backend::open(DeviceChoice::Cuda(ordinal), None)?;
    let parent = args.work_dir.unwrap_or_else(std::env::temp_dir);
    let folder = tempfile::Builder::new()
        .prefix("pavio-gpu-check-")
        .tempdir_in(&parent)
        .with_context(|| format!("cannot write in {}; pass another --work-dir", parent.display()))?;
    let tiles = args.cuda_tiles.unwrap_or_default();
    println!("{gpu}, {} free", bytesize::ByteSize(gpu.free_memory()?));
    if args.small {
        println!("With --small the models are tiny, so the speeds below say nothing about the card.");
    }
    let bench = Bench {
        flags: vec![
            format!("--device=cuda:{ordinal}"),
            format!("--cuda-tiles={tiles}"),
            "--no-speculation".into(),
        ],
        gpu,
        folder: folder.path(),
        size: if args.small { &SMALL } else { &FULL },
    };

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            // An interrupt must not leave the models on the disk.
            biased;
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
            result = bench.run(args.small) => result,
        }
    })?;
    println!("\nEvery result is right. The check took {} s.", started.elapsed().as_secs());
    Ok(())
}

impl Bench<'_> {
    async fn run(&self, is_small: bool) -> Result<()> {
        println!("\nResults, with the largest error as a share of what is allowed");
        let mut num_wrong = 0;
        let mut report = |name: &str, result: Result<(usize, f32)>| match result {
            Ok((count, error)) => {
                println!("  ok     {name:<40} {count:>4} comparisons {:>4.0}%", 100.0 * error)
            }
            Err(error) => {
                println!("  WRONG  {name}: {error:#}");
                num_wrong += 1;
            }
        };
        for check in CHECKS {
            let result = check.run(&self.gpu, is_small).map(|it| (it.num_comparisons, it.largest_error));
            report(check.name, result.map_err(Into::into));
            tokio::task::yield_now().await;
        }
        report("a served model against the CPU", agreement::check(self).await);
        ensure!(
            num_wrong == 0,
            "{num_wrong} of {} checks failed, so do not serve from this card",
            CHECKS.len() + 1
        );

        steps::report(self).await?;
        let speeds = self.compare_tiles()?;
        goals::report(self, &speeds).await
    }

    fn compare_tiles(&self) -> Result<Speeds> {
        let Size { shape, prefill_len, stream_len, num_streams, long_context, .. } = *self.size;
        let decode = |num_streams, context| Workload::Decode { num_streams, context };
        let workloads = [
            Workload::Prefill { num_tokens: prefill_len },
            decode(1, stream_len),
            decode(num_streams / 4, stream_len),
            decode(num_streams / 2, stream_len),
            decode(num_streams, stream_len),
            decode(1, long_context),
        ];
        // A few layers outgrow any cache. A head would only blur their times.
        let layers = Shape { num_layers: shape.num_layers.div_ceil(4), vocabulary: 256, ..shape };
        let speeds = check::measure_speeds(&self.gpu, layers, prefill_len, &workloads)?;

        println!("\nTile sizes, in microseconds for a layer; decoding is streams x context");
        let row = |name: &str, cells: Vec<String>| {
            println!("  {name:<18}{}", cells.iter().map(|cell| format!("{cell:>13}")).collect::<String>());
        };
        let name = |workload| match workload {
            Workload::Prefill { num_tokens } => format!("prefill {num_tokens}"),
            Workload::Decode { num_streams, context } => format!("{num_streams} x {context}"),
        };
        let cells = |times: &[f64]| times.iter().map(|seconds| format!("{:.1}", seconds * 1e6)).collect();
        row("", workloads.map(name).to_vec());
        row("default", cells(&speeds.default));
        speeds.variations.iter().for_each(|(name, times)| row(name, cells(times)));
        match speeds.better_tiles() {
            Some(tiles) => println!("  Faster in this run: --cuda-tiles {tiles}"),
            None => println!("  No size is faster than the default, {}", Tiles::default()),
        }
        Ok(speeds)
    }
}
