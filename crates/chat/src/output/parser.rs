//! Splits a reply into reasoning, content and calls.

use std::sync::Arc;

use super::calls::CallReader;
use super::watch::Watch;
use super::{Delta, Plan, Start};
use crate::TokenId;
use crate::framing::{self, Channel, HARMONY};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The model may yet open its reasoning.
    Undecided,
    /// Before a message's text, in a framing with channels.
    Header,
    Reasoning,
    Content,
    Calls,
    /// A stop string was reached.
    Stopped,
}

/// Turns one choice's tokens into deltas.
pub struct Parser {
    plan: Arc<Plan>,
    phase: Phase,
    /// That of the latest header.
    channel: Option<Channel>,
    /// The bytes of a character that is not yet whole.
    partial: Vec<u8>,
    /// Whether a leading space is still to be dropped, which SentencePiece puts before the first word.
    drops_space: bool,
    /// Watches for the marker that ends the phase.
    marker: Watch,
    stop: Watch,
    stop_string: Option<String>,
    /// Whitespace that is sent only if text follows it, since beside a marker it is layout.
    space: String,
    /// Whether the phase has had more than whitespace.
    has_text: bool,
    /// Whether the phase began after a marker.
    after_marker: bool,
    calls: CallReader,
    /// Whether the model wrote an empty list of calls.
    has_declined: bool,
    num_reasoning_tokens: usize,
    deltas: Vec<Delta>,
}

impl Parser {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        let phase = match &plan.reasoning {
            Some(reasoning) if reasoning.is_open => Phase::Reasoning,
            Some(_) if plan.has_channels() => Phase::Header,
            Some(_) => Phase::Undecided,
            None => Phase::Content,
        };
        Self {
            phase,
            channel: None,
            partial: Vec::new(),
            drops_space: plan.start == Start::Turn && plan.vocabulary.adds_space(),
            marker: Watch::default(),
            stop: Watch::default(),
            stop_string: None,
            space: String::new(),
            has_text: false,
            after_marker: phase == Phase::Reasoning,
            calls: CallReader::default(),
            has_declined: false,
            num_reasoning_tokens: 0,
            deltas: Vec::new(),
            plan,
        }
    }

    /// Reads a token. Special tokens, the stop token among them, yield no text.
    pub fn push(&mut self, token: TokenId) -> Vec<Delta> {
        let vocabulary = &self.plan.vocabulary;
        if self.plan.start != Start::Raw || !vocabulary.is_special(token) {
            self.partial.extend_from_slice(vocabulary.reply_bytes(token));
        }
        let was_reasoning = self.phase == Phase::Reasoning;
        let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
        let num_whole = self.partial.len() - if may_finish { unfinished.len() } else { 0 };
        let whole: Vec<u8> = self.partial.drain(..num_whole).collect();
        for c in String::from_utf8_lossy(&whole).chars() {
            if !(std::mem::take(&mut self.drops_space) && c == ' ') {
                self.read(c);
            }
        }
        self.num_reasoning_tokens += usize::from(was_reasoning || self.phase == Phase::Reasoning);
        std::mem::take(&mut self.deltas)
    }

    /// Gives the text that was held back. Call it once, however the choice ended. Half a character is dropped.
    pub fn finish(&mut self) -> Vec<Delta> {
        if self.phase == Phase::Undecided {
            self.begin_content();
        }
        let held = self.marker.flush();
        match self.phase {
            Phase::Reasoning => held.chars().for_each(|c| self.text(c)),
            Phase::Content => {
                held.chars().for_each(|c| self.text(c));
                self.release_space();
                self.release_stop();
            }
            _ => {}
        }
        std::mem::take(&mut self.deltas)
    }

    /// The calls that have started.
    pub fn num_calls(&self) -> usize {
        self.calls.num_calls()
    }

    pub fn num_reasoning_tokens(&self) -> usize {
        self.num_reasoning_tokens
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn channel(&self) -> Option<Channel> {
        self.channel
    }

    /// The one that has ended the answer.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }

    pub(super) fn has_declined(&self) -> bool {
        self.has_declined
    }

    pub(super) fn has_text(&self) -> bool {
        self.has_text
    }

    /// The start of a marker, if that is how the reply ends so far.
    pub(super) fn held(&self) -> &str {
        self.marker.held()
    }

    /// Whether a trigger would begin a call here.
    pub(super) fn awaits_call(&self) -> bool {
        let in_place = |at_start_only: bool| !(at_start_only && self.has_text);
        matches!(self.phase, Phase::Undecided | Phase::Content)
            && !self.plan.has_channels()
            && self.plan.calls.as_ref().is_some_and(|calls| in_place(calls.grammar.at_start_only))
    }

    /// The marker that would end the reasoning or the message here. A formatted answer ends only with its grammar.
    pub(super) fn awaited_close(&self) -> Option<&'static str> {
        let is_free_message =
            self.phase == Phase::Content && self.plan.has_channels() && self.plan.answer.is_none();
        Some(self.plan.framing()?.close).filter(|_| self.phase == Phase::Reasoning || is_free_message)
    }

    fn read(&mut self, c: char) {
        if let Some(close) = self.awaited_close() {
            return self.read_until(c, close);
        }
        match self.phase {
            Phase::Undecided => self.read_undecided(c),
            Phase::Header => self.read_header(c),
            Phase::Content => self.read_content(c),
            Phase::Calls => self.read_call(c),
            Phase::Reasoning | Phase::Stopped => {}
        }
    }

    fn read_until(&mut self, c: char, close: &str) {
        let markers = [close];
        let (text, marker) = self.marker.push(c, &markers);
        text.chars().for_each(|c| self.text(c));
        if marker.is_some() && self.stop_string.is_none() {
            self.release_stop();
            self.enter(if close == HARMONY.close { Phase::Header } else { Phase::Content });
        }
    }

    fn read_undecided(&mut self, c: char) {
        let open = self.plan.framing().map_or("", |framing| framing.open);
        let held = self.marker.held();
        if held.is_empty() && c.is_whitespace() {
            self.space.push(c);
        } else if !open[held.len()..].starts_with(c) {
            self.begin_content();
            self.read(c);
        } else if self.marker.push(c, &[open]).1.is_some() {
            self.enter(Phase::Reasoning);
        }
    }

    fn read_header(&mut self, c: char) {
        let (headers, channels): (Vec<_>, Vec<_>) = framing::headers().unzip();
        let Some(header) = self.marker.push(c, &headers).1 else { return };
        let channel = headers.iter().position(|&it| it == header).map(|index| channels[index]);
        let previous = std::mem::replace(&mut self.channel, channel);
        match channel {
            Some(Channel::Reasoning) => self.enter(Phase::Reasoning),
            Some(Channel::Call) => {
                self.enter(Phase::Calls);
                header.chars().for_each(|c| self.read(c));
            }
            _ => {
                self.enter(Phase::Content);
                if previous == Some(Channel::Preamble) {
                    self.space.push_str("\n\n");
                }
            }
        }
    }

    /// Reads again as content what did not open the reasoning after all.
    fn begin_content(&mut self) {
        self.phase = Phase::Content;
        let text = std::mem::take(&mut self.space) + &self.marker.flush();
        text.chars().for_each(|c| self.read(c));
    }

    fn read_content(&mut self, c: char) {
        let plan = self.plan.clone();
        let Some(calls) = plan.calls.as_ref().filter(|_| self.awaits_call()) else { return self.text(c) };
        let (text, trigger) = self.marker.push(c, &calls.grammar.triggers);
        text.chars().for_each(|c| self.text(c));
        if !self.awaits_call() {
            let held = self.marker.flush() + trigger.unwrap_or("");
            held.chars().for_each(|c| self.text(c));
        } else if let Some(trigger) = trigger {
            self.release_stop();
            self.enter(Phase::Calls);
            trigger.chars().for_each(|c| self.read(c));
        }
    }

    fn read_call(&mut self, c: char) {
        let Some(calls) = &self.plan.calls else { return };
        if self.calls.read(c, &calls.grammar, &mut self.deltas).is_break() {
            self.has_declined = true;
            self.enter(Phase::Content);
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.space.clear();
        self.has_text = false;
        self.after_marker = true;
    }

    /// Takes a character that is no part of a marker.
    fn text(&mut self, c: char) {
        if !c.is_whitespace() {
            self.release_space();
            self.has_text = true;
            self.send(c);
        } else if self.has_text || !self.after_marker {
            self.space.push(c);
            if self.phase != Phase::Reasoning && !self.awaits_call() {
                self.release_space();
            }
        }
    }

    fn release_space(&mut self) {
        std::mem::take(&mut self.space).chars().for_each(|c| self.send(c));
    }

    fn release_stop(&mut self) {
        let held = self.stop.flush();
        add(&mut self.deltas, Delta::Content(held));
    }

    fn send(&mut self, c: char) {
        match self.phase {
            Phase::Reasoning => add(&mut self.deltas, Delta::Reasoning(c.into())),
            Phase::Content => {
                let (text, stop) = self.stop.push(c, &self.plan.stop);
                add(&mut self.deltas, Delta::Content(text));
                if let Some(stop) = stop {
                    (self.phase, self.stop_string) = (Phase::Stopped, Some(stop.to_owned()));
                }
            }
            _ => {}
        }
    }
}

/// Appends `delta`, joined to the last if they are of one kind.
pub(super) fn add(deltas: &mut Vec<Delta>, delta: Delta) {
    match (deltas.last_mut(), delta) {
        (_, Delta::Content(text) | Delta::CallArguments { text, .. }) if text.is_empty() => {}
        (Some(Delta::Reasoning(text)), Delta::Reasoning(more))
        | (Some(Delta::Content(text)), Delta::Content(more))
        | (Some(Delta::CallArguments { text, .. }), Delta::CallArguments { text: more, .. }) => {
            text.push_str(&more)
        }
        (_, delta) => deltas.push(delta),
    }
}
