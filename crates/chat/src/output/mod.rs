//! The reply. One state machine, [`Parser`], reads it a character at a time, so how it is cut into tokens cannot
//! matter. The constraint and the stop check each run one too, and so agree with what the user is sent.

mod calls;
mod constraint;
mod marked;
mod parser;
mod watch;

use std::sync::Arc;

pub use constraint::Constraint;
pub use parser::Parser;

use crate::TokenId;
use crate::framing::{self, Channel, Framing};
use crate::grammar::{CallGrammar, Crossings, Grammar};
use crate::vocabulary::Vocabulary;

/// Reasoning leaves the answer half of the reply's tokens, or this many if that is fewer.
const ANSWER_TOKENS: usize = 4096;

/// A piece of the reply. Text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// `index` counts from 0. The caller makes the id. Calls never interleave.
    CallStart {
        index: usize,
        name: String,
    },
    /// A whole call's pieces join to a JSON object, `{}` at least.
    CallArguments {
        index: usize,
        text: String,
    },
}

/// What a request's reply may hold.
pub(crate) struct Plan {
    pub vocabulary: Arc<Vocabulary>,
    pub start: Start,
    pub stop: Vec<String>,
    pub reasoning: Option<Reasoning>,
    /// `None` for free text.
    pub answer: Option<Arc<Grammar>>,
    pub calls: Option<Calls>,
}

/// Where a reply begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    Turn,
    WithinTurn,
    /// After a prompt that no template wrote.
    Raw,
}

impl Plan {
    fn framing(&self) -> Option<&'static Framing> {
        Some(self.reasoning.as_ref()?.tokens.framing)
    }

    fn has_channels(&self) -> bool {
        self.framing().is_some_and(Framing::has_channels)
    }
}

pub(crate) struct Calls {
    pub grammar: Arc<CallGrammar>,
    pub required: bool,
}

pub(crate) struct Reasoning {
    tokens: Arc<ThinkTokens>,
    /// Whether the template opened it. If not, the model may.
    pub is_open: bool,
}

impl Reasoning {
    /// `None` if the template closed the reasoning, which is how it switches it off.
    pub fn after(prompt: &str, tokens: &Arc<ThinkTokens>) -> Option<Self> {
        let prompt = prompt.trim_end();
        let Framing { open, close, .. } = tokens.framing;
        (!prompt.ends_with(close)).then(|| Self { tokens: tokens.clone(), is_open: prompt.ends_with(open) })
    }
}

/// The tokens around a model's reasoning.
pub(crate) struct ThinkTokens {
    framing: &'static Framing,
    open: Vec<TokenId>,
    /// Forced when the budget is spent.
    close: Vec<TokenId>,
    /// What a model writes between its reasoning and its answer.
    line_breaks: Vec<TokenId>,
    /// The tokens that would close the reasoning and begin the answer at once, out of a grammar's reach.
    overruns: Crossings,
    /// These two serve a framing with channels.
    next_message: Vec<TokenId>,
    headers: Vec<(Vec<TokenId>, Channel)>,
}

impl ThinkTokens {
    pub fn new(framing: &'static Framing, vocabulary: &Vocabulary) -> Self {
        let is_line_break = |&id: &TokenId| matches!(vocabulary.reply_bytes(id), b"\n" | b"\n\n");
        let encode = |text: &str| vocabulary.encode_continuation(text).unwrap_or_default();
        let is_overrun = |text: &[u8]| {
            // Only a header may follow the end of a message, with no layout between.
            let written = if framing.has_channels() { text } else { text.trim_ascii_end() };
            written.len() > framing.close.len()
        };
        Self {
            framing,
            open: vocabulary.encode(framing.open, false).unwrap_or_default(),
            close: encode(framing.usual_close),
            line_breaks: (0..vocabulary.len() as TokenId).filter(is_line_break).collect(),
            overruns: Crossings::new(&[framing.close], vocabulary, is_overrun),
            next_message: encode(framing::NEXT_MESSAGE),
            headers: framing::headers().map(|(text, channel)| (encode(text), channel)).collect(),
        }
    }
}

/// Makes what each of a request's choices needs.
#[derive(Clone)]
pub struct Output {
    plan: Arc<Plan>,
    reasoning_budget: usize,
}

impl Output {
    pub(crate) fn new(plan: Plan, reasoning_budget: usize) -> Self {
        Self { plan: Arc::new(plan), reasoning_budget }
    }

    /// Shortens the reasoning so that an answer fits in a reply of `max_tokens`, such as what the context leaves.
    pub fn fit_reasoning(&mut self, max_tokens: usize) {
        self.reasoning_budget = self.reasoning_budget.min(max_tokens - ANSWER_TOKENS.min(max_tokens / 2));
    }

    /// False if the model may write anything.
    pub fn is_constrained(&self) -> bool {
        let Plan { reasoning, answer, calls, .. } = &*self.plan;
        reasoning.is_some() || answer.is_some() || calls.is_some()
    }

    pub fn constraint(&self) -> Option<Constraint> {
        self.is_constrained().then(|| Constraint::new(self.plan.clone(), self.reasoning_budget))
    }

    /// `None` if there are no stop strings.
    pub fn stop_check(&self) -> Option<StopCheck> {
        (!self.plan.stop.is_empty()).then(|| StopCheck(self.parser()))
    }

    pub fn parser(&self) -> Parser {
        Parser::new(self.plan.clone())
    }
}

/// Tells the engine when the answer has reached a stop string.
pub struct StopCheck(Parser);

impl StopCheck {
    pub fn stops_after(&mut self, token: TokenId) -> bool {
        self.0.push(token);
        self.0.stop_string().is_some()
    }
}
