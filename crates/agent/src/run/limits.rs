//! The hard limits, and how much of them one request may use.

use std::time::Duration;

use pavio_api::ChatRequest;
use pavio_client::Reply;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::Run;
use super::step::Spend;
use crate::{Outcome, Price};

/// What a server's template may add to describe tools, beyond the request's own bytes.
const TOOL_PREAMBLE_TOKENS: u64 = 256;
/// For estimates. English has about four, and Portuguese and JSON about three.
const BYTES_PER_TOKEN: u64 = 3;

/// The hard limits of one run. Start from `Limits::default()` and change what you need.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// Replies that choose a tool or give the answer: 8.
    pub max_turns: u32,
    /// Input and output tokens of all requests together: 250,000.
    pub max_tokens: u64,
    /// Output tokens of one request: 4,096. It shrinks to what the token and cost limits leave.
    pub max_reply_tokens: u64,
    /// In the prices' currency: 0.50. Any other amount [requires prices](crate::Builder::require_prices).
    pub max_cost: Decimal,
    /// From each start or resumption, less any wait for approval: 10 minutes.
    pub max_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_turns: 8,
            max_tokens: 250_000,
            max_reply_tokens: 4096,
            max_cost: Decimal::new(50, 2),
            max_time: Duration::from_secs(600),
        }
    }
}

/// What one request may use.
#[derive(Debug)]
pub(crate) struct Allowance {
    model: String,
    price: Option<Price>,
    input_bytes: u64,
    max_input_tokens: u64,
    pub max_output_tokens: u64,
    /// The limit that set `max_output_tokens`.
    pub bound_by: Outcome,
}

impl Run {
    /// No token is shorter than a byte, so the request's size bounds its input without a tokenizer.
    /// `room` is the most output that the server may accept.
    pub(crate) fn allowance(&self, request: &ChatRequest, room: u64) -> Result<Allowance, (Outcome, String)> {
        let limits = &self.settings.limits;
        let input_bytes = serde_json::to_vec(request).map_or(u64::MAX, |body| body.len() as u64);
        let preamble = if request.tools.is_empty() { 0 } else { TOOL_PREAMBLE_TOKENS };
        let max_input_tokens = input_bytes.saturating_add(preamble);

        let used = self.spends.iter().flat_map(|spend| [spend.input_tokens, spend.output_tokens]);
        let tokens_left = limits.max_tokens.saturating_sub(used.fold(0, u64::saturating_add));
        if tokens_left <= max_input_tokens {
            let reason = format!(
                "the next request may take {max_input_tokens} tokens, and {tokens_left} of {} are left",
                limits.max_tokens
            );
            return Err((Outcome::MaxTokens, reason));
        }
        let allowance = Allowance {
            model: request.model.clone(),
            price: self.settings.prices.get(&request.model).copied(),
            input_bytes,
            max_input_tokens,
            max_output_tokens: limits.max_reply_tokens.min(tokens_left - max_input_tokens).min(room),
            bound_by: Outcome::MaxTokens,
        };
        allowance.within(limits.max_cost.saturating_sub(self.cost()), "the run's limit")
    }

    /// The most that the run has cost: its record's cost, and the worst case of a request that awaits its reply.
    pub fn committed_cost(&self) -> Decimal {
        self.cost().saturating_add(self.in_flight().and_then(|spend| spend.cost).unwrap_or_default())
    }

    pub(crate) fn cost(&self) -> Decimal {
        self.spends
            .iter()
            .filter_map(|spend| spend.cost)
            .fold(Decimal::ZERO, Decimal::saturating_add)
            .normalize()
    }
}

impl Allowance {
    /// Shrinks the output to what `money` pays for. `source` names where the money comes from.
    pub fn within(mut self, money: Decimal, source: &str) -> Result<Self, (Outcome, String)> {
        let Some(price) = self.price else { return Ok(self) };
        let affordable = price.output_within(money, self.max_input_tokens).unwrap_or(0);
        if affordable == 0 {
            let (needed, money) =
                (price.cost(self.max_input_tokens, 1), money.max(Decimal::ZERO).normalize());
            return Err((
                Outcome::MaxCost,
                format!("the next request may cost {needed}, and {source} leaves {money}"),
            ));
        }
        if affordable < self.max_output_tokens {
            (self.max_output_tokens, self.bound_by) = (affordable, Outcome::MaxCost);
        }
        Ok(self)
    }

    pub fn max_cost(&self) -> Decimal {
        self.price.unwrap_or_default().cost(self.max_input_tokens, self.max_output_tokens)
    }

    /// What a lost reply is charged: the server may have done all of the work.
    pub fn worst_case(&self) -> Spend {
        Spend {
            model: self.model.clone(),
            input_tokens: self.max_input_tokens,
            output_tokens: self.max_output_tokens,
            cached_tokens: 0,
            estimated: true,
            cost: self.price.map(|_| self.max_cost()),
        }
    }

    /// What `reply` cost, at the price of the model that was asked for. Counts that it lacks are estimated.
    pub fn spend(&self, reply: &Reply) -> Spend {
        let usage = reply.usage.unwrap_or_default();
        let lacks_input = usage.prompt_tokens == 0;
        let lacks_output = reply.output_tokens() == 0 && (lacks_input || reply.bytes() > 0);
        let estimate = |bytes: u64| bytes.div_ceil(BYTES_PER_TOKEN).max(1);
        let input_tokens = if lacks_input { estimate(self.input_bytes) } else { usage.prompt_tokens };
        let output_tokens = match (lacks_output, reply.is_cut()) {
            (false, _) => reply.output_tokens(),
            (true, true) => self.max_output_tokens,
            (true, false) => estimate(reply.bytes() as u64).min(self.max_output_tokens),
        };
        Spend {
            model: self.model.clone(),
            input_tokens,
            output_tokens,
            cached_tokens: usage.prompt_tokens_details.cached_tokens,
            estimated: lacks_input || lacks_output,
            cost: self.price.map(|price| price.cost(input_tokens, output_tokens)),
        }
    }
}
