//! A comparison's report, as text and as a page.

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use pavio_client::text::excerpt;
use pavio_server::Skipped;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::output::table;

/// The page shows all that the report has.
const NUM_SHOWN_PAIRS: usize = 3;
const EXCERPT_CHARS: usize = 100;

#[derive(Deserialize)]
pub struct View {
    from: Option<String>,
    to: String,
    failed: usize,
    skipped: Skipped,
    has_more: bool,
    verdict: String,
    summary: String,
    goal: f64,
    measures: Vec<Measure>,
    closeness_histogram: Vec<usize>,
    judge: Option<Judge>,
    latency_ms: Sides,
    cost: Cost,
    worst: Vec<Pair>,
}

#[derive(Clone, Copy, Deserialize)]
struct Interval {
    value: f64,
    low: f64,
    high: f64,
    count: usize,
}

#[derive(Deserialize)]
struct Measure {
    label: String,
    #[serde(flatten)]
    interval: Interval,
}

#[derive(Deserialize)]
struct Judge {
    inconsistent: usize,
    unjudged: usize,
}

#[derive(Deserialize)]
struct Sides {
    from: Option<Interval>,
    to: Option<Interval>,
}

#[derive(Deserialize)]
struct Cost {
    per: String,
    requests: f64,
    currency: String,
    #[serde(flatten)]
    sides: Sides,
}

#[derive(Deserialize, Serialize)]
struct Pair {
    id: String,
    question: String,
    from: String,
    to: String,
}

/// A line of a plot. The three places are in percent of its width.
#[derive(Serialize)]
struct Row {
    label: String,
    value: String,
    range: String,
    count: usize,
    places: Option<[f64; 3]>,
}

impl Row {
    fn new(label: &str, interval: Option<Interval>, top: f64, format: impl Fn(f64) -> String) -> Self {
        let Some(Interval { value, low, high, count }) = interval else {
            return Self {
                label: label.into(),
                value: "unknown".into(),
                range: String::new(),
                count: 0,
                places: None,
            };
        };
        let places = Some([low, value, high].map(|amount| (1000.0 * amount / top).round() / 10.0));
        Self {
            label: label.into(),
            value: format(value),
            range: format!("{} to {}", format(low), format(high)),
            count,
            places,
        }
    }
}

impl View {
    fn reference(&self) -> &str {
        self.from.as_deref().unwrap_or("the file")
    }

    /// Each with its title.
    fn plots(&self) -> [(String, Vec<Row>); 3] {
        let sides = |Sides { from, to }: &Sides, format: &dyn Fn(f64) -> String| {
            let top = from.iter().chain(to).map(|it| it.high).fold(f64::MIN_POSITIVE, f64::max);
            vec![Row::new(self.reference(), *from, top, format), Row::new(&self.to, *to, top, format)]
        };
        let share = |it: &Measure| {
            Row::new(&it.label, Some(it.interval), 1.0, |share| format!("{:.0}%", 100.0 * share))
        };
        let Cost { per, requests, currency, sides: costs } = &self.cost;
        let traffic = if per == "month" { format!(", at {requests} requests") } else { String::new() };
        let money = |amount: f64| format!("{amount:.*} {currency}", if amount < 1.0 { 4 } else { 2 });
        [
            ("Agreement".into(), self.measures.iter().map(share).collect()),
            ("Median latency".into(), sides(&self.latency_ms, &|ms| format!("{ms:.0} ms"))),
            (format!("Cost per {per}{traffic}"), sides(costs, &money)),
        ]
    }

    fn notes(&self) -> Vec<String> {
        let (skipped, judge) = (self.skipped.describe(), self.judge.as_ref());
        let (inconsistent, unjudged) = judge.map_or((0, 0), |it| (it.inconsistent, it.unjudged));
        let is_unpriced =
            !self.measures.is_empty() && (self.cost.sides.from.is_none() || self.cost.sides.to.is_none());
        let notes = [
            (!skipped.is_empty(), format!("Counted apart, and not compared: {}.", skipped.join(", "))),
            (self.failed > 0, format!("{} refused {}, which count as disagreements.", self.to, self.failed)),
            (self.has_more, "There are more requests than --limit took.".into()),
            (inconsistent > 0, format!("The judge changed its mind with the order on {inconsistent}.")),
            (unjudged > 0, format!("The judge gave no verdict on {unjudged}, or might not be shown them.")),
            (is_unpriced, "A cost takes a --price on the server, or for the local side --gpu-price.".into()),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note).collect()
    }

    pub fn text(&self) -> String {
        let mut rows = vec![["", "", "95% interval", "requests"].map(String::from).into()];
        for (index, (title, plot)) in self.plots().into_iter().enumerate() {
            rows.extend((index > 0).then(|| vec![title, String::new(), String::new(), String::new()]));
            let indent = if index > 0 { "  " } else { "" };
            let count = |row: &Row| if row.count > 0 { row.count.to_string() } else { String::new() };
            rows.extend(plot.iter().map(|it| {
                vec![format!("{indent}{}", it.label), it.value.clone(), it.range.clone(), count(it)]
            }));
        }
        let mut parts = Vec::from_iter((!self.measures.is_empty()).then(|| table(rows, 1..4)));
        for Pair { id, question, from, to } in self.worst.iter().take(NUM_SHOWN_PAIRS) {
            let sides = [("asked", question), (self.reference(), from), (&self.to, to)];
            let sides = sides.map(|(who, text)| vec![format!("  {who}:"), excerpt(text, EXCERPT_CHARS)]);
            parts.push(format!("{id}\n{}", table(sides.into(), 0..0)));
        }
        parts.push(self.notes().iter().chain([&self.summary]).map(|line| format!("{line}\n")).collect());
        parts.join("\n")
    }

    pub fn html(&self) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        let context = json!({
            "reference": self.reference(),
            "to": self.to,
            "verdict": self.verdict,
            "summary": self.summary,
            "goal": 100.0 * self.goal,
            "notes": self.notes(),
            "plots": self.plots(),
            "histogram": self.closeness_histogram,
            "tallest": self.closeness_histogram.iter().max(),
            "worst": self.worst,
        });
        Ok(environment.render_str(include_str!("report.html"), Serde(context))?)
    }
}
