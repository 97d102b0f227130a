//! Admits a priced request against its key's budget, and notes it as running.

use axum::http::StatusCode;
use pavio_api::Price;
use pavio_ledger::{Entry, FirstChoice, Pending, Quote, RequestRecord, Shortfall};

use super::Call;
use crate::error::ApiError;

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
        let app = &self.0.app;
        let (currency, price) = (&app.governance.policy.prices.currency, app.price(model));
        self.with(|notes| notes.price = price);
        let quote = match (self.key().budget, price) {
            (None, _) => None,
            (Some(_), Some(price)) => {
                let (key, currency) = (self.scope().to_owned(), currency.clone());
                Some(Quote {
                    key,
                    price,
                    currency,
                    input_tokens,
                    max_tokens,
                    may_shorten,
                    is_background: self.is_background(),
                })
            }
            (Some(_), None) => {
                let message = format!(
                    "this key has a budget, but `{model}` has no price to charge it; restart the server with --price"
                );
                return Err(ApiError::new(StatusCode::FORBIDDEN, "price_not_set", message));
            }
        };
        // Before the request is noted, so that a record of it says where it went even if this server dies.
        let destination =
            app.upstreams.find(model).map_or(RequestRecord::LOCAL.into(), |it| it.upstream.name.clone());
        self.note(|record| record.destination = Some(destination));
        let Some(admission) = self.note_running(quote) else { return Ok(None) };
        let granted = admission.await.map_err(ApiError::from);
        let granted =
            granted.and_then(|granted| granted.map_err(|shortfall| over_budget(shortfall, currency)));
        granted.inspect_err(|_| self.note(|record| record.destination = None))
    }

    /// What the request would have cost at this price is what it saves, if it stays on this machine.
    pub fn note_former_price(&self, price: Option<Price>) {
        self.with(|notes| notes.former_price = price);
    }

    /// Moves what the record says of a failed attempt aside, for the next one.
    pub fn note_first_choice_failed(&self, model: &str, error: &ApiError) {
        self.with(|notes| {
            let record = &mut notes.record;
            let (model, destination) = (model.to_owned(), record.destination.take());
            record.first_choice =
                Some(FirstChoice { model, destination, error: error.code.to_owned(), tokens: record.tokens });
            (record.tokens, record.is_estimated, record.fingerprints) = Default::default();
            record.parameters.clear();
            notes.output = None;
        });
    }

    /// For a request that is slow to reach [`Call::reserve`], or never does.
    pub fn note_lingering(&self) {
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
