//! Getting one reply. Only the request is ever retried, and each attempt passes the limits anew.

use std::sync::PoisonError;

use pavio_api::{ChatRequest, StreamOptions};
use pavio_client::{Failure, Quirks, Reply};
use rust_decimal::Decimal;

use super::drive::{Driver, Stop};
use super::{Event, Inner, Protocol};
use crate::run::read::Asked;
use crate::run::step::{Spend, Step};
use crate::run::{Purpose, unwrap};
use crate::{Error, Outcome};

/// A server that finds this many output tokens too many has no room for an answer.
const MIN_REPLY_TOKENS: u64 = 64;

impl Driver<'_> {
    pub(super) async fn ask(&mut self, purpose: Purpose) -> Result<Option<Stop>, Error> {
        let agent = self.agent;
        let may_drop_tools = agent.options.protocol == Protocol::Auto;
        let (mut failures, mut room) = (0, u64::MAX);
        loop {
            let quirks = agent.with_quirks(self.run.settings.model_for(&purpose), |quirks| *quirks);
            let native = agent.options.protocol != Protocol::Json && !quirks.no_tools;
            let mut request = self.run.request(&purpose, native);

            let mut allowance = self.run.allowance(&request, room);
            let mut reservation = None;
            if let (Ok(wanted), Some(budget)) = (&allowance, &agent.options.budget) {
                let granted = reservation.insert(budget.reserve(wanted.max_cost()).await);
                allowance =
                    allowance.and_then(|allowance| allowance.within(granted.amount, "the shared budget"));
            }
            let allowance = match allowance {
                Ok(allowance) => allowance,
                Err(stop) => return Ok(Some(stop)),
            };
            request.max_tokens = Some(allowance.max_output_tokens);
            if agent.options.stream {
                (request.stream, request.stream_options) = (Some(true), Some(StreamOptions::with_usage()));
            }
            quirks.fit(&mut request);

            let mut owe = |cost: Option<Decimal>| {
                if let Some(reservation) = &mut reservation {
                    reservation.cost = cost.unwrap_or_default();
                }
            };
            let estimate = allowance.worst_case();
            owe(estimate.cost);
            self.record(Step::Requested { estimate }).await?;
            let failure = match tokio::time::timeout(self.time_left(), self.send(&request, &purpose)).await {
                Ok(Ok(reply)) => {
                    let (asked, spend) =
                        (Asked { purpose, native, bound_by: allowance.bound_by }, allowance.spend(&reply));
                    owe(spend.cost);
                    return self.take_reply(&asked, &reply, spend).await.map(|()| None);
                }
                Ok(Err(failure)) => failure,
                Err(_) => {
                    self.record(Step::Lost { error: "the reply did not come in time".into() }).await?;
                    return Ok(Some(self.out_of_time()));
                }
            };
            if matches!(failure, Failure::Lost(_)) {
                self.record(Step::Lost { error: failure.to_string() }).await?;
            } else {
                owe(None);
                self.record(Step::Refused { error: failure.to_string() }).await?;
            }
            drop(reservation);

            let learn = |quirks: &mut Quirks| quirks.learn(&request, &failure, may_drop_tools);
            if let Some(change) = agent.with_quirks(&request.model, learn) {
                agent.notice(&format!("{failure}; {change}"));
                continue;
            }
            if failure.blames_reply_length() && allowance.max_output_tokens > MIN_REPLY_TOKENS {
                if room == u64::MAX {
                    agent.notice(&format!("{failure}; asking for a shorter reply"));
                }
                room = allowance.max_output_tokens / 2;
                continue;
            }
            failures += 1;
            match failure.retry_delay(failures) {
                Some(delay) if delay < self.time_left() => {
                    agent.notice(&format!("{failure}; trying again in {delay:.1?}"));
                    tokio::time::sleep(delay).await;
                }
                Some(delay) => {
                    let reason =
                        format!("{failure}; waiting {delay:.1?} to try again would pass the time limit");
                    return Ok(Some((Outcome::Failed, reason)));
                }
                None => return Ok(Some((Outcome::Failed, failure.to_string()))),
            }
        }
    }

    async fn send(&self, request: &ChatRequest, purpose: &Purpose) -> Result<Reply, Failure> {
        let (run, settings) = (self.run.id(), &self.run.settings);
        let may_be_answer =
            *purpose == Purpose::Write || (*purpose == Purpose::Decide && settings.writer_model.is_none());
        let mut shown = 0;
        let on_text = |so_far: &str| {
            let text = unwrap::visible(so_far);
            // Text that might be a call, or the start of a think block, waits until it has been read whole.
            let may_be_step = unwrap::may_be_markup(text);
            let is_held = text.starts_with('<') || (!settings.tools.is_empty() && may_be_step);
            if let Some(added) =
                text.get(shown..).filter(|added| may_be_answer && !is_held && !added.is_empty())
            {
                self.agent.emit(Event::Text { run, text: added });
                shown = text.len();
            }
        };
        let span = self.span.of_request(&request.model);
        let headers = span.headers().into_iter().chain([("x-pavio-run".to_owned(), run.to_owned())]);
        let reply = self.agent.client.chat(request, headers, on_text).await;
        match &reply {
            Ok(reply) => reply.usage.iter().for_each(|usage| span.note_usage(usage)),
            Err(_) => span.fail(),
        }
        reply
    }

    async fn take_reply(&mut self, asked: &Asked, reply: &Reply, spend: Spend) -> Result<(), Error> {
        if spend.estimated && !self.run.record().usage_estimated {
            self.agent.notice("the server reported no usage, so tokens and cost are estimated");
        }
        let reading = self.run.read(asked, reply);
        let summary = reading.is_turn().then(|| format!("{} · {spend}", reading.in_brief()));
        self.record(Step::Replied { spend, reading }).await?;
        if let Some(summary) = &summary {
            self.agent.emit(Event::Turn { run: self.run.id(), number: self.run.turns(), summary });
        }
        Ok(())
    }
}

impl Inner {
    fn with_quirks<T>(&self, model: &str, visit: impl FnOnce(&mut Quirks) -> T) -> T {
        visit(self.quirks.lock().unwrap_or_else(PoisonError::into_inner).entry(model.into()).or_default())
    }
}
