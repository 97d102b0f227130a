//! Prices and amounts, in exact decimals.

use std::str::FromStr;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use crate::Error;

pub(crate) const MILLION: Decimal = Decimal::from_parts(1_000_000, 0, 0, false, 0);
/// These two keep every product and sum far inside what a `Decimal` holds exactly.
const MAX_AMOUNT: i64 = 1_000_000_000_000;
const MAX_DECIMALS: u32 = 12;

/// Reads an amount of money as an operator writes it.
pub fn amount(text: &str) -> Result<Decimal, Error> {
    let invalid =
        |_| Error::Invalid(format!("`{text:.40}` is not an amount; write it with a point, as in 12.50"));
    check_amount(Decimal::from_str_exact(text.trim()).map_err(invalid)?)
}

pub(crate) fn check_amount(amount: Decimal) -> Result<Decimal, Error> {
    if amount < Decimal::ZERO || amount > MAX_AMOUNT.into() || amount.scale() > MAX_DECIMALS {
        let message =
            format!("an amount lies between 0 and {MAX_AMOUNT}, with at most {MAX_DECIMALS} decimals");
        return Err(Error::Invalid(message));
    }
    Ok(amount)
}

pub(crate) fn stored_amount(text: &str) -> Result<Decimal, Error> {
    text.parse().map_err(Error::damaged)
}

/// What a model costs per million tokens. It parses from `INPUT,OUTPUT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    pub input: Decimal,
    pub output: Decimal,
}

impl Price {
    pub fn cost(&self, input_tokens: u64, output_tokens: u64) -> Decimal {
        let input = self.input.saturating_mul(input_tokens.into());
        (input.saturating_add(self.output.saturating_mul(output_tokens.into())) / MILLION).normalize()
    }

    /// How many output tokens `money` pays for once the input is paid, or `None` if it does not pay for that.
    pub(crate) fn output_within(&self, money: Decimal, input_tokens: u64) -> Option<u64> {
        let left = money - self.cost(input_tokens, 0);
        let tokens = left.saturating_mul(MILLION).checked_div(self.output);
        (left >= Decimal::ZERO).then(|| tokens.and_then(|tokens| tokens.floor().to_u64()).unwrap_or(u64::MAX))
    }
}

impl FromStr for Price {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split(',').collect::<Vec<_>>()[..] {
            [input, output] => Ok(Self { input: amount(input)?, output: amount(output)? }),
            _ => Err(Error::Invalid(format!(
                "`{text:.40}` is not a price; write INPUT,OUTPUT with decimal points, as in 0.10,0.40"
            ))),
        }
    }
}
