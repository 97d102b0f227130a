//! OpenTelemetry spans for a run, its requests and its tool calls. They hold names and counts, never text, and cost
//! nothing unless the program has set a global tracer provider.

use std::collections::HashMap;

use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use pavio_api::Usage;

use crate::{Outcome, Run};

/// It ends when it is dropped.
pub(crate) struct Span(Context);

impl Span {
    fn start(
        parent: &Context,
        kind: SpanKind,
        operation: &'static str,
        subject: Option<(&'static str, &str)>,
    ) -> Self {
        let tracer = global::tracer("pavio-agent");
        let name = subject.map_or(operation.to_owned(), |(_, name)| format!("{operation} {name}"));
        let named = subject.map(|(key, name)| KeyValue::new(key, name.to_owned()));
        let attributes = [KeyValue::new("gen_ai.operation.name", operation)].into_iter().chain(named);
        let builder = tracer.span_builder(name).with_kind(kind).with_attributes(attributes);
        Self(parent.with_span(builder.start_with_context(&tracer, parent)))
    }

    /// A child of the caller's current span, if there is one.
    pub fn of_run(id: &str) -> Self {
        let span = Self::start(&Context::current(), SpanKind::Internal, "invoke_agent", None);
        span.0.span().set_attribute(KeyValue::new("pavio.run", id.to_owned()));
        span
    }

    pub fn of_request(&self, model: &str) -> Self {
        Self::start(&self.0, SpanKind::Client, "chat", Some(("gen_ai.request.model", model)))
    }

    pub fn of_call(&self, tool: &str) -> Self {
        Self::start(&self.0, SpanKind::Internal, "execute_tool", Some(("gen_ai.tool.name", tool)))
    }

    /// Those that make a server's span a child of this one.
    pub fn headers(&self) -> HashMap<String, String> {
        let mut headers = HashMap::new();
        global::get_text_map_propagator(|propagator| propagator.inject_context(&self.0, &mut headers));
        headers.retain(|_, value| !value.is_empty());
        headers
    }

    pub fn note_usage(&self, Usage { prompt_tokens, completion_tokens, .. }: &Usage) {
        self.0.span().set_attributes([
            KeyValue::new("gen_ai.usage.input_tokens", *prompt_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", *completion_tokens as i64),
        ]);
    }

    pub fn note_end(&self, run: &Run, outcome: Outcome) {
        self.0.span().set_attributes([
            KeyValue::new("pavio.outcome", outcome.to_string()),
            KeyValue::new("pavio.turns", i64::from(run.turns())),
        ]);
        if outcome == Outcome::Failed {
            self.fail();
        }
    }

    /// Without the error's message, which may quote a prompt or a result.
    pub fn fail(&self) {
        self.0.span().set_status(Status::error(""));
    }
}
