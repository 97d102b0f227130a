//! `pavio agent …`: the `pavio-agent` library for people who write no Rust.

mod batch;
mod chat;
mod delete;
mod eval;
mod resume;
mod run;
mod runs;
mod setup;
mod signals;
mod terminal;
mod way_back;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use pavio_agent::Decision;

pub use self::batch::{DEFAULT_CONCURRENCY, DEFAULT_MAX_TOTAL_COST};
pub use self::setup::CHANGING_TOOLS;
use self::signals::{until_interrupted, until_terminated};
use self::way_back::WayBack;
use crate::config::Config;

#[derive(clap::Subcommand)]
#[command(
    after_help = "Exit status: 0 answered, 1 failed, 2 bad usage, 3 awaiting approval, 4 a limit or a loop."
)]
pub enum Command {
    /// Answer one question
    Run(run::Args),
    /// Hold a conversation, with streamed answers and line editing
    Chat(chat::Args),
    /// Answer each item of a JSON Lines file, a CSV file or a folder of documents
    Batch(batch::Args),
    /// Score an agent on cases with expected answers. Exits with 1 if the score is below --min-score
    Eval(eval::Args),
    /// Continue a run that was killed, failed or met a limit
    Resume(resume::Args),
    /// Let a parked run make one call, and continue it
    Approve(resume::DecisionArgs),
    /// Refuse one call of a parked run, and continue it
    Deny(resume::DecisionArgs),
    /// List runs, and total them by day, model, tool and outcome
    Runs(runs::Args),
    /// Print one run, step by step
    Show(runs::ShowArgs),
    /// Delete runs and remembered conversations
    Delete(delete::Args),
}

pub fn run(command: Command, config: &Config) -> Result<ExitCode> {
    match command {
        Command::Run(args) => interruptible(|way_back| run::run(args, config, way_back)),
        Command::Chat(args) => block_on(chat::run(args, config), &WayBack::default()),
        Command::Batch(args) => interruptible(|way_back| batch::run(args, config, way_back)),
        Command::Eval(args) => interruptible(|_| eval::run(args, config)),
        Command::Resume(args) => interruptible(|way_back| resume::run(args, None, config, way_back)),
        Command::Approve(args) => {
            interruptible(|way_back| resume::decide(args, Decision::Approve, config, way_back))
        }
        Command::Deny(args) => {
            interruptible(|way_back| resume::decide(args, Decision::Deny, config, way_back))
        }
        Command::Runs(args) => runs::list(&args).map(|()| ExitCode::SUCCESS),
        Command::Show(args) => runs::show(&args, config).map(|()| ExitCode::SUCCESS),
        Command::Delete(args) => delete::run(&args).map(|()| ExitCode::SUCCESS),
    }
}

fn interruptible<Work: Future<Output = Result<ExitCode>>>(
    start: impl FnOnce(WayBack) -> Work,
) -> Result<ExitCode> {
    let way_back = WayBack::default();
    block_on(until_interrupted(start(way_back.clone()), &way_back), &way_back)
}

fn block_on(work: impl Future<Output = Result<ExitCode>>, way_back: &WayBack) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(until_terminated(work, way_back));
    // A prompt may still be waiting for a line that will never come.
    runtime.shutdown_timeout(Duration::from_millis(500));
    result
}
