//! The `pavio` binary: it parses the command line, wires the libraries together, and prints.
//!
//! Results go to standard output, and progress and logs to standard error.

mod agent;
mod bench;
mod config;
mod serve;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::EnvFilter;

/// Serve open weights behind the OpenAI API, and run agents against them.
#[derive(Parser)]
#[command(name = "pavio", version)]
#[command(after_help = "A flag beats its PAVIO_* variable, which beats pavio.toml. PAVIO_LOG sets what is logged.")]
enum Cli {
    /// Serve a model behind the OpenAI API
    Serve(Box<serve::Args>),
    /// Run agents against any OpenAI-compatible server
    #[command(subcommand)]
    Agent(Box<agent::Command>),
    /// Measure any OpenAI-compatible server
    Bench(Box<bench::Args>),
}

fn main() -> ExitCode {
    let filter = EnvFilter::try_from_env("PAVIO_LOG").unwrap_or_else(|_| EnvFilter::new("warn,rmcp=off,pavio=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_ansi(io::stderr().is_terminal()).with_writer(io::stderr).init();

    run().unwrap_or_else(|error| {
        // The reader has what it wanted, as with `pavio agent runs | head`.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let (matches, config) = config::parse(Cli::command())?;
    match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Cli::Serve(args) => serve::run(*args).map(|()| ExitCode::SUCCESS),
        Cli::Agent(command) => agent::run(*command, &config),
        Cli::Bench(args) => bench::run(*args).map(|()| ExitCode::SUCCESS),
    }
}
