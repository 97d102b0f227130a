//! The `pavio` binary: it parses the command line, wires the libraries together, and prints.
//!
//! Results go to standard output, and progress and logs to standard error.

mod agent;
mod bench;
mod check;
mod config;
mod gpu_check;
mod ledger;
mod serve;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing::Level;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, filter, fmt};

/// Serve open weights behind the OpenAI API, and run agents against them.
#[derive(Parser)]
#[command(name = "pavio", version)]
#[command(
    after_help = "A flag beats its PAVIO_* variable, which beats pavio.toml. PAVIO_LOG sets what is logged."
)]
enum Cli {
    /// Serve a model behind the OpenAI API
    Serve(Box<serve::Args>),
    /// Run agents against any OpenAI-compatible server
    #[command(subcommand)]
    Agent(Box<agent::Command>),
    /// Make, change and revoke API keys
    #[command(subcommand)]
    Keys(Box<ledger::keys::Command>),
    /// Read, verify and erase the audit trail
    #[command(subcommand)]
    Audit(Box<ledger::audit::Command>),
    /// Show tokens and cost by day, key and model, and compare with a hosted API
    Usage(Box<ledger::usage::Args>),
    /// Check that a model and its adapters would be served as they were trained
    Check(Box<check::Args>),
    /// Measure any OpenAI-compatible server
    Bench(Box<bench::Args>),
    /// Check a GPU's results and measure its speed
    GpuCheck(Box<gpu_check::Args>),
}

fn main() -> ExitCode {
    start_logging();
    run().unwrap_or_else(|error| {
        // The reader has what it wanted, as with `pavio agent runs | head`.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn start_logging() {
    let wanted =
        EnvFilter::try_from_env("PAVIO_LOG").unwrap_or_else(|_| EnvFilter::new("warn,rmcp=off,pavio=info"));
    // The tokenizer and the HTTP libraries quote what they handle at their finer levels.
    let safe = filter::filter_fn(|site| site.target().starts_with("pavio") || *site.level() <= Level::INFO);
    let logs = fmt::layer().with_target(false).with_ansi(io::stderr().is_terminal()).with_writer(io::stderr);
    // Reporting that a log on a full disk cannot be written would panic.
    tracing_subscriber::registry().with(wanted).with(safe).with(logs.log_internal_errors(false)).init();
}

fn run() -> anyhow::Result<ExitCode> {
    let (matches, config) = config::parse(Cli::command())?;
    match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Cli::Serve(args) => serve::run(*args).map(|()| ExitCode::SUCCESS),
        Cli::Agent(command) => agent::run(*command, &config),
        Cli::Keys(command) => ledger::keys::run(*command).map(|()| ExitCode::SUCCESS),
        Cli::Audit(command) => ledger::audit::run(*command),
        Cli::Usage(args) => ledger::usage::run(*args).map(|()| ExitCode::SUCCESS),
        Cli::Check(args) => check::run(*args),
        Cli::GpuCheck(args) => gpu_check::run(*args).map(|()| ExitCode::SUCCESS),
        Cli::Bench(args) => bench::run(*args).map(|()| ExitCode::SUCCESS),
    }
}
