//! Decides whether a request may run: by its key and its rate when it arrives, and by its budget once it is priced.

use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use pavio_ledger::{COMMAND_LINE, Entry, Key, KeySettings, Pending, Quote, Shortfall, without_secrets};

use super::{Call, Governance, browser};
use crate::error::ApiError;
use crate::limits::MAX_RUN_ID_BYTES;

const RUN_HEADER: &str = "x-pavio-run";
/// How long a request waits to have its key looked up.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// The same while the ledger is failing, when the key's name only adds to the record of a refusal.
const BRIEF_LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

/// All that can be checked before the body is read.
pub async fn check_headers(governance: &Governance, call: &Call, request: &Parts) -> Result<(), ApiError> {
    // Each goes on record although the other is refused.
    let run = note_run(call, request);
    identify(governance, call, request).await?;
    call.with(|notes| notes.is_accepted = true);
    run?;
    if request.uri.path().starts_with("/admin") {
        require_admin(call)?;
        call.with(|notes| notes.is_urgent = true);
        // Erasing and revoking must work on a full disk, for which the ledger keeps some space.
        if governance.ledger.is_short_of_space() {
            return Ok(());
        }
    } else if let Some(limit) = call.key().rate_limit.filter(|_| request.method == Method::POST) {
        governance.rates.take(call.scope(), limit)?;
    }
    Ok(governance.recorder.check()?)
}

fn note_run(call: &Call, request: &Parts) -> Result<(), ApiError> {
    let Some(run) = request.headers.get(RUN_HEADER) else { return Ok(()) };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let run = run.to_str().ok().filter(|run| (1..=MAX_RUN_ID_BYTES).contains(&run.len()));
    let reason = format!("a run's id has 1 to {MAX_RUN_ID_BYTES} letters, digits, - and _");
    let run =
        run.filter(|run| run.bytes().all(is_allowed)).ok_or_else(|| ApiError::invalid(RUN_HEADER, reason))?;
    call.with(|notes| notes.run = Some(without_secrets(run).into()));
    Ok(())
}

fn require_admin(call: &Call) -> Result<(), ApiError> {
    let message = "admin routes need an admin key; make one with `pavio keys create NAME --admin`";
    match call.scope() {
        _ if call.key().admin => Ok(()),
        "" => Err(unauthorized("invalid_api_key", message)),
        _ => Err(ApiError::new(StatusCode::FORBIDDEN, "admin_key_required", message)),
    }
}

async fn identify(governance: &Governance, call: &Call, request: &Parts) -> Result<(), ApiError> {
    let credentials = request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let credentials = credentials.and_then(|value| value.split_once(' '));
    let secret = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let secret = secret.map(|(_, secret)| secret.trim()).unwrap_or_default();

    if governance.recorder.is_own_token(secret) {
        call.identify(COMMAND_LINE.to_owned(), KeySettings { admin: true, ..KeySettings::default() });
        return Ok(());
    }
    let timeout = if governance.recorder.check().is_ok() { LOOKUP_TIMEOUT } else { BRIEF_LOOKUP_TIMEOUT };
    let found = tokio::time::timeout(timeout, look_up(governance, secret)).await;
    match found.unwrap_or_else(|_| Err(pavio_ledger::Error::no_answer()))? {
        Holder::Of(key) => check_key(call, *key),
        Holder::NoKeysExist => browser::check(&request.headers, governance.policy.allow_anonymous),
        Holder::Unknown => {
            let fault = if secret.is_empty() {
                "this server needs a key"
            } else {
                "this server does not know the key"
            };
            let message =
                format!("{fault}; send one from `pavio keys create` as `Authorization: Bearer KEY`");
            Err(unauthorized("invalid_api_key", message))
        }
    }
}

/// Who holds a secret.
enum Holder {
    Of(Box<Key>),
    Unknown,
    NoKeysExist,
}

async fn look_up(governance: &Governance, secret: &str) -> Result<Holder, pavio_ledger::Error> {
    if let Some(key) = governance.ledger.find_key(secret).await? {
        return Ok(Holder::Of(Box::new(key)));
    }
    if !governance.has_keys.load(Ordering::Relaxed) && !governance.ledger.has_keys().await? {
        return Ok(Holder::NoKeysExist);
    }
    governance.has_keys.store(true, Ordering::Relaxed);
    Ok(Holder::Unknown)
}

fn check_key(call: &Call, key: Key) -> Result<(), ApiError> {
    let (is_revoked, is_expired) = (key.revoked.is_some(), key.is_expired());
    call.identify(key.name, key.settings);
    match (is_revoked, is_expired) {
        (true, _) => Err(unauthorized("key_revoked", "this key was revoked; ask the operator for another")),
        (_, true) => Err(unauthorized("key_expired", "this key has expired; ask the operator to extend it")),
        _ => Ok(()),
    }
}

fn unauthorized(code: &'static str, message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, code, message)
}

impl Call {
    /// Prices the request, and returns once the ledger has it as running. If its key has a budget, that reserves the most
    /// that it can cost, and the answer is the most tokens that a choice may generate. `max_tokens` has an entry for each
    /// choice.
    pub async fn reserve(
        &self,
        model: &str,
        input_tokens: u64,
        max_tokens: Vec<u64>,
        may_shorten: bool,
    ) -> Result<Option<u64>, ApiError> {
        let (currency, price) = (&self.0.app.governance.policy.prices.currency, self.0.app.price(model));
        self.with(|notes| notes.price = price);
        let quote = match (self.key().budget, price) {
            (None, _) => None,
            (Some(_), Some(price)) => {
                let (key, currency) = (self.scope().to_owned(), currency.clone());
                Some(Quote { key, price, currency, input_tokens, max_tokens, may_shorten })
            }
            (Some(_), None) => {
                let message = format!(
                    "this key has a budget, but `{model}` has no price to charge it; restart the server with --price"
                );
                return Err(ApiError::new(StatusCode::FORBIDDEN, "price_not_set", message));
            }
        };
        let Some(admission) = self.note_running(quote) else { return Ok(None) };
        admission.await?.map_err(|shortfall| over_budget(shortfall, currency))
    }

    /// For a request that is slow to reach [`Call::reserve`], or never does.
    pub(super) fn note_lingering(&self) {
        if self.with(|notes| !notes.is_admitted) {
            drop(self.note_running(None));
        }
    }

    /// Queues the record to write if this server dies. `None` if the real one is queued already.
    fn note_running(&self, quote: Option<Quote>) -> Option<Pending<Result<Option<u64>, Shortfall>>> {
        let governance = &self.0.app.governance;
        self.with(|notes| {
            let mut entry = Entry::request(self.id().to_owned(), notes.record.clone());
            (entry.key, entry.run) = (self.0.key_name(), notes.run.clone());
            // Before the answer, since the client may leave while it waits.
            entry.is_admitted = std::mem::replace(&mut notes.is_admitted, true);
            governance.erasures.since(&self.0.epoch, &notes.subjects, |covers| {
                if !covers(self.0.time) {
                    entry.subjects = notes.subjects.clone();
                }
                Some(governance.recorder.admit(entry, quote))
            })
        })
    }
}

fn over_budget(shortfall: Shortfall, currency: &str) -> ApiError {
    match shortfall {
        Shortfall::Spent { left, max_tokens: 0 } => ApiError::insufficient_quota(format!(
            "this key's budget has {left} {currency} left, which does not pay for this request; ask the operator to \
             raise it"
        )),
        Shortfall::Spent { left, max_tokens } => ApiError::insufficient_quota(format!(
            "this key's budget has {left} {currency} left, which pays for a reply of {max_tokens} tokens; ask for no \
             more, or set no limit"
        )),
        Shortfall::Reserved => ApiError::retry_later(
            "budget_reserved",
            1,
            "running requests have reserved what is left of this key's budget; try again when they end",
        ),
        Shortfall::Currency(own) => {
            let message = format!(
                "this key's budget is in {own}, but the prices are in {currency}; restart the server with \
                 --currency {own}, or make a new key"
            );
            ApiError::new(StatusCode::FORBIDDEN, "currency_mismatch", message)
        }
    }
}
