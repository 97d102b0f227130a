//! `pavio serve`: load a model and listen.

pub(crate) mod args;
mod governance;
mod signals;
mod upstreams;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pavio_ledger::Adapter;
use pavio_runtime::Runtime;
use pavio_server::{Certificate, Server, Upstreams};
use serde_json::json;
use tokio::runtime::Builder;

use crate::telemetry::{LogFormat, Traces, logs_json};
use crate::values::duration;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    model: args::Args,
    /// The folder from which the admin routes may load adapters while serving
    #[arg(long, value_name = "DIR")]
    lora_dir: Option<PathBuf>,
    /// Speak HTTPS with this PEM file of certificates, the server's first. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM file of the certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long running requests may go on after SIGTERM or Ctrl-C. A second signal ends them at once
    #[arg(long, value_name = "TIME", default_value = "8s", value_parser = duration)]
    drain: Duration,
    /// How the log on standard error is written
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    governance: governance::Governance,
    #[command(flatten)]
    upstreams: upstreams::UpstreamFlags,
}

pub fn run(
    Args { model, lora_dir, tls_cert, tls_key, drain, traces, governance, upstreams, .. }: Args,
) -> Result<()> {
    let certificate = tls_cert.zip(tls_key).map(|(chain, key)| Certificate::load(chain, key));
    let certificate = certificate.transpose().map_err(anyhow::Error::msg)?;
    traces.around("pavio", || serve(model, lora_dir, certificate, drain, governance, upstreams.upstreams()?))
}

fn serve(
    args: args::Args,
    lora_dir: Option<PathBuf>,
    certificate: Option<Arc<Certificate>>,
    drain: Duration,
    governance: governance::Governance,
    upstreams: Upstreams,
) -> Result<()> {
    if let Some(folder) = &lora_dir {
        ensure!(folder.is_dir(), "--lora-dir: there is no folder {}", folder.display());
    }
    // A port that is taken, or a ledger that cannot be opened, should not cost a whole load. The port is then left
    // closed, so that probes are refused rather than kept waiting.
    let writer = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let address = bind(&args)?.local_addr()?;
    let (ledger, has_keys) = writer.block_on(governance.open(address))?;
    let policy = governance.policy()?;
    // A team that is moving from an upstream is about to add an adapter.
    let has_adapters = !writer.block_on(ledger.histories::<Adapter>())?.is_empty();
    let lineup = args.lineup(lora_dir.is_some() || has_adapters || !upstreams.is_empty());
    let runtime = match lineup.model.is_none() && !upstreams.is_empty() {
        true => {
            ensure!(
                lineup.names.is_empty() && lineup.adapters.is_empty() && lineup.script.is_none(),
                "--name, --lora and --script are for a local MODEL, and none is given; an upstream's model gets its name \
                 from `pavio routes set`"
            );
            report("model", "none; routes lead to upstreams only");
            Runtime::without_text_model(&lineup, &args.settings.settings())?
        }
        false => Runtime::load(&lineup, &args.settings.settings())?,
    };
    let listener = bind(&args)?;
    let (address, model) = (listener.local_addr()?, runtime.models.default_name.clone());
    let served = model.as_ref().and_then(|name| runtime.models.text(name));
    let is_chat = served.is_some_and(|served| served.chat.tool_format().is_some());
    keep_text_out_of_panics();

    let url = local_url(address);
    let server = writer.block_on(Server::start(runtime, upstreams, lora_dir, policy, ledger, &url))?;
    let has_tls = certificate.is_some();
    signals::until_stopped(listener, certificate, server, &writer, drain, || {
        if has_tls {
            report(
                "TLS",
                format_args!(
                    "other machines use https://NAME:{}, with the certificate's name",
                    address.port()
                ),
            );
        }
        match has_keys {
            true => report("keys", "every request needs one"),
            false => {
                report("keys", format_args!("none yet, so anyone who can reach {address} can use the model"))
            }
        }
        announce(&url, model.as_deref(), is_chat, has_keys)
    })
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

fn announce(url: &str, model: Option<&str>, is_chat: bool, has_keys: bool) -> Result<()> {
    report("console", format_args!("{url}/console/"));
    report("base URL", format_args!("{url}/v1"));
    let Some(model) = model else {
        report("try", "pavio routes set ALIAS --to UPSTREAM/MODEL");
        return Ok(());
    };
    let (route, body) = match is_chat {
        true => {
            ("chat/completions", json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]}))
        }
        false => ("completions", json!({"model": model, "prompt": "Hello"})),
    };
    let (url, body) = (format!("{url}/v1/{route}"), body.to_string());
    let curl = shlex::try_join(["curl", &url, "-H", "content-type: application/json", "-d", &body])?;
    let key = if has_keys { r#" -H "authorization: Bearer $OPENAI_API_KEY""# } else { "" };
    report("try", format_args!("{curl}{key}"));
    Ok(())
}

/// One line of the start-up summary.
fn report(label: &str, value: impl Display) {
    match logs_json() {
        true => tracing::info!(value = %value, "{label}"),
        // `eprintln!` would panic on a full disk.
        false => drop(writeln!(io::stderr(), "{label:<10} {value}")),
    }
}
