//! Stopping on a signal. Dropping the work, unlike dying of the signal, also ends the programs that its tools started.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::way_back::WayBack;

/// Ctrl-C, which a chat handles for itself.
pub async fn until_interrupted(
    work: impl Future<Output = Result<ExitCode>>,
    way_back: &WayBack,
) -> Result<ExitCode> {
    until(async { tokio::signal::ctrl_c().await.map(|()| 2) }, work, way_back).await
}

/// SIGTERM and SIGHUP.
pub async fn until_terminated(
    work: impl Future<Output = Result<ExitCode>>,
    way_back: &WayBack,
) -> Result<ExitCode> {
    until(termination(), work, way_back).await
}

/// `signal` gives its number.
async fn until(
    signal: impl Future<Output = io::Result<u8>>,
    work: impl Future<Output = Result<ExitCode>>,
    way_back: &WayBack,
) -> Result<ExitCode> {
    tokio::select! {
        biased;
        Ok(number) = signal => {
            let advice = way_back.command().map(|command| format!("\n  to go on: {command}"));
            // After a hang-up there is no terminal to write to.
            let _ = writeln!(io::stderr(), "\ninterrupted{}", advice.unwrap_or_default());
            Ok(ExitCode::from(128 + number))
        }
        result = work => result,
    }
}

#[cfg(unix)]
async fn termination() -> io::Result<u8> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = (!ignores_hangups()).then(|| signal(SignalKind::hangup())).transpose()?;
    tokio::select! {
        _ = terminate.recv() => Ok(15),
        Some(()) = async { hangup.as_mut()?.recv().await } => Ok(1),
    }
}

#[cfg(not(unix))]
async fn termination() -> io::Result<u8> {
    std::future::pending().await
}

/// A handler would undo `nohup`. Where there is no `/proc` to ask, its sign is that it takes the output off the terminal.
#[cfg(unix)]
fn ignores_hangups() -> bool {
    use std::io::IsTerminal;

    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.map_or_else(|| !io::stderr().is_terminal(), |mask| mask & 1 == 1)
}
