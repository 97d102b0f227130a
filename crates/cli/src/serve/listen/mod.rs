//! Serving until a signal, and stopping without losing a record.

mod accept;
mod connection;
mod seats;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::FutureExt;
use pavio_server::Server;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

/// How long a request that was cut may stay in blocking work, such as tokenizing, before its record is given up.
const CUT_WAIT: Duration = Duration::from_secs(10);
/// How long the server answers 503 after its device has failed, so that a router learns why before the port closes.
const FAILURE_NOTICE: Duration = Duration::from_secs(1);
/// Connections that the system holds until they are accepted. Past it, a client tries again only a second later.
const BACKLOG: i32 = 4096;

/// Serves until a signal, which is a success, or until the device fails. `writer` runs the ledger's writer, and
/// `on_ready` is called once signals are caught.
pub fn until_stopped(
    listener: std::net::TcpListener,
    server: Server,
    writer: &Runtime,
    drain: Duration,
    on_ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    SockRef::from(&listener).listen(BACKLOG)?;
    let limits = accept::Limits::of_this_process().context("cannot raise the limit on open files")?;
    // Requests have a runtime of their own. Ending it cuts them, whatever they wait for, while the ledger's writer
    // lives on to record them.
    let requests = Runtime::new()?;
    let served: Result<()> = requests.block_on(async {
        let mut next_signal = stop_signals()?;
        let listener = TcpListener::from_std(listener)?;
        on_ready()?;
        let (close, closed) = oneshot::channel();
        let routes = server.routes(limits.num_connections as usize);
        let serving = accept::serve(listener, routes, limits, async { _ = closed.await });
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pavio_engine::{Engine, EngineOptions};
    use pavio_kernels::{Backend, DType, DeviceChoice, Precision, StepLimits};
    use pavio_ledger::{Filter, Ledger};
    use pavio_model::{Decoder, MemoryPlan, MemoryRequest, Source};
    use pavio_server::{Config, Policy, Prices};
    use serde_json::{Value, json};

    use super::*;

    /// Its decoder has fewer positions than its engine's context, so a step past the 16th fails in the kernels.
    fn faulty_model() -> Result<Config> {
        let (source, backend) = (Source::find("smollm2-135m")?, Backend::open(DeviceChoice::Cpu, None)?);
        let (config, precision) =
            (source.config()?, Precision { dtype: DType::BF16, quantization: None, has_int8_cache: false });
        let request = MemoryRequest {
            is_gpu: false,
            free_bytes: 8 << 30,
            precision,
            kv_bytes: None,
            max_context: Some(16),
        };
        let plan = MemoryPlan::new(&config, request)?;
        let decoder = Decoder::load(&backend, precision, &config, &source.checkpoint()?, &plan)?;
        let limits = StepLimits { max_context: 64, ..plan.limits };
        Ok(Config {
            names: vec!["m".into()],
            chat: Arc::new(pavio_chat::Chat::load(source.folder(), &Default::default())?),
            engine: Engine::start(
                decoder,
                EngineOptions { num_blocks: 8, limits, num_tokens: config.vocab_size, max_queue: 8 },
            )?,
            fingerprint: String::new(),
            precision: String::new(),
            embedding: None,
            adapters: Vec::new(),
            adapter_folder: None,
        })
    }

    #[test]
    fn a_device_error_fails_the_request_then_health_then_the_process() -> Result<()> {
        let (folder, runtime) = (tempfile::tempdir()?, Runtime::new()?);
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}", listener.local_addr()?);
        let policy = Policy {
            prices: Prices { by_name: Default::default(), default: None, currency: "USD".into() },
            log_content: Default::default(),
            redactor: Default::default(),
            retention: None,
            store_responses: false,
            allow_anonymous: false,
            agent_files: crate::ledger::agent_files(folder.path()),
        };
        let ledger = runtime.block_on(Ledger::open(&folder.path().into()))?;
        let server = runtime.block_on(Server::start(faulty_model()?, policy, ledger.clone(), &url))?;
        let client = runtime.spawn(async move {
            let http = reqwest::Client::builder().no_proxy().build()?;
            let body = json!({"model": "m", "prompt": "One", "max_tokens": 30, "ignore_eos": true});
            let reply = http.post(format!("{url}/v1/completions")).json(&body).send().await?;
            let health = http.get(format!("{url}/health")).send().await?.status();
            anyhow::Ok((reply.status().as_u16(), reply.json::<Value>().await?, health.as_u16()))
        });

        let error = until_stopped(listener, server, &runtime, Duration::from_secs(8), || Ok(())).unwrap_err();
        assert!(error.to_string().starts_with("the device failed: "), "{error}");
        let (status, reply, health) = runtime.block_on(client)??;
        assert_eq!(
            (status, health, reply["error"]["message"].as_str()),
            (500, 503, Some(&*error.to_string()))
        );
        let records = runtime.block_on(ledger.list(&Filter::default(), None, 9))?;
        assert_eq!(Vec::from_iter(records.iter().map(|it| &it.details["outcome"])), ["failed"]);
        Ok(())
    }
}
