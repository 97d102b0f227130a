//! Splits a route's requests by shares, so that a person or a conversation stays with one model. Every replica comes to
//! the same choice without asking another.

use pavio_ledger::{Decimal, Share};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::app::App;
use crate::body::Body;
use crate::dialects::responses;
use crate::error::ApiError;
use crate::governance::Call;
use crate::upstream::Wire;

/// A hash of the route's alias, and of what its request has in common with those that should go the same way.
#[derive(Clone, Default)]
pub struct Affinity(Sha256);

impl Affinity {
    /// By the subject, or else the agent's run, or else the conversation's first question.
    pub async fn of(app: &App, call: &Call, alias: &str, body: &Body, wire: Wire) -> Result<Self, ApiError> {
        // Reading its earlier turns also gives it their subjects.
        let origin = match wire == Wire::Responses && call.affiliation().is_none() {
            true => Some(responses::origin(app, call, body).await?),
            false => None,
        };
        let opening = || match origin.as_ref().or(body.get("messages")) {
            Some(turns) => first_question(turns),
            None => body.fields()["prompt"].to_string(),
        };
        Ok(Self::new(alias, &call.affiliation().unwrap_or_else(opening)))
    }

    pub fn new(purpose: &str, group: &str) -> Self {
        Self(Sha256::new().chain_update(purpose).chain_update([0]).chain_update(group).chain_update([0]))
    }

    /// Evenly between 0 and 1, and never either.
    pub fn draw(&self, label: &str) -> f64 {
        let digest = self.0.clone().chain_update(label).finalize();
        let bits = u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]);
        (f64::from(bits) + 0.5) / 2_f64.powi(32)
    }

    /// Weighted rendezvous hashing: when a model's share grows at the others' cost, all that it had stay with it.
    pub fn pick<'a>(&self, shares: &[&'a Share]) -> Option<&'a str> {
        let wait = |share: &Share| -self.draw(&share.model).ln() / fraction(share.percent);
        let open = shares.iter().filter(|share| !share.percent.is_zero());
        open.min_by(|a, b| wait(a).total_cmp(&wait(b))).map(|share| share.model.as_str())
    }

    pub fn is_within(&self, shadow: &Share) -> bool {
        self.draw("\0shadow") < fraction(shadow.percent)
    }
}

pub fn fraction(percent: Decimal) -> f64 {
    f64::try_from(percent).unwrap_or_default() / 100.0
}

/// Only its text, as clients move their marks for caching from turn to turn.
fn first_question(turns: &Value) -> String {
    let first = turns.as_array().into_iter().flatten().find(|turn| turn["role"] == "user");
    let content = first.map_or(&Value::Null, |turn| &turn["content"]);
    let parts = content.as_array().into_iter().flatten().map(|part| &part["text"]);
    parts.chain([content]).filter_map(Value::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_hold_and_a_growing_one_loses_nobody() {
        let picks = |percents: [(&str, u32); 3]| {
            let shares =
                percents.map(|(model, percent)| Share { model: model.into(), percent: percent.into() });
            let pick = |person| {
                Affinity::new("gpt", &format!("{person}")).pick(&shares.each_ref()).unwrap().to_owned()
            };
            Vec::from_iter((0..10_000).map(pick))
        };
        let count = |picks: &[String], model: &str| picks.iter().filter(|it| *it == model).count();
        let (before, after) = (
            picks([("own", 10), ("hosted", 90), ("off", 0)]),
            picks([("off", 0), ("hosted", 50), ("own", 50)]),
        );
        // Within four standard deviations of the binomial.
        assert!(count(&before, "own").abs_diff(1000) < 120 && count(&after, "own").abs_diff(5000) < 200);
        assert_eq!(count(&before, "off") + count(&after, "off"), 0);
        assert!(before.iter().zip(&after).all(|(before, after)| before != "own" || after == "own"));
    }
}
