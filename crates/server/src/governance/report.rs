//! What a request leaves outside the ledger: a line of the log, its metrics, and an OpenTelemetry span.
//!
//! All three outlive an erasure, so they are made only from the part of the record that is never erased.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Span, SpanKind, Status, Tracer};
use opentelemetry::{Context, KeyValue, global};
use pavio_ledger::{Outcome, RequestRecord};

use crate::app::App;

/// A request that has ended. Dropping it reports it, so that can wait to see whether its record is written.
pub struct Report {
    pub app: Arc<App>,
    pub id: String,
    pub key: Option<String>,
    pub run: Option<String>,
    pub record: RequestRecord,
    pub parent: Context,
    pub arrival: SystemTime,
    /// From its arrival, like `elapsed`.
    pub first_token: Option<Duration>,
    pub elapsed: Duration,
}

impl Drop for Report {
    fn drop(&mut self) {
        self.log();
        self.app.metrics.observe(&self.record, self.first_token, self.elapsed);
        self.trace();
    }
}

impl Report {
    fn log(&self) {
        let record = &self.record;
        if record.model.is_none() && record.outcome == Outcome::Completed {
            return;
        }
        tracing::info!(
            id = %self.id,
            key = self.key,
            run = self.run,
            route = record.route,
            status = record.status,
            model = record.model,
            alias = record.alias,
            destination = record.destination,
            error = record.error,
            prompt_tokens = record.tokens.input,
            cached_tokens = record.tokens.cached,
            output_tokens = record.tokens.output,
            ms = record.timings.total_ms,
            "request {}",
            record.outcome.name()
        );
    }

    /// Without a tracer provider it does nothing.
    fn trace(&self) {
        let record = &self.record;
        let tracer = global::tracer("pavio-server");
        let builder = tracer.span_builder(record.route.clone()).with_kind(SpanKind::Server);
        let mut span = builder.with_start_time(self.arrival).start_with_context(&tracer, &self.parent);
        if !span.is_recording() {
            return;
        }
        let texts = [
            ("gen_ai.response.id", Some(self.id.as_str())),
            ("gen_ai.request.model", record.model.as_deref()),
            ("error.type", record.error.as_deref()),
            ("pavio.outcome", Some(record.outcome.name())),
            ("pavio.destination", record.destination.as_deref()),
            ("pavio.key", self.key.as_deref()),
            ("pavio.run", self.run.as_deref()),
        ];
        let numbers = [
            ("http.response.status_code", record.status.map(u64::from)),
            ("gen_ai.usage.input_tokens", Some(record.tokens.input)),
            ("gen_ai.usage.cache_read.input_tokens", Some(record.tokens.cached)),
            ("gen_ai.usage.output_tokens", Some(record.tokens.output)),
        ];
        span.set_attributes(
            texts.into_iter().filter_map(|(name, text)| Some(KeyValue::new(name, text?.to_owned()))),
        );
        span.set_attributes(
            numbers.into_iter().filter_map(|(name, number)| Some(KeyValue::new(name, number? as i64))),
        );
        if let Some(elapsed) = self.first_token {
            span.add_event_with_timestamp("first_token", self.arrival + elapsed, Vec::new());
        }
        if record.outcome == Outcome::Failed {
            span.set_status(Status::error(""));
        }
    }
}
