//! Measures how far a local model agrees with another, on requests that the other has answered.
//!
//! | module | job |
//! |---|---|
//! | `case` | the requests, with the answers that they got |
//! | `score` | how far two answers agree |
//! | `trial` | one request, put to the candidate and the judge |
//! | `interval`, `report` | the sums |

mod case;
mod interval;
mod report;
mod sample;
mod score;
mod trial;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use pavio_ledger::{Day, Decimal, Entry, Filter, Order, Timestamp, UsageFilter};
use serde::Deserialize;
use serde_json::{Value, json};

use self::case::{Case, Line};
pub use self::interval::Interval;
use self::report::Tally;
pub use self::score::canonical;
use self::trial::Trial;
use crate::adapters;
use crate::app::App;
use crate::body::within;
use crate::error::ApiError;
use crate::governance::Call;
use crate::limits::MAX_COMPARED_REQUESTS;
use crate::recorded::{Confined, Selection, Skipped};

/// Enough to keep an engine busy, and few enough that latency still says something.
const MAX_AT_ONCE: usize = 4;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The model that answered.
    pub from: Option<String>,
    pub to: String,
    judge: Option<String>,
    key: Option<String>,
    since: Option<Day>,
    until: Option<Day>,
    #[serde(default = "default_limit")]
    limit: usize,
    /// The agreement that makes a model ready, in percent.
    #[serde(default = "default_goal")]
    goal: Decimal,
    /// For an hour.
    gpu_price: Option<Decimal>,
}

fn default_limit() -> usize {
    1000
}

fn default_goal() -> Decimal {
    90.into()
}

pub struct Comparison {
    app: Arc<App>,
    call: Call,
    options: Options,
    /// Without one, the requests are the trail's.
    file: Option<Arc<[u8]>>,
}

impl Comparison {
    /// Refuses all that can be refused before any request runs.
    pub async fn new(
        app: Arc<App>,
        call: Call,
        options: Options,
        file: Option<Vec<u8>>,
    ) -> Result<Self, ApiError> {
        within("limit", options.limit, 1..=MAX_COMPARED_REQUESTS)?;
        within("goal", options.goal, Decimal::ZERO..=Decimal::ONE_HUNDRED)?;
        let deployment = app.deployment.current(&app.governance.ledger).await?;
        adapters::catch_up(&app, &deployment, &options.to).await?;
        if app.upstreams.find(&options.to).is_some() {
            return Err(ApiError::invalid(
                "to",
                "it is an upstream's model, and a comparison replays only on a local one",
            ));
        }
        if !app.has_model(&options.to) && deployment.route(&options.to).is_some() {
            return Err(ApiError::invalid(
                "to",
                "it is a route's alias; name the local model or the adapter itself",
            ));
        }
        call.resolve(&options.to)?;
        let is_known = |name: &&String| app.has_model(name) || deployment.route(name).is_some();
        if let Some(judge) = options.judge.as_ref().filter(|name| !is_known(name)) {
            return Err(call.unknown_model(judge).with_param("judge"));
        }
        let file = file.map(Arc::<[u8]>::from);
        match (&file, options.from.is_some()) {
            (Some(file), has_from) => {
                let file = file.clone();
                app.text_workers.run_for(call.scope(), move |_| check_file(&file, has_from)).await?
            }
            (None, false) => return Err(ApiError::missing("from")),
            (None, true) => {}
        }
        Ok(Self { app, call, options, file })
    }

    /// `on_progress` hears how many requests are done.
    pub async fn run(&self, on_progress: impl Fn(usize)) -> Result<Value, ApiError> {
        let Self { app, call, options, file } = self;
        let skipped = Mutex::new(Skipped::default());
        let cases = match file {
            Some(file) => self.cases_in(file).left_stream(),
            None => self.recorded_cases(&skipped).await?.right_stream(),
        };
        let mut cases = pin!(cases.fuse());
        let trial = Trial {
            app,
            call,
            from: options.from.as_deref(),
            to: &options.to,
            judge: options.judge.as_deref(),
        };
        let (mut tally, mut num_unanswered) = (Tally::default(), 0);
        let trials = cases.as_mut().take(options.limit).map_ok(|case| trial.run(case));
        let mut outcomes = trials.try_buffer_unordered(app.runtime.background_capacity().min(MAX_AT_ONCE));
        while let Some(outcome) = outcomes.try_next().await? {
            match outcome {
                Some(outcome) => tally.add(outcome),
                None => num_unanswered += 1,
            }
            on_progress(tally.num_requests());
        }
        drop(outcomes);
        tally.skipped = *skipped.lock().expect("no holder panics");
        tally.skipped.unfinished += num_unanswered;
        tally.has_more = cases.try_next().await?.is_some();
        if tally.num_requests() == 0 && tally.skipped.describe().is_empty() {
            return Err(self.nothing_recorded().await?);
        }
        let monthly_requests = self.monthly_requests().await?;
        let report = tally.report(app, call, options, monthly_requests);
        if call.key().admin {
            app.last_comparison.send_replace(Some(report.clone()));
        }
        Ok(report)
    }

    fn cases_in<'a>(&'a self, file: &'a [u8]) -> impl Stream<Item = Result<Case, ApiError>> + Send + 'a {
        let (time, lines) =
            (Timestamp::now(), Vec::from_iter(case::lines(file).take(self.options.limit + 1)));
        let read = move |(number, line): (usize, &'a [u8])| {
            let line = line.to_vec();
            self.app.text_workers.run_for(self.call.scope(), move |_| Line::read(number, &line))
        };
        stream::iter(lines)
            .then(read)
            .map_ok(move |line| stream::iter(line.cases(time).map(Ok)))
            .try_flatten()
            .boxed()
    }

    /// The newest first.
    async fn recorded_cases<'a>(
        &'a self,
        skipped: &'a Mutex<Skipped>,
    ) -> Result<impl Stream<Item = Result<Case, ApiError>> + Send + 'a, ApiError> {
        let (ledger, Options { from, to, key, since, until, .. }) =
            (&self.app.governance.ledger, &self.options);
        let confined = Arc::new(Confined::keys_of(ledger).await?);
        let filter = Filter { key: key.clone(), since: *since, until: *until, ..Filter::default() };
        let details = json!({"to": self.app.runtime.models.served_name(to), "since": since, "until": until});
        let reading =
            ledger.begin_reading(filter, &Entry::event("comparison", self.call.scope(), details)).await?;
        let read = move |record: pavio_ledger::Record| {
            let may_leave = confined.lets_leave(&record);
            async move {
                let (selection, mut counts) = (
                    Selection { model: from.as_deref(), takes_redacted: false },
                    *skipped.lock().expect("no holder panics"),
                );
                let recorded = selection.read(ledger, &record, &mut counts).await?;
                *skipped.lock().expect("no holder panics") = counts;
                recorded.map(|recorded| Case::of_record(&record, recorded, may_leave)).transpose()
            }
        };
        Ok(reading.records(Order::NewestFirst).err_into().try_filter_map(read).boxed())
    }

    fn usage_filter(&self, model: Option<String>) -> UsageFilter {
        let Options { key, since, until, .. } = &self.options;
        UsageFilter { key: key.clone(), model, since: *since, until: *until }
    }

    async fn monthly_requests(&self) -> Result<Option<f64>, ApiError> {
        let Some(from) = self.options.from.clone().filter(|_| self.call.key().admin) else { return Ok(None) };
        let usage = self.app.governance.ledger.usage(&self.usage_filter(Some(from))).await?;
        Ok(Some(usage.monthly_requests()).filter(|count| *count > 0.0))
    }

    async fn nothing_recorded(&self) -> Result<ApiError, ApiError> {
        if self.file.is_some() {
            return Ok(ApiError::bad_request(
                "invalid_file",
                "file",
                "the file holds no conversation with a question",
            ));
        }
        let usage = self.app.governance.ledger.usage(&self.usage_filter(None)).await?;
        let answering =
            usage.rows.into_iter().filter(|row| row.requests > row.copied_requests).map(|row| row.model);
        let models = Vec::from_iter(BTreeSet::from_iter(answering));
        let message = format!(
            "`{:.200}` answered no request in that period. It is the model that answered, and not a route's alias; \
             those that did are: {}",
            self.options.from.as_deref().unwrap_or_default(),
            if models.is_empty() { "none".to_owned() } else { models.join(", ") }
        );
        Ok(ApiError::not_found("nothing_recorded", message).with_param("from"))
    }
}

/// Blocking.
fn check_file(file: &[u8], has_from: bool) -> Result<(), ApiError> {
    for (number, line) in case::lines(file) {
        if Line::read(number, line)?.is_unanswered() && !has_from {
            let message = format!(
                "line {number} ends without an assistant's answer; add one, or name a model to ask with --from"
            );
            return Err(ApiError::bad_request("invalid_file", "file", message));
        }
    }
    Ok(())
}
