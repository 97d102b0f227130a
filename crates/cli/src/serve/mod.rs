//! `pavio serve`: load a model and listen.

mod args;
mod load;

use std::{
    fmt::Display,
    net::{Ipv4Addr, SocketAddr, TcpListener},
};

use anyhow::{Context, Result};
use axum::serve::ListenerExt;

pub use args::Args;

pub fn run(args: Args) -> Result<()> {
    // A port that is taken should not cost a whole load. It is then left closed, so that probes are refused
    // rather than kept waiting.
    drop(bind(&args)?);
    let config = load::load(&args)?;
    let listener = bind(&args)?;
    listener.set_nonblocking(true)?;
    let (address, model) = (listener.local_addr()?, config.names[0].clone());
    let is_chat = config.chat.tool_format().is_some();
    let router = pavio_server::router(config);

    tokio::runtime::Runtime::new()?.block_on(async {
        // Without this, the system holds each streamed token back for up to 40 ms.
        let listener =
            tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        announce(address, &model, is_chat)?;
        Ok(axum::serve(listener, router).await?)
    })
}

fn bind(args: &Args) -> Result<TcpListener> {
    TcpListener::bind((args.host.as_str(), args.port)).with_context(|| {
        format!("cannot listen on {}, port {} (see --host and --port)", args.host, args.port)
    })
}

fn announce(mut address: SocketAddr, model: &str, is_chat: bool) -> Result<()> {
    if !address.ip().is_loopback() {
        report("note", format_args!("anyone who can reach {address} can use the model"));
    }
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (route, body) = match is_chat {
        true => (
            "chat/completions",
            serde_json::json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]}),
        ),
        false => ("completions", serde_json::json!({"model": model, "prompt": "Hello"})),
    };
    report("base URL", format_args!("http://{address}/v1"));
    let (url, body) = (format!("http://{address}/v1/{route}"), body.to_string());
    report("try", shlex::try_join(["curl", &url, "-H", "content-type: application/json", "-d", &body])?);
    Ok(())
}

/// One line of the start-up summary.
fn report(label: &str, value: impl Display) {
    eprintln!("{label:<10} {value}");
}
