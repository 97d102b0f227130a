//! Rewrites of a conversation's messages, for what a template could not show as it stands.

use std::collections::{HashMap, VecDeque};

use crate::template::Abilities;
use crate::{Message, Role, ToolCall};

/// Holds the place of a call that has no result, among others that have theirs.
const NO_RESULT: &str = "No result yet.";

/// Puts each run of results in the order of their calls, and names each after its call. Most templates show no ids, so
/// the order is all that tells a model which result is which.
pub(crate) fn match_results(messages: &[Message]) -> Vec<Message> {
    let mut calls = Calls::default();
    let mut matched = Vec::with_capacity(messages.len());
    for run in messages.chunk_by(|a, b| (a.role == Role::Tool) == (b.role == Role::Tool)) {
        if run[0].role != Role::Tool {
            calls.add(run);
            matched.extend_from_slice(run);
            continue;
        }
        let mut results: Vec<_> = run.iter().map(|result| (calls.answer(result), result.clone())).collect();
        if results.iter().all(|(place, _)| place.is_some()) {
            let last = results.iter().filter_map(|(place, _)| *place).max().unwrap_or(0);
            results.extend(calls.unanswered_before(last).map(|(place, call)| {
                let result = Message::new(Role::Tool, NO_RESULT);
                (Some(place), Message { tool_call_id: Some(call.id.clone()), ..result })
            }));
        }
        results.sort_by_key(|(place, _)| place.unwrap_or(usize::MAX));
        matched.extend(results.into_iter().map(|(place, mut result)| {
            result.name = result.name.or_else(|| Some(calls.all[place?].0.name.clone()));
            result
        }));
        calls.latest = calls.all.len();
    }
    matched
}

/// The calls of a conversation so far.
#[derive(Default)]
struct Calls<'a> {
    /// Each with whether it has a result.
    all: Vec<(&'a ToolCall, bool)>,
    /// Where in `all` those begin that the next results follow.
    latest: usize,
    /// The places in `all` of those without a result. Some clients give several calls one id.
    open: HashMap<&'a str, VecDeque<usize>>,
}

impl<'a> Calls<'a> {
    fn add(&mut self, messages: &'a [Message]) {
        for message in messages {
            if message.role != Role::Assistant {
                self.latest = self.all.len();
            }
            for call in &message.tool_calls {
                let places = self.open.entry(&call.id).or_default();
                // An id that a later turn uses again means the later call.
                if places.front().is_some_and(|&place| place < self.latest) {
                    places.clear();
                }
                places.push_back(self.all.len());
                self.all.push((call, false));
            }
        }
    }

    /// The place of the call that `result` answers.
    fn answer(&mut self, result: &Message) -> Option<usize> {
        let place = self.open.get_mut(result.tool_call_id.as_deref()?)?.pop_front()?;
        self.all[place].1 = true;
        Some(place)
    }

    fn unanswered_before(&self, end: usize) -> impl Iterator<Item = (usize, &'a ToolCall)> {
        (self.latest..end).filter(|&place| !self.all[place].1).map(|place| (place, self.all[place].0))
    }
}

pub(crate) fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}

/// Adds to the opening system message, making one if need be.
pub(crate) fn instruct(messages: &mut Vec<Message>, instructions: &str) {
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => append(&mut system.content, "\n\n", instructions),
        None => messages.insert(0, Message::new(Role::System, instructions)),
    }
}

/// Asks for the answer if the model has just made the same calls twice, since SmolLM2 would go on making them.
pub(crate) fn end_repetition(messages: &mut [Message]) {
    let this_turn = messages.iter().rev().take_while(|message| message.role != Role::User);
    let mut rounds = this_turn.filter(|message| message.role == Role::Assistant).map(|message| {
        message.tool_calls.iter().map(|call| (&call.name, &call.arguments)).collect::<Vec<_>>()
    });
    let is_repeating = rounds.next().is_some_and(|last| rounds.next() == Some(last));
    if let Some(result) = messages.last_mut().filter(|_| is_repeating) {
        append(&mut result.content, "\n\n", "Now write the answer to my question in a plain sentence.");
    }
}

/// Splits a message of several calls into one for each, followed by its own result.
pub(crate) fn one_call_a_message(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.tool_calls);
        let order: HashMap<_, _> = calls.iter().enumerate().map(|(at, call)| (call.id.clone(), at)).collect();
        let mut exchanges = Vec::new();
        for call in calls {
            let words = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            exchanges.push(vec![Message { tool_calls: vec![call], ..words }]);
        }
        let last = exchanges.len() - 1;
        while let Some(result) = messages.next_if(|next| next.role == Role::Tool) {
            let at = result.tool_call_id.as_ref().and_then(|id| order.get(id)).copied();
            exchanges[at.unwrap_or(last)].push(result);
        }
        split.extend(exchanges.into_iter().flatten());
    }
    split
}

/// Moves the words that came with calls to the end of their message's reasoning.
pub(crate) fn text_as_reasoning(messages: &mut [Message]) {
    for message in messages.iter_mut().filter(|it| !it.tool_calls.is_empty() && !it.content.is_empty()) {
        append(message.reasoning.get_or_insert_default(), "\n\n", &std::mem::take(&mut message.content));
    }
}

/// Turns each run of results into one user message.
pub(crate) fn results_as_user_text(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten = Vec::with_capacity(messages.len());
    for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        if run[0].role != Role::Tool {
            rewritten.extend_from_slice(run);
            continue;
        }
        // Plain words, since a model that was not trained on tags around results echoes them.
        let describe = |result: &Message| match &result.name {
            Some(name) => format!("The function {name} returned:\n{}", result.content),
            None => format!("The function returned:\n{}", result.content),
        };
        rewritten.push(Message::new(Role::User, run.iter().map(describe).collect::<Vec<_>>().join("\n\n")));
    }
    rewritten
}

/// Moves system text to where the template takes it, and makes roles alternate if it demands that.
pub(crate) fn fit_roles(messages: Vec<Message>, abilities: &Abilities) -> Vec<Message> {
    let mut fitted: Vec<Message> = Vec::with_capacity(messages.len());
    let mut after_moved_system = false;
    let takes_system = abilities.system
        && (abilities.lone_system || messages.iter().any(|message| message.role == Role::User));
    for mut message in messages {
        let is_opening = fitted.last().is_none_or(|last| last.role == Role::System);
        let is_moved =
            message.role == Role::System && !(takes_system && (is_opening || abilities.late_system));
        if is_moved {
            message.role = Role::User;
        }
        if is_opening && message.role == Role::Assistant && !abilities.opening_reply {
            fitted.push(Message::new(Role::User, ""));
        }
        let must_join = match message.role {
            Role::System => !abilities.late_system,
            Role::User => after_moved_system || !abilities.repeated_role,
            Role::Assistant => !abilities.repeated_role,
            Role::Tool => false,
        };
        match fitted.last_mut() {
            Some(last) if must_join && last.role == message.role && last.tool_calls.is_empty() => {
                append(&mut last.content, "\n\n", &message.content);
                last.tool_calls = message.tool_calls;
            }
            _ => fitted.push(message),
        }
        after_moved_system = is_moved;
    }
    if abilities.forgets_system {
        system_before_last_question(&mut fitted);
    }
    fitted
}

/// Once the last question has calls or a reply after it, puts the system prompt at its start, as Mistral's encoder does.
fn system_before_last_question(messages: &mut Vec<Message>) {
    let Some(question) = messages.iter().rposition(|message| message.role == Role::User) else { return };
    if messages[0].role == Role::System && question + 1 < messages.len() {
        let mut text = std::mem::take(&mut messages[0].content);
        append(&mut text, "\n\n", &messages[question].content);
        messages[question].content = text;
        messages.remove(0);
    }
}
