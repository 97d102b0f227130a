//! `pavio serve`: load a model and listen.

pub(crate) mod args;
mod governance;
pub(crate) mod load;
pub(crate) mod model;

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use pavio_server::{Adapter, AdapterFolder, Config, Server};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::ledger::period;

/// How long a request that was cut may stay in blocking work, such as tokenizing, before its record is given up.
const CUT_WAIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    model: args::Args,
    /// The folder from which the admin routes may load adapters while serving
    #[arg(long, value_name = "DIR")]
    lora_dir: Option<PathBuf>,
    /// How long running requests may go on after SIGTERM or Ctrl-C. A second signal ends them at once
    #[arg(long, value_name = "PERIOD", default_value = "8s", value_parser = period)]
    drain: Duration,
    #[command(flatten)]
    governance: governance::Governance,
}

pub fn run(Args { model: args, lora_dir, drain, governance }: Args) -> Result<()> {
    if let Some(folder) = &lora_dir {
        ensure!(folder.is_dir(), "--lora-dir: there is no folder {}", folder.display());
    }
    // A port that is taken, or a ledger that cannot be opened, should not cost a whole load. The port is then left
    // closed, so that probes are refused rather than kept waiting.
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let address = bind(&args)?.local_addr()?;
    let (ledger, has_keys) = runtime.block_on(governance.open(address))?;
    let policy = governance.policy()?;
    let loaded = load::load(&args)?;
    let listener = bind(&args)?;
    listener.set_nonblocking(true)?;
    let (address, model) = (listener.local_addr()?, loaded.default_name.clone());
    let own_chat =
        loaded.adapters.iter().find(|(name, _)| *name == model).and_then(|(_, it)| it.chat.as_ref());
    let is_chat = own_chat.unwrap_or(&loaded.chat).tool_format().is_some();
    let config = config(loaded, lora_dir);
    keep_text_out_of_panics();

    let url = local_url(address);
    let server = runtime.block_on(Server::start(config, policy, ledger, &url))?;
    // Requests have a runtime of their own. Ending it cuts them, whatever they wait for, while the ledger's writer
    // lives on to record them.
    let requests = Runtime::new()?;
    let served = requests.block_on(async {
        let mut next_signal = stop_signals()?;
        // Without this, the system holds each streamed token back for up to 40 ms.
        let listener =
            tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        match has_keys {
            true => report("keys", "every request needs one"),
            false => {
                report("keys", format_args!("none yet, so anyone who can reach {address} can use the model"))
            }
        }
        announce(&url, &model, is_chat, has_keys)?;
        let (close, closed) = oneshot::channel();
        let serving =
            axum::serve(listener, server.routes()).with_graceful_shutdown(async { _ = closed.await });
        let deadline = async {
            next_signal().await;
            let _ = close.send(());
            tracing::info!("stopping: running requests have {drain:?} to end, or until another signal");
            let _ = tokio::time::timeout(drain, next_signal()).await;
        };
        tokio::select! {
            result = serving => Ok(result?),
            () = deadline => Ok(()),
        }
    });
    requests.shutdown_timeout(CUT_WAIT);
    runtime.block_on(server.stop()).context("the last records were not written")?;
    served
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

fn config(loaded: load::Loaded, lora_dir: Option<PathBuf>) -> Config {
    let load::Loaded {
        names, chat, engine, fingerprint, precision, embedding, adapters, adapter_loader, ..
    } = loaded;
    let served = |load::LoadedAdapter { adapter, chat }| Adapter { weights: adapter, chat };
    let adapters = adapters.into_iter().map(|(name, adapter)| (name, served(adapter))).collect();
    let adapter_folder = lora_dir.map(|path| AdapterFolder {
        path,
        load: Box::new(move |folder| {
            adapter_loader.load(folder).map(served).map_err(|error| format!("{error:#}"))
        }),
    });
    Config { names, chat, engine, fingerprint, precision, embedding, adapters, adapter_folder }
}

fn bind(args: &args::Args) -> Result<TcpListener> {
    TcpListener::bind((args.host.as_str(), args.port)).with_context(|| {
        format!("cannot listen on {}, port {} (see --host and --port)", args.host, args.port)
    })
}

/// Where a program on this machine reaches a server that listens at `address`.
fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{address}")
}

/// The message of a panic may quote a prompt, as that of a bad index into a string does.
fn keep_text_out_of_panics() {
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            tracing::error!(
                "panicked at {place}; RUST_BACKTRACE=1 shows the message, which may quote a request"
            );
        }));
    }
}

fn announce(url: &str, model: &str, is_chat: bool, has_keys: bool) -> Result<()> {
    let (route, body) = match is_chat {
        true => {
            ("chat/completions", json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]}))
        }
        false => ("completions", json!({"model": model, "prompt": "Hello"})),
    };
    report("base URL", format_args!("{url}/v1"));
    let (url, body) = (format!("{url}/v1/{route}"), body.to_string());
    let curl = shlex::try_join(["curl", &url, "-H", "content-type: application/json", "-d", &body])?;
    let key = if has_keys { r#" -H "authorization: Bearer $OPENAI_API_KEY""# } else { "" };
    report("try", format_args!("{curl}{key}"));
    Ok(())
}

/// One line of the start-up summary.
fn report(label: &str, value: impl Display) {
    eprintln!("{label:<10} {value}");
}
