//! The loop: ask the run what is next, do it, and journal what happened before anything depends on it.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;

use super::{Decision, Event, Inner, Task};
use crate::run::Action;
use crate::run::step::{Call, Entry, FORMAT_VERSION, How, Start, Step};
use crate::store::{Journal, blocking, is_run_id};
use crate::tool::Output;
use crate::trace::Span;
use crate::{Error, Outcome, Run, ToolCall};

/// Why a run stops, and the reason in words.
pub(super) type Stop = (Outcome, String);

pub(super) struct Driver<'a> {
    pub agent: &'a Inner,
    pub run: Run,
    pub span: Span,
    journal: Option<Journal>,
    /// Moved forward by each wait for approval.
    began: Instant,
}

impl<'a> Driver<'a> {
    pub async fn start(agent: &'a Inner, mut task: Task) -> Result<Self, Error> {
        let id = task.id.take().unwrap_or_else(|| format!("run_{}", uuid::Uuid::now_v7().simple()));
        if !is_run_id(&id) {
            return Err(Error::Invalid(format!(
                "the run id {id:?} must be 1 to 64 ASCII letters, digits, _ or -"
            )));
        }
        if task.question.trim().is_empty() {
            return Err(Error::Invalid("the question is empty".into()));
        }
        if let Some(key) = task.session.clone() {
            let store = agent
                .options
                .store
                .clone()
                .ok_or_else(|| Error::Invalid("a session needs a store".into()))?;
            let subject = task.subject.clone();
            let session = blocking(move || store.session(&key, subject.as_deref())).await?;
            (task.subject, task.memory) = (session.subject, session.memory);
        }
        let (journal, stored) = Self::open_journal(agent, &id, true).await?;
        let run = match stored {
            Some(run) if run.start.question == task.question => run,
            Some(_) => return Err(Error::Invalid(format!("run {id} exists already, with another question"))),
            None => {
                let Task { question, subject, session, memory, metadata, .. } = task;
                let start =
                    Start { version: FORMAT_VERSION, id, subject, session, question, memory, metadata };
                let entry = Entry { at: Timestamp::now(), step: Step::Started(Box::new(start)) };
                if let Some(journal) = &journal {
                    journal.append(&entry).await?;
                }
                Run::from_entries(vec![entry]).map_err(Error::Invalid)?
            }
        };
        Ok(Self { agent, span: Span::of_run(run.id()), run, journal, began: Instant::now() })
    }

    pub async fn reopen(agent: &'a Inner, run: Run) -> Result<Self, Error> {
        let (journal, run) = match Self::open_journal(agent, run.id(), false).await? {
            (None, _) => (None, run),
            (journal, Some(stored)) => (journal, stored),
            (Some(journal), None) => return Err(journal.unknown_run()),
        };
        Ok(Self { agent, span: Span::of_run(run.id()), run, journal, began: Instant::now() })
    }

    async fn open_journal(
        agent: &Inner,
        id: &str,
        may_create: bool,
    ) -> Result<(Option<Journal>, Option<Run>), Error> {
        match agent.options.store.as_ref().filter(|_| !agent.options.no_journal) {
            Some(store) => {
                Journal::open(store, id, may_create).await.map(|(journal, run)| (Some(journal), run))
            }
            None => Ok((None, None)),
        }
    }

    pub async fn decide(&mut self, id: &str, decision: Decision) -> Result<(), Error> {
        let in_doubt = self.run.open_calls().any(|open| open.call.id == id && open.began);
        self.recover().await?;
        let pending = self.run.pending();
        match pending.iter().find(|call| call.id == id) {
            // Whoever approves now has not been told of the interruption.
            Some(_) if in_doubt && decision == Decision::Approve => Ok(()),
            Some(call) => self.record_decision(call, decision).await,
            None => Err(Error::NotPending {
                call: id.into(),
                waiting: pending.into_iter().map(|c| c.id).collect(),
            }),
        }
    }

    pub async fn drive(mut self) -> Result<Run, Error> {
        self.agent.emit(Event::Started { run: self.run.id() });
        if matches!(self.run.outcome(), Some(Outcome::Answered | Outcome::Loop)) {
            return Ok(self.run);
        }
        self.recover().await?;
        let mut stop = self.configure().await?;
        let (outcome, error) = loop {
            if let Some((outcome, reason)) = stop {
                break (outcome, Some(reason));
            }
            stop = match self.run.next() {
                Action::Stop(outcome, error) => break (outcome, error),
                Action::Approve => self.seek_approval().await?,
                _ if self.time_left().is_zero() => Some(self.out_of_time()),
                Action::Ask(purpose) => self.ask(purpose).await?,
                Action::Read(calls) => self.make(calls).await.map(|()| None)?,
                Action::Act(call) => {
                    self.record(Step::Calling { call: call.id.clone() }).await?;
                    self.make(vec![call]).await.map(|()| None)?
                }
                Action::Skip(call, how, output) => {
                    self.record(Step::Returned { call: call.id, how, output }).await.map(|()| None)?
                }
            };
        };
        self.span.note_end(&self.run, outcome);
        if self.run.outcome() != Some(outcome) {
            self.remember().await?;
            self.record(Step::Stopped { outcome, error }).await?;
        }
        Ok(self.run)
    }

    pub async fn record(&mut self, step: Step) -> Result<(), Error> {
        let entry = Entry { at: Timestamp::now(), step };
        if let Some(journal) = &self.journal {
            journal.append(&entry).await?;
        }
        self.run.apply(entry);
        Ok(())
    }

    /// Closes what a kill left open.
    async fn recover(&mut self) -> Result<(), Error> {
        if self.run.in_flight().is_some() {
            let error = "the run was interrupted while it waited for a reply".into();
            self.record(Step::Lost { error }).await?;
        }
        let begun: Vec<_> =
            self.run.open_calls().filter(|open| open.began).map(|open| open.call.id.clone()).collect();
        for call in begun {
            self.record(Step::Interrupted { call }).await?;
        }
        Ok(())
    }

    async fn configure(&mut self) -> Result<Option<Stop>, Error> {
        let agent = self.agent;
        let discovered = tokio::time::timeout(agent.options.settings.limits.max_time, agent.settings()).await;
        let (mut settings, stop) = match discovered {
            Ok(Ok(settings)) => (settings.clone(), None),
            Ok(Err(reason)) => (agent.options.settings.clone(), Some((Outcome::Failed, reason))),
            Err(_) => (agent.options.settings.clone(), Some(self.out_of_time())),
        };
        // What began as a rehearsal must not end for real.
        settings.dry_run |= self.run.settings.dry_run;
        // A server that has stopped publishing a price has not stopped charging it.
        for (model, price) in &self.run.settings.prices {
            settings.prices.entry(model.clone()).or_insert(*price);
        }
        settings.currency = settings.currency.or_else(|| self.run.settings.currency.clone());
        let stop =
            stop.or_else(|| agent.check_prices(&settings).err().map(|reason| (Outcome::Failed, reason)));
        let is_fresh_try =
            settings != self.run.settings || self.run.may_end_otherwise(agent.options.budget.is_some());
        if is_fresh_try && (stop.is_none() || self.run.settings.model.is_empty()) {
            self.record(Step::Configured(Box::new(settings))).await?;
        }
        Ok(stop)
    }

    async fn make(&mut self, calls: Vec<Call>) -> Result<(), Error> {
        let (tools, time_left) = (&self.agent.options.tools, self.time_left());
        let mut running = FuturesUnordered::new();
        for call in calls {
            let span = self.span.of_call(&call.tool);
            running.push(async move {
                let output = match tools.iter().find(|tool| tool.name() == call.tool) {
                    Some(tool) => tool.run(call.arguments, time_left).await,
                    None => Output::error("This tool is no longer available."),
                };
                if output.is_error {
                    span.fail();
                }
                Step::Returned { call: call.id, how: How::Ran, output }
            });
        }
        while let Some(step) = running.next().await {
            self.record(step).await?;
        }
        Ok(())
    }

    async fn seek_approval(&mut self) -> Result<Option<Stop>, Error> {
        let pending = self.run.pending();
        for call in &pending {
            let Some(approver) = &self.agent.options.approver else { break };
            let asked = Instant::now();
            let decision = approver(call.clone()).await;
            self.began += asked.elapsed();
            if let Some(decision) = decision {
                return self.record_decision(call, decision).await.map(|()| None);
            }
        }
        let names: Vec<_> = pending.iter().map(|call| call.tool.as_str()).collect();
        Ok(Some((Outcome::AwaitingApproval, format!("a decision is needed on {}", names.join(", ")))))
    }

    async fn record_decision(&mut self, call: &ToolCall, decision: Decision) -> Result<(), Error> {
        let approved = decision == Decision::Approve;
        self.record(Step::Decided { call: call.id.clone(), arguments: call.arguments.clone(), approved })
            .await
    }

    /// Comes before the last step, so that a kill between the two loses nothing: remembering twice is harmless.
    async fn remember(&self) -> Result<(), Error> {
        let (Some(store), Some(key)) = (self.agent.options.store.clone(), self.run.start.session.clone())
        else {
            return Ok(());
        };
        // A rehearsal's answer may claim things that were never done.
        if self.run.settings.dry_run {
            return Ok(());
        }
        let run = self.run.clone();
        blocking(move || store.remember(&key, &run)).await
    }

    pub fn time_left(&self) -> Duration {
        self.agent.options.settings.limits.max_time.saturating_sub(self.began.elapsed())
    }

    pub fn out_of_time(&self) -> Stop {
        (
            Outcome::Failed,
            format!("the time limit of {:?} ran out", self.agent.options.settings.limits.max_time),
        )
    }
}
