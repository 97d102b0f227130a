//! What tokens cost.

use std::fmt;
use std::str::FromStr;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde::{Deserialize, Serialize};

const MILLION: Decimal = Decimal::from_parts(1_000_000, 0, 0, false, 0);

/// What a model costs per million tokens. It parses from `"INPUT,OUTPUT"`, such as `"0.10,0.40"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Price {
    input: Decimal,
    output: Decimal,
}

/// Why something is not a [`Price`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidPrice(String);

impl fmt::Display for InvalidPrice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for InvalidPrice {}

impl Price {
    /// # Errors
    /// If either amount is negative.
    pub fn new(input: Decimal, output: Decimal) -> Result<Self, InvalidPrice> {
        if input < Decimal::ZERO || output < Decimal::ZERO {
            return Err(InvalidPrice("a price cannot be negative".into()));
        }
        Ok(Self { input, output })
    }

    /// Per million tokens of input.
    pub fn input(&self) -> Decimal {
        self.input
    }

    /// Per million tokens of output.
    pub fn output(&self) -> Decimal {
        self.output
    }

    /// The exact cost of one request.
    pub fn cost(&self, input_tokens: u64, output_tokens: u64) -> Decimal {
        let input = self.input.saturating_mul(input_tokens.into());
        let output = self.output.saturating_mul(output_tokens.into());
        (input.saturating_add(output) / MILLION).normalize()
    }

    /// How many output tokens `money` pays for once the input is paid, or `None` if it does not pay for that.
    pub fn output_within(&self, money: Decimal, input_tokens: u64) -> Option<u64> {
        let left = money.saturating_sub(self.cost(input_tokens, 0));
        if left < Decimal::ZERO {
            return None;
        }
        let tokens = left.saturating_mul(MILLION).checked_div(self.output);
        Some(tokens.and_then(|tokens| tokens.floor().to_u64()).unwrap_or(u64::MAX))
    }
}

impl FromStr for Price {
    type Err = InvalidPrice;

    fn from_str(text: &str) -> Result<Self, InvalidPrice> {
        let amount = |text: &str| Decimal::from_str_exact(text.trim()).ok();
        match text.split_once(',').map(|(input, output)| (amount(input), amount(output))) {
            Some((Some(input), Some(output))) => Self::new(input, output),
            _ => Err(InvalidPrice(format!(
                "`{text:.40}` is not a price; write INPUT,OUTPUT with decimal points, as in 0.10,0.40"
            ))),
        }
    }
}
