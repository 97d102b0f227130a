//! `pavio gpu-check`: whether a card gives right results, and how near to its limits it runs.
//!
//! It needs nothing but this binary. Its models are random weights, and a second `pavio` process serves them, so that
//! the figures include HTTP and the audit trail.

mod agreement;
mod bench;
mod checkpoint;
mod hybrid;
mod noise;
mod report;
mod server;
mod size;
mod speed;
mod steps;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use pavio_kernels::{Backend, DeviceChoice, Tiles, check::CHECKS};

use bench::Bench;
use report::{Entry, Report};

#[derive(clap::Args)]
pub struct Args {
    /// The card to check: cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    device: DeviceChoice,
    /// Use tiny models, which checks the results in seconds and says nothing about speed
    #[arg(long)]
    small: bool,
    /// Run only these parts, separated by commas
    #[arg(long, value_name = "PARTS", value_delimiter = ',', ignore_case = true)]
    only: Vec<Part>,
    /// Print JSON Lines, each as soon as it is known
    #[arg(long)]
    json: bool,
    /// Where files are written for the time of the check, which takes 23 GB [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Keep the large random model in this folder, or use the one that an earlier check left there
    #[arg(long, value_name = "DIR")]
    model_dir: Option<PathBuf>,
    /// Tile sizes for the served models, as this command prints them
    #[arg(long, value_name = "TILES")]
    cuda_tiles: Option<Tiles>,
}

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Each kernel against its reference, with the largest error as a share of what is allowed
    Kernels,
    /// Served models against the CPU, with the largest error as a share of what is allowed
    Output,
    /// What one step asks of the card, and what it reads as a multiple of its stored, active weights and of its cache
    Steps,
    /// The shapes of Qwen3.5 27B and 35B-A3B in 4 bits
    Hybrids,
    /// The start, prefill, 1 to 128 streams, logprobs and a long context
    Decode,
    /// A shared prompt, a turn after a long history, and speculation
    Agents,
    /// Streams on LoRA adapters of rank 16
    Adapters,
    /// Weights of 4 bits, and a cache of 8
    Quantized,
    /// The microseconds of a layer with each tile size
    Tiles,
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
    let parent = std::path::absolute(args.work_dir.unwrap_or_else(std::env::temp_dir))?;
    let folder = tempfile::Builder::new()
        .prefix("pavio-gpu-check-")
        .tempdir_in(&parent)
        .with_context(|| format!("cannot write in {}; pass another --work-dir", parent.display()))?;
    let report = Report::new(args.json);
    report.add(Entry::Card { name: gpu.to_string(), free_bytes: gpu.free_memory()?, is_small: args.small });
    let bench = Bench {
        gpu,
        ordinal,
        tiles: args.cuda_tiles.unwrap_or_default(),
        folder: folder.path().to_owned(),
        model_folder: std::path::absolute(args.model_dir.unwrap_or_else(|| folder.path().join("large")))?,
        is_small: args.small,
        report,
    };
    let parts = if args.only.is_empty() { Part::value_variants() } else { &args.only };

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            // An interrupt must not leave the models on the disk.
            biased;
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
            result = run_parts(&bench, parts) => result,
        }
    })?;
    bench.report.add(Entry::End { seconds: started.elapsed().as_secs() });
    Ok(())
}

async fn run_parts(bench: &Bench, parts: &[Part]) -> Result<()> {
    let mut stage = speed::LazyStage::new(bench);
    for part in Part::value_variants().iter().filter(|part| parts.contains(part)) {
        let value = part.to_possible_value().expect("no part is hidden");
        let about = value.get_help().map(ToString::to_string).unwrap_or_default();
        bench.report.add(Entry::Part { name: value.get_name().to_owned(), about });
        match part {
            Part::Kernels => check_kernels(bench).await,
            Part::Output => agreement::check(bench).await?,
            Part::Steps => steps::count(bench)?,
            Part::Hybrids => speed::hybrids::measure(bench).await?,
            Part::Decode => speed::decode::measure(stage.get()?).await?,
            Part::Agents => speed::agents::measure(stage.get()?).await?,
            Part::Adapters => speed::adapters::measure(stage.get()?).await?,
            Part::Quantized => speed::quantized::measure(stage.get()?).await?,
            Part::Tiles => speed::tiles::compare(bench)?,
        }
        let num_wrong = bench.report.num_wrong();
        ensure!(num_wrong == 0, "{num_wrong} of the checks failed, so do not serve from this card");
    }
    Ok(())
}

async fn check_kernels(bench: &Bench) {
    for check in CHECKS {
        let result = check.run(&bench.gpu, bench.is_small).map(|it| (it.num_comparisons, it.largest_error));
        bench.report.result(check.name, result.map_err(Into::into));
        // An interrupt is noticed here.
        tokio::task::yield_now().await;
    }
}
