//! The ways in which models set their reasoning apart from their answer.

use crate::ToolFormat;
use crate::vocabulary::Vocabulary;

#[derive(PartialEq, Eq)]
pub(crate) struct Framing {
    pub open: &'static str,
    pub close: &'static str,
    /// `close` with the layout that a model gives it.
    pub usual_close: &'static str,
}

pub(crate) const THINK: Framing =
    Framing { open: "<think>", close: "</think>", usual_close: "\n</think>\n\n" };
const GEMMA4: Framing =
    Framing { open: "<|channel>thought", close: "<channel|>", usual_close: "\n<channel|>" };
/// A reply is a run of messages, each under a header that names its channel. `close` ends any of them.
pub(crate) const HARMONY: Framing =
    Framing { open: "<|channel|>analysis<|message|>", close: "<|end|>", usual_close: "<|end|>" };

/// What Harmony writes before every header but the first, for which the prompt has it.
pub(crate) const NEXT_MESSAGE: &str = "<|start|>assistant";

/// What a message of Harmony holds, in the order in which they may come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Channel {
    Reasoning,
    /// Words for the user before a call.
    Preamble,
    Call,
    Answer,
}

/// The headers of Harmony's messages. That of a call goes on in its grammar.
pub(crate) fn headers() -> impl Iterator<Item = (&'static str, Channel)> {
    let of_text = [
        (HARMONY.open, Channel::Reasoning),
        ("<|channel|>commentary<|message|>", Channel::Preamble),
        ("<|channel|>final<|message|>", Channel::Answer),
        ("<|channel|>final <|constrain|>json<|message|>", Channel::Answer),
    ];
    let of_calls = ToolFormat::Harmony.syntax().triggers.iter().map(|&trigger| (trigger, Channel::Call));
    of_text.into_iter().chain(of_calls)
}

impl Framing {
    /// `None` for a model that does not reason.
    pub fn of(templates: &[&str], format: ToolFormat, vocabulary: &Vocabulary) -> Option<&'static Self> {
        if format == ToolFormat::Harmony {
            return Some(&HARMONY);
        }
        [&THINK, &GEMMA4].into_iter().find(|Self { open, close, .. }| {
            templates.iter().any(|source| source.contains(open) || source.contains(close))
                || vocabulary.added_tokens().any(|(text, _)| text == *open)
        })
    }

    pub fn has_channels(&self) -> bool {
        *self == HARMONY
    }

    /// Text that holds every marker which a reply may have.
    pub fn markup(&self) -> String {
        let mut markup = [self.open, self.close].concat();
        if self.has_channels() {
            markup.extend(headers().map(|(header, _)| header).chain([NEXT_MESSAGE]));
        }
        markup
    }
}
