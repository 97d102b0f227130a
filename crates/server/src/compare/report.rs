//! Sums up a comparison. docs/compare.md describes each figure.

use pavio_api::Price;
use pavio_ledger::Tokens;
use serde::Serialize;
use serde_json::{Value, json};

use super::Options;
use super::interval::Interval;
use super::sample::Conversations;
use super::score::Scores;
use super::trial::{Outcome, Pair};
use crate::app::App;
use crate::governance::Call;
use crate::recorded::Skipped;
use crate::routing::fraction;
use crate::upstream::estimate_tokens;

const NUM_WORST: usize = 20;
const NUM_BINS: usize = 10;
const HOURS_A_MONTH: f64 = 720.0;
/// What a cost is given for, where the traffic is unknown.
const UNIT_REQUESTS: f64 = 1000.0;

type Measure = (&'static str, &'static str, fn(&Scores) -> Option<f64>);

const MEASURES: [Measure; 7] = [
    ("agreement", "Agreement", |it| Some(f64::from(it.agrees()))),
    ("same_tool", "Same tool", |it| it.same_tool),
    ("same_arguments", "Same arguments", |it| it.same_arguments),
    ("valid", "Valid against the schema", |it| it.valid),
    ("same_fields", "Same fields", |it| it.same_fields),
    ("closeness", "Closeness of free text", |it| it.closeness),
    ("judge", "Judge's preference (50% is even)", |it| Some(it.judged?.mean())),
];

#[derive(Default)]
pub struct Tally {
    outcomes: Vec<Outcome>,
    worst: Vec<Pair>,
    pub skipped: Skipped,
    /// Whether requests past the limit were left out.
    pub has_more: bool,
}

#[derive(Serialize)]
struct Measured {
    name: &'static str,
    label: &'static str,
    #[serde(flatten)]
    interval: Interval,
}

impl Tally {
    pub fn num_requests(&self) -> usize {
        self.outcomes.len()
    }

    pub fn add(&mut self, mut outcome: Outcome) {
        self.worst.extend(outcome.pair.take());
        self.worst.sort_by(|a, b| a.score.total_cmp(&b.score));
        self.worst.truncate(NUM_WORST);
        self.outcomes.push(outcome);
    }

    /// `monthly_requests` is the reference's traffic, if the caller may know it and there is any.
    pub fn report(
        mut self,
        app: &App,
        call: &Call,
        options: &Options,
        monthly_requests: Option<f64>,
    ) -> Value {
        self.worst.retain(|Pair { about: (subjects, time), .. }| !call.is_erased(subjects, *time));
        let scores = || self.outcomes.iter().map(|outcome| &outcome.scores);
        let conversations = Conversations::of(self.outcomes.iter().map(|outcome| &outcome.turn));
        let measures = Vec::from_iter(MEASURES.into_iter().filter_map(|(name, label, score)| {
            let scored = self.outcomes.iter().filter_map(|it| Some((it.turn.digest, score(&it.scores)?)));
            let interval = conversations.interval(&Vec::from_iter(scored))?;
            Some(Measured { name, label, interval })
        }));
        let (verdict, mut summary) = verdict(measures.first().map(|it| it.interval), options);
        if options.judge.is_none() && scores().any(|it| it.is_free_text() && it.same_words == Some(false)) {
            summary += " Free texts agree only word for word, unless a judge reads them.";
        }
        let latency = |side: usize| {
            Interval::of_median(
                self.outcomes.iter().filter_map(|it| Some(it.elapsed_ms[side]? as f64)).collect(),
            )
        };
        let mut histogram = [0; NUM_BINS];
        for closeness in scores().filter_map(|it| it.closeness) {
            histogram[((closeness * NUM_BINS as f64) as usize).min(NUM_BINS - 1)] += 1;
        }
        let free_texts = || scores().filter(|it| it.is_free_text());
        let judge = options.judge.as_ref().map(|model| {
            json!({
                "model": model,
                "inconsistent": free_texts().filter(|it| it.judged.is_some_and(|it| !it.is_consistent())).count(),
                "unjudged": free_texts().filter(|it| it.judged.is_none()).count(),
            })
        });
        json!({
            "from": options.from,
            "to": options.to,
            "time": pavio_ledger::Timestamp::now(),
            "requests": self.outcomes.len(),
            "failed": self.outcomes.iter().filter(|outcome| outcome.has_failed).count(),
            "skipped": self.skipped,
            "has_more": self.has_more,
            "verdict": verdict,
            "summary": summary,
            "goal": fraction(options.goal),
            "measures": measures,
            "closeness_histogram": histogram,
            "judge": judge,
            "latency_ms": {"from": latency(0), "to": latency(1)},
            "cost": self.cost(app, options, monthly_requests),
            "worst": self.worst,
        })
    }

    fn cost(&self, app: &App, options: &Options, monthly_requests: Option<f64>) -> Value {
        let num_requests = monthly_requests.unwrap_or(UNIT_REQUESTS);
        let priced = |model: Option<&str>, tokens: fn(&Outcome) -> Option<Tokens>| {
            let price: Price = app.price(model?)?;
            let cost = |outcome| f64::try_from(tokens(outcome).map(|it| it.cost_at(price))?).ok();
            Some(
                Interval::of_mean(&Vec::from_iter(self.outcomes.iter().filter_map(cost)))?
                    .times(num_requests),
            )
        };
        // A file has no counts, so the candidate's stands in for the prompt's.
        let reference_tokens = |outcome: &Outcome| {
            let estimate = |own: Tokens| Tokens { output: estimate_tokens(outcome.reference_bytes), ..own };
            outcome.tokens[0].or(outcome.tokens[1].map(estimate))
        };
        let gpu = options.gpu_price.filter(|_| monthly_requests.is_some()).and_then(|price| {
            let value = f64::try_from(price).ok()? * HOURS_A_MONTH;
            Some(Interval { value, low: value, high: value, count: self.outcomes.len() })
        });
        json!({
            "per": if monthly_requests.is_some() { "month" } else { "1,000 requests" },
            "requests": num_requests.round(),
            "currency": app.governance.policy.prices.currency,
            "from": priced(options.from.as_deref(), reference_tokens),
            "to": gpu.or_else(|| priced(Some(&options.to), |outcome| outcome.tokens[1])),
        })
    }
}

/// Its name, and a sentence.
fn verdict(agreement: Option<Interval>, options: &Options) -> (&'static str, String) {
    let Some(Interval { value, low, high, count }) = agreement else {
        return (
            "nothing",
            "No request could be compared: that takes a whole answer, logged in full and not erased.".into(),
        );
    };
    let (goal, percent) = (options.goal.normalize(), |share: f64| format!("{:.0}%", 100.0 * share));
    let (name, opening, ending) = match fraction(goal) {
        goal if low >= goal => ("ready", "Ready", "which is above"),
        goal if high < goal => ("not_ready", "Not ready", "which is below"),
        _ => ("undecided", "Undecided", "so it takes more conversations to tell whether it reaches"),
    };
    let sentence = format!(
        "{opening}: {} agrees with {} on {} of {count} requests ({} to {}), {ending} the goal of {goal}%.",
        options.to,
        options.from.as_deref().unwrap_or("the file"),
        percent(value),
        percent(low),
        percent(high),
    );
    (name, sentence)
}
