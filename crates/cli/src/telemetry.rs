//! Where logs and traces go.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::global;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Url;
use tracing::Level;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, filter, fmt};

/// How long the last spans may hold up an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start_logging(format: LogFormat) {
    let _ = FORMAT.set(format);
    let wanted =
        EnvFilter::try_from_env("PAVIO_LOG").unwrap_or_else(|_| EnvFilter::new("warn,rmcp=off,pavio=info"));
    // The tokenizer and the HTTP libraries quote what they handle at their finer levels, and sqlx warns of a
    // malformed password file with its line.
    let safe = filter::filter_fn(|site| match site.target() {
        target if target.starts_with("sqlx_postgres::options") => false,
        target => target.starts_with("pavio") || *site.level() <= Level::INFO,
    });
    // Reporting that a log on a full disk cannot be written would panic.
    let logs = fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let logs = match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(wanted).with(safe).with(logs).init();
}

/// Whether every line on standard error must be a JSON object.
pub fn logs_json() -> bool {
    FORMAT.get() == Some(&LogFormat::Json)
}

#[derive(clap::Args)]
pub struct Traces {
    /// Send OpenTelemetry traces, without content, to this OTLP/HTTP collector, such as http://localhost:4318
    #[arg(long, global = true, value_name = "URL", value_parser = collector)]
    otlp_endpoint: Option<Url>,
}

fn collector(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.context("it takes a URL such as http://localhost:4318")?;
    url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/').trim_end_matches("/v1/traces")));
    Ok(url)
}

impl Traces {
    /// Runs `work` with the exporter in place. `OTEL_SERVICE_NAME` beats `service`.
    pub fn around<T>(&self, service: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(url) = &self.otlp_endpoint else { return work() };
        let exporter = SpanExporter::builder().with_http().with_endpoint(url.as_str()).build();
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| service.to_owned());
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.context("--otlp-endpoint")?)
            .with_resource(Resource::builder().with_service_name(service).build())
            .build();
        global::set_text_map_propagator(TraceContextPropagator::new());
        global::set_tracer_provider(provider.clone());
        let result = work();
        if let Err(error) = provider.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!("the last traces were not sent: {error}");
        }
        result
    }
}
