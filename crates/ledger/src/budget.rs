//! Reserving the most that a request can cost, and settling for what it did cost.

use jiff::Timestamp;
use pavio_api::Price;
use rust_decimal::Decimal;

use crate::BATCH_PREFIX;
use crate::Error;
use crate::database::Connection;
use crate::keys::{self, month};
use crate::money::stored_amount;
use crate::servers::alive_since;

/// What a request asks of its key's budget.
#[derive(Clone, Debug)]
pub struct Quote {
    pub key: String,
    pub price: Price,
    pub currency: String,
    pub input_tokens: u64,
    /// For each choice, the most tokens that it may generate.
    pub max_tokens: Vec<u64>,
    /// Whether the client left the length open, so that a shorter reply will do.
    pub may_shorten: bool,
    /// Whether it is a line of a batch. Those leave half of a budget to the key's other requests.
    pub is_background: bool,
}

impl Quote {
    /// What `money` allows it.
    fn within(&self, money: Decimal) -> Result<Grant, Shortfall> {
        let wanted = self.max_tokens.iter().copied().max().unwrap_or(0);
        let output_tokens = |limit: u64| self.max_tokens.iter().map(|&tokens| tokens.min(limit)).sum::<u64>();
        let max_tokens = match self.price.output_within(money, self.input_tokens) {
            None => return Err(Shortfall::Spent { left: money, max_tokens: 0 }),
            Some(affordable) if affordable >= output_tokens(wanted) => wanted,
            Some(affordable) => match affordable / self.max_tokens.len() as u64 {
                share if share > 0 && self.may_shorten => share,
                share => return Err(Shortfall::Spent { left: money, max_tokens: share }),
            },
        };
        Ok(Grant { max_tokens, amount: self.price.cost(self.input_tokens, output_tokens(max_tokens)) })
    }
}

/// Why nothing was reserved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// The budget does not pay for this, whatever else runs. It pays for `max_tokens` a choice.
    Spent { left: Decimal, max_tokens: u64 },
    /// It does, but for what running requests have reserved.
    Reserved,
    /// The key has spent in this other currency.
    Currency(String),
}

/// What a budget allows a request.
pub(crate) struct Grant {
    /// The most that any choice may generate.
    pub max_tokens: u64,
    /// To reserve, before the writers' lock is let go.
    pub amount: Decimal,
}

pub(crate) async fn grant(
    connection: &mut Connection,
    quote: &Quote,
) -> Result<Result<Grant, Shortfall>, Error> {
    let key = keys::by_name(&mut *connection, &quote.key).await?;
    let wanted = quote.max_tokens.iter().copied().max().unwrap_or(0);
    let Some(budget) = key.settings.budget else {
        return Ok(Ok(Grant { max_tokens: wanted, amount: Decimal::ZERO }));
    };
    if let Some(currency) = key.currency.filter(|currency| *currency != quote.currency) {
        return Ok(Err(Shortfall::Currency(currency)));
    }
    let left = (budget - key.spent).max(Decimal::ZERO).normalize();
    let alone = match quote.within(left) {
        Ok(grant) => grant,
        Err(shortfall) => return Ok(Err(shortfall)),
    };

    let select = sqlx::query_as(
        "SELECT amount, run FROM reservations JOIN servers ON servers.id = server
         WHERE key_name = $1 AND heartbeat >= $2",
    );
    let reservations: Vec<(String, Option<String>)> =
        select.bind(&quote.key).bind(alive_since()).fetch_all(connection).await?;
    let (mut held, mut held_by_batches) = (Decimal::ZERO, Decimal::ZERO);
    for (amount, run) in reservations {
        let amount = stored_amount(&amount)?;
        held += amount;
        held_by_batches +=
            if run.is_some_and(|run| run.starts_with(BATCH_PREFIX)) { amount } else { Decimal::ZERO };
    }
    let grant = match quote.is_background {
        // Its turn comes at the latest when nothing else runs.
        true if held.is_zero() => Some(quote.within(left / Decimal::TWO).unwrap_or(alone)),
        true => Some(alone).filter(|grant| held_by_batches + grant.amount <= left / Decimal::TWO),
        false => quote.within((left - held_by_batches).max(Decimal::ZERO)).ok(),
    };
    Ok(grant.filter(|grant| held + grant.amount <= left).ok_or(Shortfall::Reserved))
}

pub(crate) async fn charge(
    connection: &mut Connection,
    key: &str,
    cost: Decimal,
    currency: &str,
) -> Result<(), Error> {
    let select = sqlx::query_as("SELECT spent, month, month_spent FROM keys WHERE name = $1").bind(key);
    let row: Option<(String, String, String)> = select.fetch_optional(&mut *connection).await?;
    let Some((spent, stored_month, month_spent)) = row else { return Ok(()) };
    let this_month = month(Timestamp::now());
    let month_spent = if stored_month == this_month { stored_amount(&month_spent)? } else { Decimal::ZERO };
    sqlx::query(
        "UPDATE keys SET spent = $1, month = $2, month_spent = $3, currency = COALESCE(currency, $4)
         WHERE name = $5",
    )
    .bind((stored_amount(&spent)? + cost).normalize().to_string())
    .bind(this_month)
    .bind((month_spent + cost).normalize().to_string())
    .bind(currency)
    .bind(key)
    .execute(connection)
    .await?;
    Ok(())
}
