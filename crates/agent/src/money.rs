//! Prices, and a cap that several runs share.

use std::pin::pin;
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::Error;

const MILLION: Decimal = Decimal::from_parts(1_000_000, 0, 0, false, 0);

/// What a model costs per million tokens. It parses from `"INPUT,OUTPUT"`, such as `"0.10,0.40"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Price {
    input: Decimal,
    output: Decimal,
}

impl Price {
    /// # Errors
    /// If either amount is negative.
    pub fn new(input: Decimal, output: Decimal) -> Result<Self, Error> {
        if input < Decimal::ZERO || output < Decimal::ZERO {
            return Err(Error::Invalid("a price cannot be negative".into()));
        }
        Ok(Self { input, output })
    }

    /// The exact cost of one request.
    pub fn cost(&self, input_tokens: u64, output_tokens: u64) -> Decimal {
        let input = self.input.saturating_mul(input_tokens.into());
        (input.saturating_add(self.output.saturating_mul(output_tokens.into())) / MILLION).normalize()
    }

    /// How many output tokens `money` pays for, once the input is paid.
    pub(crate) fn output_within(&self, money: Decimal, input_tokens: u64) -> u64 {
        let left = money.saturating_sub(self.cost(input_tokens, 0));
        if left < Decimal::ZERO {
            return 0;
        }
        let tokens = left.saturating_mul(MILLION).checked_div(self.output);
        tokens.and_then(|tokens| tokens.floor().to_u64()).unwrap_or(u64::MAX)
    }
}

impl FromStr for Price {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let amount = |text: &str| Decimal::from_str_exact(text.trim()).ok();
        let amounts = text.split_once(',').and_then(|(input, output)| amount(input).zip(amount(output)));
        let (input, output) = amounts.ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a price: write INPUT,OUTPUT with decimal points, as in 0.10,0.40"
            ))
        })?;
        Self::new(input, output)
    }
}

/// A cap on what many runs spend together. Clones share it.
///
/// A request reserves the most that it can cost and then settles for what it did cost, so concurrent runs cannot
/// overspend. One that lacks money only because of others' reservations waits for them.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    funds: Mutex<Funds>,
    released: Notify,
}

#[derive(Debug)]
struct Funds {
    left: Decimal,
    reserved: Decimal,
}

impl Budget {
    /// A budget with `amount` to spend.
    pub fn new(amount: Decimal) -> Self {
        let funds = Mutex::new(Funds { left: amount, reserved: Decimal::ZERO });
        Self(Arc::new(Shared { funds, released: Notify::new() }))
    }

    /// What has not been spent.
    pub fn left(&self) -> Decimal {
        self.funds().left
    }

    /// Counts money that was spent elsewhere, as by an earlier process.
    pub fn charge(&self, cost: Decimal) {
        let mut funds = self.funds();
        funds.left = funds.left.saturating_sub(cost);
    }

    /// Reserves `wanted`, or all that is left if that is less.
    pub(crate) async fn reserve(&self, wanted: Decimal) -> Reservation<'_> {
        loop {
            let mut released = pin!(self.0.released.notified());
            released.as_mut().enable();
            {
                let mut funds = self.funds();
                let free = funds.left.saturating_sub(funds.reserved).max(Decimal::ZERO);
                if free >= wanted || funds.reserved.is_zero() {
                    let amount = wanted.min(free);
                    funds.reserved += amount;
                    return Reservation { budget: self, amount, cost: Decimal::ZERO };
                }
            }
            released.await;
        }
    }

    fn funds(&self) -> MutexGuard<'_, Funds> {
        self.0.funds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Reservation<'a> {
    budget: &'a Budget,
    pub amount: Decimal,
    /// Charged when the reservation ends, even if that is because its run was dropped.
    pub cost: Decimal,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.charge(self.cost);
        self.budget.funds().reserved -= self.amount;
        self.budget.0.released.notify_waiters();
    }
}
