//! Which tokens may come next. Reasoning and free text run without a grammar; one takes over for a formatted answer,
//! and from the moment a call begins.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Plan;
use super::parser::{Parser, Phase};
use crate::framing::Channel;
use crate::grammar::{MAX_DIGITS, Matcher};
use crate::{ConstraintError, TokenId};

/// Holds one choice to its request. It ends the choice by allowing only stop tokens.
pub struct Constraint {
    plan: Arc<Plan>,
    parser: Parser,
    /// Whether the text must match one of the two grammars below. Each is dropped once the text has left it.
    is_bound: bool,
    answer: Option<Matcher>,
    calls: Option<Matcher>,
    reasoning_budget: usize,
    /// The tokens that would open the reasoning, less those already written.
    opening: VecDeque<TokenId>,
    /// The rest of each header that may come here.
    headers: Vec<VecDeque<TokenId>>,
    /// The tokens that must come next.
    forced: VecDeque<TokenId>,
    /// Whether they close reasoning which has spent its budget.
    is_closing: bool,
    /// Whether a line break may come before the grammars start.
    after_reasoning: bool,
    /// The digits with which the reply ends.
    num_digits: usize,
}

impl Constraint {
    pub(super) fn new(plan: Arc<Plan>, reasoning_budget: usize) -> Self {
        let closed = plan.reasoning.as_ref().filter(|reasoning| !reasoning.is_open && !plan.has_channels());
        let mut constraint = Self {
            parser: Parser::new(plan.clone()),
            is_bound: plan.answer.is_some() || plan.calls.as_ref().is_some_and(|calls| calls.required),
            answer: None,
            calls: None,
            reasoning_budget,
            opening: closed.map(|reasoning| reasoning.tokens.open.clone().into()).unwrap_or_default(),
            headers: Vec::new(),
            forced: VecDeque::new(),
            is_closing: false,
            after_reasoning: false,
            num_digits: 0,
            plan,
        };
        constraint.start_grammars();
        constraint.check_budget();
        constraint.offer_headers();
        constraint
    }

    /// Whether a step may take long enough to hold up other replies.
    pub fn is_slow(&self) -> bool {
        let calls = self.plan.calls.as_ref().and_then(|calls| calls.grammar.grammar.as_ref());
        calls.into_iter().chain(&self.plan.answer).any(|grammar| grammar.is_slow)
    }

    /// Whether accepting `tokens` and finding what may follow is sure to need no grammar, as in most free text.
    pub fn is_free_after(&self, tokens: &[TokenId]) -> bool {
        let triggers = self.plan.calls.iter().flat_map(|calls| &calls.grammar.triggers);
        let is_written =
            |byte: &u8| tokens.iter().any(|&it| self.plan.vocabulary.reply_bytes(it).contains(byte));
        let may_begin_call = match self.parser.phase() {
            Phase::Header => true,
            _ if self.plan.has_channels() => is_written(&b'>'),
            _ => triggers.filter_map(|trigger| trigger.as_bytes().last()).any(is_written),
        };
        !self.is_bound && !may_begin_call
    }

    /// The first of the tokens that must come next, which [`allowed`](Self::allowed) would allow one by one. It consumes
    /// nothing and computes no mask. A finished grammar forces the token that ends the turn.
    pub fn forced(&mut self) -> Vec<TokenId> {
        self.find_forced();
        self.forced.iter().copied().collect()
    }

    fn is_in_grammar(&self) -> bool {
        self.is_bound && !matches!(self.parser.phase(), Phase::Reasoning | Phase::Header)
    }

    fn find_forced(&mut self) {
        if !self.forced.is_empty()
            || !self.is_in_grammar()
            || !self.opening.is_empty()
            || self.after_reasoning
        {
            return;
        }
        if let (Some(matcher), None) | (None, Some(matcher)) = (&mut self.answer, &mut self.calls) {
            if matcher.is_finished() {
                self.forced.extend(self.plan.vocabulary.turn_end());
            } else {
                // A matcher that fails here fails again when it is asked for its mask.
                self.forced.extend(matcher.forced().unwrap_or_default());
            }
        }
    }

    /// Whether the reply has begun a call, so that its conversation will come back with the result.
    pub fn has_called(&self) -> bool {
        self.parser.num_calls() > 0
    }

    /// The allowed tokens, bit `id % 32` of word `id / 32`, or `None` if all are.
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        let mut mask = Mask(vec![0; self.plan.vocabulary.len().div_ceil(32)]);
        self.find_forced();
        if let Some(&token) = self.forced.front() {
            mask.set([token], true);
            return Ok(Some(mask.0));
        }
        let banned = self.banned();
        if self.parser.phase() == Phase::Header {
            mask.set(self.headers.iter().filter_map(|rest| rest.front().copied()), true);
        } else if self.is_in_grammar() {
            for matcher in [&mut self.answer, &mut self.calls].into_iter().flatten() {
                let allowed = matcher.allowed()?;
                mask.0.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word |= allowed);
            }
            if self.num_digits >= MAX_DIGITS {
                self.end_number(&mut mask);
            }
            mask.set(self.opening.front().copied(), true);
            mask.set(self.line_breaks().iter().copied(), true);
        } else if banned.is_empty() {
            return Ok(None);
        } else {
            mask.allow_first(self.plan.vocabulary.len());
        }
        mask.set(banned, false);
        if mask.0.iter().all(|&word| word == 0) {
            return Err(ConstraintError::Exhausted);
        }
        Ok(Some(mask.0))
    }

    /// Bans more digits, unless they lie in a string, which could take a letter or end with a quote, or are demanded.
    fn end_number(&self, mask: &mut Mask) {
        let first_byte = |token: TokenId| self.plan.vocabulary.bytes(token).first().copied().unwrap_or(0);
        let allowed = (0..self.plan.vocabulary.len() as TokenId).filter(|&token| mask.has(token));
        let (digits, others): (Vec<_>, Vec<_>) =
            allowed.partition(|&token| first_byte(token).is_ascii_digit());
        if !others.is_empty() && !others.iter().any(|&token| b"\"x".contains(&first_byte(token))) {
            mask.set(digits, false);
        }
    }

    /// Records the token that was drawn. A stop token, which only `ignore_eos` brings here, changes nothing.
    pub fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        let is_held = self.is_bound || self.parser.phase() == Phase::Header;
        if is_held && self.plan.vocabulary.stop_tokens().contains(&token) {
            return Ok(());
        }
        for byte in self.plan.vocabulary.bytes(token) {
            self.num_digits = if byte.is_ascii_digit() { self.num_digits + 1 } else { 0 };
        }
        let before = self.parser.phase();
        let held = self.parser.held().to_owned();
        let is_line_break = self.line_breaks().contains(&token);
        let is_closing = self.is_closing;
        if self.forced.pop_front() != Some(token) {
            self.forced.clear();
        }
        self.is_closing &= !self.forced.is_empty();
        let is_opening = self.opening.pop_front() == Some(token);
        if !is_opening {
            self.opening.clear();
        }
        self.parser.push(token);
        let phase = self.parser.phase();
        self.after_reasoning = before == Phase::Reasoning && phase == Phase::Content && !is_closing;

        if before == Phase::Header {
            self.accept_in_header(&held, token)?;
        } else if phase == Phase::Header {
            self.offer_headers();
        } else if phase == Phase::Reasoning {
            if before != Phase::Reasoning {
                self.start_grammars();
            }
            self.check_budget();
        } else if before == Phase::Reasoning || is_closing || is_line_break {
            // The grammars start after the reasoning and its layout.
        } else if self.parser.has_declined() {
            (self.is_bound, self.calls) = (false, None);
        } else if self.is_bound {
            if phase == Phase::Calls {
                self.answer = None;
            }
            for slot in [&mut self.answer, &mut self.calls] {
                if let Some(matcher) = slot
                    && !matcher.consume(token)?
                {
                    *slot = None;
                }
            }
            if self.answer.is_none() && self.calls.is_none() && !is_opening {
                return Err(ConstraintError::NotAllowed(token));
            }
        } else if phase == Phase::Calls {
            self.start_call(&held, token)?;
        }
        Ok(())
    }

    /// Lists the headers that the request and the messages so far allow. After the answer, only the end is left.
    fn offer_headers(&mut self) {
        let plan = self.plan.clone();
        let Some(reasoning) = plan.reasoning.as_ref().filter(|_| self.parser.phase() == Phase::Header) else {
            return;
        };
        let may_call = plan.calls.as_ref().is_some_and(|calls| calls.grammar.grammar.is_some());
        let is_allowed = |channel: Channel| match channel {
            _ if Some(channel) <= self.parser.channel() => false,
            Channel::Reasoning => self.reasoning_budget > 0,
            Channel::Preamble => may_call && !self.is_bound,
            Channel::Call => may_call,
            Channel::Answer => !plan.calls.as_ref().is_some_and(|calls| calls.required),
        };
        let lead = if self.parser.channel().is_some() { &reasoning.tokens.next_message[..] } else { &[] };
        let allowed = reasoning.tokens.headers.iter().filter(|(_, channel)| is_allowed(*channel));
        self.headers = allowed.map(|(header, _)| [lead, header].concat().into()).collect();
        self.force_common_header();
    }

    /// Forces the tokens on which all the possible headers agree.
    fn force_common_header(&mut self) {
        let Some((first, others)) = self.headers.split_first() else {
            self.forced = self.plan.vocabulary.turn_end().into_iter().collect();
            return;
        };
        let is_common = |(at, token): &(usize, &TokenId)| others.iter().all(|it| it.get(*at) == Some(token));
        self.forced = first.iter().enumerate().take_while(is_common).map(|(_, &token)| token).collect();
    }

    fn accept_in_header(&mut self, held: &str, token: TokenId) -> Result<(), ConstraintError> {
        self.headers.retain_mut(|rest| rest.pop_front() == Some(token));
        if self.headers.is_empty() {
            return Err(ConstraintError::NotAllowed(token));
        }
        match self.parser.phase() {
            Phase::Header => self.force_common_header(),
            Phase::Content => self.calls = None,
            Phase::Calls => {
                self.answer = None;
                self.start_call(held, token)?;
            }
            _ => self.check_budget(),
        }
        Ok(())
    }

    fn start_grammars(&mut self) {
        if self.is_bound {
            self.answer = self.plan.answer.as_ref().map(|grammar| grammar.start());
            self.calls = self.call_matcher();
        }
    }

    fn call_matcher(&self) -> Option<Matcher> {
        Some(self.plan.calls.as_ref()?.grammar.grammar.as_ref()?.start())
    }

    /// Binds free text to the calls' grammar, from the trigger that `token` has finished after `held`.
    fn start_call(&mut self, held: &str, token: TokenId) -> Result<(), ConstraintError> {
        let text = [held.as_bytes(), self.plan.vocabulary.reply_bytes(token)].concat();
        let triggers = self.plan.calls.iter().flat_map(|calls| &calls.grammar.triggers);
        let starts_trigger =
            |&at: &usize| triggers.clone().any(|trigger| text[at..].starts_with(trigger.as_bytes()));
        let (Some(start), Some(mut matcher)) = ((0..text.len()).find(starts_trigger), self.call_matcher())
        else {
            return Err(ConstraintError::NotAllowed(token));
        };
        for piece in matcher.spell(&text[start..]).ok_or(ConstraintError::NotAllowed(token))? {
            if !matcher.consume(piece)? {
                return Err(ConstraintError::NotAllowed(token));
            }
        }
        (self.is_bound, self.calls) = (true, Some(matcher));
        Ok(())
    }

    fn check_budget(&mut self) {
        if let Some(reasoning) = &self.plan.reasoning
            && self.parser.phase() == Phase::Reasoning
            && self.parser.num_reasoning_tokens() >= self.reasoning_budget
            && !self.is_closing
        {
            (self.forced, self.is_closing) = (reasoning.tokens.close.clone().into(), true);
        }
    }

    fn line_breaks(&self) -> &[TokenId] {
        let reasoning = self.plan.reasoning.as_ref().filter(|_| self.after_reasoning);
        reasoning.map_or(&[], |reasoning| &reasoning.tokens.line_breaks)
    }

    /// The tokens ruled out here apart from any grammar.
    fn banned(&self) -> Vec<TokenId> {
        let (plan, parser) = (&self.plan, &self.parser);
        let mut banned = Vec::new();
        let is_reasoning = parser.phase() == Phase::Reasoning;
        if let Some(reasoning) = plan.reasoning.as_ref().filter(|_| parser.awaited_close().is_some()) {
            banned.extend(reasoning.tokens.overruns.after(parser.held()));
        }
        if let Some(calls) = plan.calls.as_ref().filter(|_| parser.awaits_call()) {
            let crossings =
                if parser.has_declined() { &calls.grammar.finishers } else { &calls.grammar.misfits };
            banned.extend(crossings.after(parser.held()));
        }
        // A reply cannot end before an answer that it owes, and a model that finds no tool to call owes one in words.
        if (is_reasoning && self.is_bound) || (parser.has_declined() && !parser.has_text()) {
            banned.extend(plan.vocabulary.stop_tokens());
        }
        banned
    }
}

struct Mask(Vec<u32>);

impl Mask {
    fn has(&self, token: TokenId) -> bool {
        self.0[token as usize / 32] >> (token % 32) & 1 == 1
    }

    fn allow_first(&mut self, count: usize) {
        self.0[..count / 32].fill(u32::MAX);
        self.set((count - count % 32..count).map(|id| id as TokenId), true);
    }

    fn set(&mut self, tokens: impl IntoIterator<Item = TokenId>, is_allowed: bool) {
        for token in tokens {
            if let Some(word) = self.0.get_mut(token as usize / 32) {
                *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
            }
        }
    }
}
