//! One request, and the notes that become its audit record. `admit` and `settle` have its start and its end.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, StatusCode};
use pavio_api::Price;
use pavio_chat::json;
use pavio_ledger::{KeySettings, LogContent, RequestRecord, Subjects, Timestamp, without_secrets};
use serde_json::Value;

use super::upkeep::Epoch;
use super::{ToStore, report};
use crate::app::App;
use crate::error::ApiError;

const SUBJECT_FIELDS: [&str; 2] = ["user", "safety_identifier"];
/// The fields that may hold token ids, which spell out text that no pattern can see.
const TOKEN_FIELDS: [&str; 3] = ["prompt", "tokens", "input"];

/// Whatever works on a request holds a clone. If the last is dropped before [`Call::finish`], the client has left,
/// and the record is written as cancelled.
#[derive(Clone)]
pub struct Call(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub app: Arc<App>,
    pub id: String,
    pub started: Instant,
    pub time: Timestamp,
    /// From its arrival.
    pub first_token: OnceLock<Duration>,
    pub parent_span: opentelemetry::Context,
    pub epoch: Arc<Epoch>,
    key: OnceLock<(String, KeySettings)>,
    /// `None` once the record is queued.
    notes: Mutex<Option<Notes>>,
}

#[derive(Default)]
pub(super) struct Notes {
    pub record: RequestRecord,
    pub run: Option<String>,
    pub subjects: Subjects,
    /// As JSON text, like the output.
    pub body: Option<String>,
    pub output: Option<String>,
    pub to_store: Option<ToStore>,
    /// The time of the oldest stored response that it read.
    pub oldest: Option<Timestamp>,
    pub price: Option<Price>,
    /// Whether the ledger may have it as running.
    pub is_admitted: bool,
    /// Whether its key was accepted, or it needs none. Until then it is a stranger's, even if its client leaves.
    pub is_accepted: bool,
    /// Whether it is an admin's.
    pub is_urgent: bool,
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
                record: RequestRecord { route, ..RequestRecord::default() },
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

    /// The record's. A stored response's id adds a secret to it.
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

    pub(super) fn with<T: Default>(&self, work: impl FnOnce(&mut Notes) -> T) -> T {
        self.0.notes().as_mut().map(work).unwrap_or_default()
    }

    /// Fills in the part of the record that is never erased.
    pub fn note(&self, change: impl FnOnce(&mut RequestRecord)) {
        self.with(|notes| change(&mut notes.record));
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
                Value::String(text) => json::long_integer(text).unwrap_or(text).to_owned(),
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
            LogContent::Full => Some(without_secrets(&json::to_string(content)).into()),
            LogContent::Redacted => {
                let mut redacted = self.0.app.governance.policy.redactor.json(content);
                let has_ids = |item: &Value| item.is_number() || item.is_array();
                for field in TOKEN_FIELDS {
                    if content[field].as_array().is_some_and(|items| items.iter().any(has_ids)) {
                        redacted[field] = "[TOKENS]".into();
                    }
                }
                Some(json::to_string(&redacted))
            }
        }
    }

    /// From here on the response's body has the call, and must finish it.
    pub fn begin_stream(&self) {
        self.note(|record| record.status = Some(StatusCode::OK.as_u16()));
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.with(|notes| notes.record.status.is_some())
    }
}

impl Shared {
    pub fn notes(&self) -> MutexGuard<'_, Option<Notes>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn key_name(&self) -> Option<String> {
        self.key.get().map(|(name, _)| name.clone())
    }

    pub fn log_content(&self) -> LogContent {
        let own = self.key.get().and_then(|(_, settings)| settings.log_content);
        own.unwrap_or(self.app.governance.policy.log_content)
    }
}
