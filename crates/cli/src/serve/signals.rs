//! Serving until a signal, and stopping without losing a record.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::FutureExt;
use pavio_server::{Certificate, Listener, Server};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

/// How long a request that was cut may stay in blocking work, such as tokenizing, before its record is given up.
const CUT_WAIT: Duration = Duration::from_secs(10);
/// How long the server answers 503 after its device has failed, so that a router learns why before the port closes.
const FAILURE_NOTICE: Duration = Duration::from_secs(1);

/// Serves until a signal, which is a success, or until the device fails. `writer` runs the ledger's writer, and
/// `on_ready` is called once signals are caught.
pub fn until_stopped(
    listener: std::net::TcpListener,
    certificate: Option<Arc<Certificate>>,
    server: Server,
    writer: &Runtime,
    drain: Duration,
    on_ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // Requests have a runtime of their own. Ending it cuts them, whatever they wait for, while the ledger's writer
    // lives on to record them.
    let requests = Runtime::new()?;
    let served: Result<()> = requests.block_on(async {
        let mut next_signal = stop_signals()?;
        let listener = Listener::new(listener, certificate)
            .context("cannot listen, or raise the limit on open files")?;
        on_ready()?;
        let (close, closed) = oneshot::channel();
        let serving = server.serve(listener, async { _ = closed.await });
        let deadline = async {
            tokio::select! {
                () = next_signal() => {}
                _ = server.failure() => tokio::time::sleep(FAILURE_NOTICE).await,
            }
            server.begin_stopping();
            let _ = close.send(());
            tracing::info!("stopping: running requests have {drain:?} to end, or until another signal");
            let _ = tokio::time::timeout(drain, next_signal()).await;
        };
        tokio::select! {
            () = serving => Ok(()),
            () = deadline => Ok(()),
        }
    });
    requests.shutdown_timeout(CUT_WAIT);
    let failure = server.failure().now_or_never();
    writer.block_on(server.stop()).context("the last records were not written")?;
    failure.map_or(served, |cause| Err(anyhow!("{cause}")))
}

/// Catches SIGTERM and Ctrl-C from now on. Each call waits for one.
#[cfg(unix)]
fn stop_signals() -> Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signals() -> Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || _ = interrupt.recv().await)
}
