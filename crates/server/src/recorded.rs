//! Reads a record of the trail again, as a job with the answer that it got.

use std::collections::HashMap;

use pavio_api::FinishReason;
use pavio_ledger::{Ledger, LogContent, Outcome, Record, RequestRecord};
use pavio_runtime::Job;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::body::Body;
use crate::dialects::{self, responses};
use crate::error::ApiError;
use crate::governance::{Transcript, files_named_in};

/// What a record keeps of a request that generated text.
#[derive(Deserialize)]
pub struct Content<'a> {
    #[serde(borrow)]
    pub request: &'a RawValue,
    pub output: Vec<Transcript>,
}

/// The requests that a model got, and that cannot be used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Skipped {
    pub erased: usize,
    pub redacted: usize,
    pub not_logged: usize,
    /// They failed, or were cancelled, cut off or withheld.
    pub unfinished: usize,
    /// They have what this server or a dataset lacks, or build on turns that are gone.
    pub unsupported: usize,
}

impl Skipped {
    /// Those that are not zero, as a message lists them.
    pub fn describe(&self) -> Vec<String> {
        let counts = [
            (self.erased, "erased"),
            (self.redacted, "redacted"),
            (self.not_logged, "with no content logged"),
            (self.unfinished, "failed or cut off"),
            (self.unsupported, "unsupported"),
        ];
        counts
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect()
    }
}

/// The keys whose requests were not meant for just any upstream, each with whether it is local-only.
pub struct Confined(HashMap<String, bool>);

impl Confined {
    pub async fn keys_of(ledger: &Ledger) -> Result<Self, ApiError> {
        let keys = ledger
            .keys()
            .await?
            .into_iter()
            .filter(|key| key.settings.local_only || !key.settings.models.is_empty());
        Ok(Self(keys.map(|key| (key.name, key.settings.local_only)).collect()))
    }

    /// A request of a key that is limited to some models may leave only if it already has.
    pub fn lets_leave(&self, record: &Record) -> bool {
        let confinement = record.key.as_ref().and_then(|key| self.0.get(key));
        confinement
            .is_none_or(|is_local_only| !is_local_only && record.request().is_some_and(|it| it.has_left()))
    }
}

/// Which records to read.
pub struct Selection<'a> {
    /// The one that answered.
    pub model: Option<&'a str>,
    pub takes_redacted: bool,
}

pub struct Recorded {
    pub request: RequestRecord,
    pub job: Job,
    /// The first choice's.
    pub answer: Transcript,
}

impl Selection<'_> {
    /// `None` for a record that is not selected, and for one that is counted in `skipped`.
    pub async fn read(
        &self,
        ledger: &Ledger,
        record: &Record,
        skipped: &mut Skipped,
    ) -> Result<Option<Recorded>, ApiError> {
        let Some(request) = record.request().filter(|request| self.has(request)) else { return Ok(None) };
        let content = record.content.as_ref().map(|content| serde_json::from_str::<Content>(content.get()));
        let count = match content {
            _ if record.erased => &mut skipped.erased,
            _ if request.outcome != Outcome::Completed => &mut skipped.unfinished,
            None => &mut skipped.not_logged,
            _ if request.log_content == LogContent::Redacted && !self.takes_redacted => &mut skipped.redacted,
            Some(Err(_)) => &mut skipped.unsupported,
            Some(Ok(Content { request: body, output })) => {
                match (output.into_iter().next().filter(is_whole), job(ledger, record, &request, body).await?)
                {
                    (Some(answer), Some(job)) => return Ok(Some(Recorded { request, job, answer })),
                    (None, _) => &mut skipped.unfinished,
                    (_, None) => &mut skipped.unsupported,
                }
            }
        };
        *count += 1;
        Ok(None)
    }

    fn has(&self, request: &RequestRecord) -> bool {
        let is_of_model =
            request.model.as_deref().is_some_and(|own| self.model.is_none_or(|model| model == own));
        is_of_model && request.outcome != Outcome::Refused && dialects::at(route(request)).is_some()
    }
}

fn route(request: &RequestRecord) -> &str {
    request.route.trim_start_matches("POST ")
}

pub fn is_whole(answer: &Transcript) -> bool {
    matches!(answer.finish_reason, Some(FinishReason::Stop | FinishReason::ToolCalls))
}

async fn job(
    ledger: &Ledger,
    record: &Record,
    request: &RequestRecord,
    body: &RawValue,
) -> Result<Option<Job>, ApiError> {
    let Ok(mut body) = Body::parse(body.get().as_bytes()) else { return Ok(None) };
    // A readable copy of the earlier turns is not redacted.
    if request.log_content == LogContent::Full {
        responses::add_history(ledger, record, &mut body).await?;
    }
    // A logged id has lost the secret that opens its file.
    let has_files = !files_named_in(body.fields()).is_empty();
    Ok(dialects::read_alone(route(request), body).ok().filter(|_| !has_files).map(|order| order.job))
}
