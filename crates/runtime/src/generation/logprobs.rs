//! Tokens with their log-probabilities, released together with the text that they spell.

use std::borrow::Cow;
use std::collections::VecDeque;

use pavio_api::{TokenLogprob, TopLogprob};
use pavio_chat::Chat;
use pavio_engine::{Logprobs, TokenId};

/// JSON has no infinity, and this is what OpenAI writes for an impossible token.
const MIN_LOGPROB: f32 = -9999.0;

/// A token's bytes.
pub struct Token(pub Vec<u8>);

impl Token {
    pub fn new(chat: &Chat, id: TokenId) -> Self {
        Self(chat.token_bytes(id).to_vec())
    }

    /// Its text, or `bytes:\xf0\x9f` if it holds part of a character, so that no two tokens share a name.
    pub fn name(&self) -> Cow<'_, str> {
        str::from_utf8(&self.0).map_or_else(|_| format!("bytes:{}", self.0.escape_ascii()).into(), Cow::from)
    }
}

pub struct ScoredToken {
    pub token: Token,
    pub logprob: f32,
    /// Likeliest first.
    pub top: Vec<(Token, f32)>,
}

impl ScoredToken {
    pub fn new(chat: &Chat, id: TokenId, logprobs: Logprobs) -> Self {
        let top =
            logprobs.top.into_iter().map(|(id, logprob)| (Token::new(chat, id), logprob.max(MIN_LOGPROB)));
        Self { token: Token::new(chat, id), logprob: logprobs.logprob.max(MIN_LOGPROB), top: top.collect() }
    }
}

impl From<ScoredToken> for TokenLogprob {
    fn from(scored: ScoredToken) -> Self {
        let alternative = |(token, logprob): (Token, f32)| {
            let mut wire = TopLogprob::default();
            wire.token = token.name().into_owned();
            wire.logprob = logprob;
            wire.bytes = Some(token.0);
            wire
        };
        let mut wire = Self::default();
        wire.token = scored.token.name().into_owned();
        wire.logprob = scored.logprob;
        wire.bytes = Some(scored.token.0);
        wire.top_logprobs = scored.top.into_iter().map(alternative).collect();
        wire
    }
}

/// Tokens whose text the parser has not yet given. Holding them keeps a stop string, reasoning and calls out of the
/// answer's log-probabilities.
#[derive(Default)]
pub struct Unsent {
    /// Each with the offset in `bytes` at which it starts.
    tokens: VecDeque<(usize, ScoredToken)>,
    bytes: Vec<u8>,
    /// How many of `bytes` are accounted for.
    cursor: usize,
    /// The last piece was reasoning or a call, so what comes before the next text is their markup.
    is_outside_answer: bool,
}

impl Unsent {
    pub fn push(&mut self, scored: ScoredToken) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&scored.token.0);
        self.tokens.push_back((start, scored));
    }

    /// The tokens that start before the end of `text`, which the parser has just given.
    pub fn take_through(&mut self, text: &str) -> Vec<ScoredToken> {
        let rest = &self.bytes[self.cursor..];
        // Text is not found if the parser replaced bytes that are not UTF-8. It then stands for all that is held.
        let (start, end) = match rest.windows(text.len().max(1)).position(|window| window == text.as_bytes())
        {
            Some(offset) => (self.cursor + offset, self.cursor + offset + text.len()),
            None => (self.cursor, self.bytes.len()),
        };
        self.cursor = end;
        let skip_markup = std::mem::take(&mut self.is_outside_answer);
        let count = self.tokens.partition_point(|(offset, _)| *offset < end);
        let is_markup =
            |offset: usize, scored: &ScoredToken| skip_markup && offset + scored.token.0.len() <= start;
        self.tokens
            .drain(..count)
            .filter(|(offset, scored)| !is_markup(*offset, scored))
            .map(|t| t.1)
            .collect()
    }

    /// Drops all but the newest token, which may also hold the start of more text.
    pub fn leave_answer(&mut self) {
        self.tokens.drain(..self.tokens.len().saturating_sub(1));
        self.cursor = self.tokens.front().map_or(self.cursor, |(offset, _)| self.cursor.max(*offset));
        self.is_outside_answer = true;
    }

    pub fn take_rest(&mut self) -> Vec<ScoredToken> {
        self.tokens.drain(..).filter(|_| !self.is_outside_answer).map(|(_, scored)| scored).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(unsent: &mut Unsent, tokens: &[&[u8]]) {
        for bytes in tokens {
            unsent.push(ScoredToken { token: Token(bytes.to_vec()), logprob: -1.0, top: Vec::new() });
        }
    }

    fn names(tokens: Vec<ScoredToken>) -> Vec<String> {
        tokens.iter().map(|scored| scored.token.name().into_owned()).collect()
    }

    #[test]
    fn tokens_of_a_possible_stop_string_wait_for_their_text() {
        let mut unsent = Unsent::default();
        push(&mut unsent, &[b"go", b" ST"]);
        assert_eq!(names(unsent.take_through("go ")), ["go", " ST"]);
        push(&mut unsent, &[b"OP", b"S", b"STOP"]);
        assert_eq!(names(unsent.take_through("STOPS")), ["OP", "S"]);
    }

    #[test]
    fn a_character_comes_with_all_its_byte_tokens() {
        let mut unsent = Unsent::default();
        push(&mut unsent, &[b"\xf0\x9f", b"\x99", b"\x82"]);
        assert_eq!(names(unsent.take_through("🙂")), [r"bytes:\xf0\x9f", r"bytes:\x99", r"bytes:\x82"]);
    }

    #[test]
    fn reasoning_and_its_markup_are_left_out() {
        let mut unsent = Unsent::default();
        push(&mut unsent, &[b"<think>", b"hm"]);
        unsent.leave_answer();
        push(&mut unsent, &[b"</think>", b"\n\n", b"Yes"]);
        assert_eq!(names(unsent.take_through("Yes")), ["Yes"]);
    }
}
