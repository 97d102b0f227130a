//! One request's audit record, from its arrival to the ledger.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, StatusCode};
use pavio_ledger::{
    Entry, KeySettings, LogContent, Outcome, Pending, Price, Quote, Request, Shortfall, StoredResponse,
    Subjects, Timestamp, Tokens,
};
use serde_json::Value;

use super::report::{self, Report};
use super::upkeep::Epoch;
use crate::app::App;
use crate::error::ApiError;
use crate::limits::MAX_SUBJECTS;

const SUBJECT_FIELDS: [&str; 2] = ["user", "safety_identifier"];
/// The fields that may hold token ids, which spell out text that no pattern can see.
const TOKEN_FIELDS: [&str; 3] = ["prompt", "tokens", "input"];
/// The largest body that is logged for a request that used no tokens. No budget limits those, so they could fill the
/// disk.
const MAX_UNPAID_BYTES: usize = 16 << 10;

/// Whatever works on a request holds a clone. If the last is dropped before [`Call::finish`], the client has left,
/// and the record is written as cancelled.
#[derive(Clone)]
pub struct Call(Arc<Shared>);

struct Shared {
    app: Arc<App>,
    id: String,
    started: Instant,
    time: Timestamp,
    /// From its arrival.
    first_token: OnceLock<Duration>,
    parent_span: opentelemetry::Context,
    epoch: Arc<Epoch>,
    key: OnceLock<(String, KeySettings)>,
    /// `None` once the record is queued.
    notes: Mutex<Option<Notes>>,
}

#[derive(Default)]
struct Notes {
    record: Request,
    run: Option<String>,
    subjects: Subjects,
    /// As JSON text, like the two that follow.
    body: Option<String>,
    output: Option<String>,
    /// The input and the response.
    to_store: Option<(String, String)>,
    /// The time of the oldest stored response that it read.
    oldest: Option<Timestamp>,
    price: Option<Price>,
    is_reserved: bool,
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(&parts.extensions))
    }
}

impl Call {
    pub(super) fn begin(app: Arc<App>, id_prefix: &str, route: String, headers: &HeaderMap) -> Self {
        Self(Arc::new(Shared {
            id: format!("{id_prefix}{}", uuid::Uuid::new_v4().simple()),
            started: Instant::now(),
            time: Timestamp::now(),
            first_token: OnceLock::new(),
            parent_span: report::parent_span(headers),
            epoch: app.governance.erasures.now(),
            key: OnceLock::new(),
            notes: Mutex::new(Some(Notes {
                record: Request { route, ..Request::default() },
                ..Notes::default()
            })),
            app,
        }))
    }

    pub fn of(extensions: &Extensions) -> Self {
        extensions.get::<Self>().expect("the gate stands before every route that asks for a call").clone()
    }

    pub(super) fn identify(&self, name: String, settings: KeySettings) {
        let _ = self.0.key.set((name, settings));
    }

    /// Unique, and not to be guessed.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The key's name, which is never used twice. It is empty while the server has no keys.
    pub fn scope(&self) -> &str {
        self.0.key.get().map_or("", |(name, _)| name)
    }

    pub fn key(&self) -> &KeySettings {
        static ANONYMOUS: LazyLock<KeySettings> = LazyLock::new(KeySettings::default);
        self.0.key.get().map_or(&ANONYMOUS, |(_, settings)| settings)
    }

    fn with<T: Default>(&self, work: impl FnOnce(&mut Notes) -> T) -> T {
        self.0.notes().as_mut().map(work).unwrap_or_default()
    }

    /// Fills in the part of the record that is never erased.
    pub fn note(&self, change: impl FnOnce(&mut Request)) {
        self.with(|notes| change(&mut notes.record));
    }

    pub(super) fn note_run(&self, run: &str) {
        self.with(|notes| notes.run = Some(run.to_owned()));
    }

    pub fn note_subjects(&self, subjects: &Subjects) {
        self.with(|notes| notes.subjects.extend(subjects));
    }

    pub fn note_first_token(&self) {
        let elapsed = self.0.started.elapsed();
        if self.0.first_token.set(elapsed).is_ok() {
            self.0.app.metrics.observe_first_token(elapsed);
        }
    }

    /// Blocking, as redaction reads the whole body.
    pub fn note_body(&self, body: &Value) -> Result<(), ApiError> {
        // Content is not logged under a subject that is refused, as no erasure could find it.
        for field in SUBJECT_FIELDS {
            let subject = match &body[field] {
                Value::Null => continue,
                Value::String(text) if text.is_empty() => continue,
                Value::String(text) => text.clone(),
                Value::Number(number) => number.to_string(),
                _ => return Err(ApiError::invalid(field, "expected a string")),
            };
            self.note_subjects(&Subjects::one(&subject).map_err(|error| ApiError::invalid(field, error))?);
        }
        let logged = self.for_log(body);
        self.with(|notes| notes.body = logged);
        Ok(())
    }

    /// Whether the request's body is logged, and so its output should be.
    pub fn logs_content(&self) -> bool {
        self.with(|notes| notes.body.is_some())
    }

    pub fn note_output(&self, output: Value) {
        let logged = self.for_log(&output);
        self.with(|notes| notes.output = logged);
    }

    fn for_log(&self, content: &Value) -> Option<String> {
        match self.0.log_content() {
            LogContent::None => None,
            LogContent::Full => Some(content.to_string()),
            LogContent::Redacted => {
                let mut redacted = self.0.app.governance.policy.redactor.json(content);
                let has_ids = |item: &Value| item.is_number() || item.is_array();
                for field in TOKEN_FIELDS {
                    if content[field].as_array().is_some_and(|items| items.iter().any(has_ids)) {
                        redacted[field] = "[TOKENS]".into();
                    }
                }
                Some(redacted.to_string())
            }
        }
    }

    /// Prices the request and, if its key has a budget, reserves the most that it can cost. `max_tokens` has an entry
    /// for each choice. With a budget, the answer is the most tokens that a choice may then generate.
    pub async fn reserve(
        &self,
        model: &str,
        input_tokens: u64,
        max_tokens: Vec<u64>,
        may_shorten: bool,
    ) -> Result<Option<u64>, ApiError> {
        let (governance, price) = (&self.0.app.governance, self.0.app.price(model));
        self.with(|notes| notes.price = price);
        if self.key().budget.is_none() {
            return Ok(None);
        }
        let Some(price) = price else {
            let message = format!(
                "this key has a budget, but `{model}` has no price to charge it; restart the server with --price"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, "price_not_set", message));
        };
        // Before the answer, since the client may leave while it waits.
        self.with(|notes| notes.is_reserved = true);
        let currency = &governance.policy.prices.currency;
        let (id, key) = (self.id().to_owned(), self.scope().to_owned());
        let quote =
            Quote { id, key, price, currency: currency.clone(), input_tokens, max_tokens, may_shorten };
        governance.recorder.reserve(quote).await?.map(Some).map_err(|shortfall| match shortfall {
            Shortfall::Spent { left, max_tokens: 0 } => ApiError::insufficient_quota(format!(
                "this key's budget has {left} {currency} left, which does not pay for this request; ask the operator \
                 to raise it"
            )),
            Shortfall::Spent { left, max_tokens } => ApiError::insufficient_quota(format!(
                "this key's budget has {left} {currency} left, which pays for a reply of {max_tokens} tokens; ask for \
                 no more, or set no limit"
            )),
            Shortfall::Reserved => ApiError::retry_later(
                "budget_reserved",
                1,
                "running requests have reserved what is left of this key's budget; try again when they end",
            ),
            Shortfall::Currency(own) => ApiError::new(
                StatusCode::FORBIDDEN,
                "currency_mismatch",
                format!("this key's budget is in {own}, but the prices are in {currency}; restart the server with --currency {own}, or make a new key"),
            ),
        })
    }

    /// The reading goes on record, and the request becomes one about the response's subjects too.
    pub async fn stored_response(
        &self,
        key: &str,
        id: &str,
    ) -> Result<Option<Arc<StoredResponse>>, ApiError> {
        let stored = self.0.app.governance.response(key, id).await?;
        if let Some(stored) = &stored {
            self.note_subjects(&stored.subjects);
            if self.with(|notes| notes.subjects.iter().count()) > MAX_SUBJECTS {
                let reason = format!("the responses that it builds on name more than {MAX_SUBJECTS} users");
                return Err(ApiError::invalid("input", reason));
            }
            self.with(|notes| {
                notes.record.stored_responses.push(stored.id.clone());
                notes.oldest = Some(notes.oldest.map_or(stored.time, |time| time.min(stored.time)));
            });
        }
        Ok(stored)
    }

    /// It is stored when the call finishes.
    pub fn store_response(&self, input: String, response: String) {
        self.with(|notes| notes.to_store = Some((input, response)));
    }

    /// From here on the response's body has the call, and must finish it.
    pub fn begin_stream(&self) {
        self.note(|record| record.status = Some(StatusCode::OK.as_u16()));
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.with(|notes| notes.record.status.is_some())
    }

    /// Returns once the record is on disk. If it cannot be, the client gets the error in place of its reply.
    pub async fn finish(&self, status: StatusCode, error: Option<&str>) -> Result<(), ApiError> {
        self.note(|record| {
            record.outcome = match error {
                _ if status.is_client_error() => Outcome::Refused,
                None if !status.is_server_error() => Outcome::Completed,
                _ => Outcome::Failed,
            };
            (record.status, record.error) = (Some(status.as_u16()), error.map(str::to_owned));
        });
        let Some((pending, mut report)) = self.0.write() else { return Ok(()) };
        let written = futures::future::try_join_all(pending).await;
        if written.is_err() {
            report.record.fail_unwritten();
        }
        Ok(written.map(drop)?)
    }
}

impl Shared {
    fn notes(&self) -> MutexGuard<'_, Option<Notes>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn log_content(&self) -> LogContent {
        let own = self.key.get().and_then(|(_, settings)| settings.log_content);
        own.unwrap_or(self.app.governance.policy.log_content)
    }

    /// Queues the record and the response to store, the first time that it is called.
    fn write(&self) -> Option<(Vec<Pending>, Report)> {
        let notes = self.notes().take()?;
        let Notes { mut record, run, subjects, mut body, output, to_store, oldest, price, is_reserved } =
            notes;
        let (governance, key) = (&self.app.governance, self.key.get().map(|(name, _)| name.clone()));
        let (first_token, elapsed) = (self.first_token.get().copied(), self.started.elapsed());
        record.timings.first_token_ms = first_token.map(|time| time.as_millis() as u64);
        record.timings.total_ms = elapsed.as_millis() as u64;
        record.stored_responses.sort();
        record.stored_responses.dedup();
        if let Some(price) = price {
            record.cost = price.cost(record.tokens.input, record.tokens.output);
            record.currency = Some(governance.policy.prices.currency.clone());
        }
        let report = Report {
            app: self.app.clone(),
            id: self.id.clone(),
            key: key.clone(),
            run: run.clone(),
            record: record.clone(),
            parent: self.parent_span.clone(),
            arrival: SystemTime::now() - elapsed,
            first_token,
            elapsed,
        };
        if record.tokens == Tokens::default() {
            record.unlogged_bytes = body.take_if(|body| body.len() > MAX_UNPAID_BYTES).map(|body| body.len());
        }
        let content = body.map(|body| match output {
            Some(output) => format!(r#"{{"request":{body},"output":{output}}}"#),
            None => format!(r#"{{"request":{body}}}"#),
        });

        governance.erasures.since(&self.epoch, &subjects, |covers| {
            let (is_erased, time) = (covers(self.time), oldest.unwrap_or(self.time));
            if content.is_some() && !is_erased {
                record.log_content = self.log_content();
            }
            let (mut entry, mut pending) = (Entry::request(self.id.clone(), record), Vec::new());
            (entry.key, entry.run, entry.is_reserved) = (key.clone(), run, is_reserved);
            if is_erased {
                // The request may have reached the caches after the erasure emptied them.
                self.app.clear_caches();
            } else {
                (entry.subjects, entry.content) = (subjects.clone(), content);
                if let Some((input, response)) = to_store.filter(|_| !covers(time)) {
                    let (id, key, subjects) = (self.id.clone(), key.unwrap_or_default(), subjects.clone());
                    let stored = StoredResponse { id, key, time, subjects, input, response };
                    match governance.policy.store_responses || self.log_content() == LogContent::Full {
                        true => pending.push(governance.recorder.store(stored)),
                        false => governance.memory().insert(stored),
                    }
                }
            }
            pending.push(governance.recorder.record(entry));
            Some((pending, report))
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Some(notes) = self.notes().as_mut()
        {
            notes.record.outcome = Outcome::Failed;
        }
        self.write();
    }
}
