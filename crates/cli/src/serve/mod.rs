//! `pavio serve`: load a model and listen.

pub(crate) mod args;
mod governance;
pub(crate) mod load;

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use serde_json::json;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    model: args::Args,
    #[command(flatten)]
    governance: governance::Governance,
}

pub fn run(Args { model: args, governance }: Args) -> Result<()> {
    // A port that is taken, or a ledger that cannot be opened, should not cost a whole load. The port is then left
    // closed, so that probes are refused rather than kept waiting.
    let runtime = tokio::runtime::Runtime::new()?;
    let address = bind(&args)?.local_addr()?;
    let (ledger, has_keys) = runtime.block_on(governance.open(address))?;
    let policy = governance.policy()?;
    let config = load::load(&args)?;
    let listener = bind(&args)?;
    listener.set_nonblocking(true)?;
    let (address, model) = (listener.local_addr()?, config.names[0].clone());
    let is_chat = config.chat.tool_format().is_some();
    keep_text_out_of_panics();

    runtime.block_on(async {
        let url = local_url(address);
        let router = pavio_server::start(config, policy, ledger, &url).await?;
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
        Ok(axum::serve(listener, router).await?)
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
