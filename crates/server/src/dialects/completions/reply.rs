//! Converts a job's events to a completion, or to its chunks.

use pavio_api::{FinishReason, Usage};
use pavio_runtime::{Answer, Answers, EchoedPrompt, Event, ScoredToken};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::request::Options;
use crate::dialects::{Identity, Reply};
use crate::error::ApiError;
use crate::limits::MAX_CHOICES;
use crate::sse::{self, Frame, Framing};

/// A whole reply and a chunk have the same shape.
#[derive(Serialize)]
#[serde(tag = "object", rename = "text_completion")]
struct Completion<C> {
    id: String,
    created: u64,
    model: String,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Serialize)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<FinishReason>,
}

/// One entry a token in each list. A prompt's first token has nothing before it, and so no probability.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

impl Logprobs {
    fn push(&mut self, scored: &ScoredToken, offset: usize) {
        let name = scored.token.name().into_owned();
        let alternatives =
            scored.top.iter().map(|(token, logprob)| (token.name().into_owned(), (*logprob).into()));
        let mut top: Map<_, _> = alternatives.collect();
        top.insert(name.clone(), scored.logprob.into());
        self.tokens.push(name);
        // Widened as the map's values are, so that a client can compare the two for equality.
        self.token_logprobs.push(Some(scored.logprob.into()));
        self.top_logprobs.push(Some(top));
        self.text_offset.push(offset);
    }

    fn push_prompt(&mut self, prompt: &EchoedPrompt) {
        let Some(first) = &prompt.first_token else { return };
        let (mut rest, mut offset) = (prompt.text.as_bytes(), 0);
        // A tokenizer may add a start token or a leading space that the text does not have.
        let mut advance = |token: &[u8]| {
            let start = offset;
            if let Some(spelled) = [token, token.trim_ascii_start()].into_iter().find(|t| rest.starts_with(t))
            {
                rest = &rest[spelled.len()..];
                offset += num_chars(spelled);
            }
            start
        };
        self.text_offset.push(advance(&first.0));
        self.tokens.push(first.name().into_owned());
        self.token_logprobs.push(None);
        self.top_logprobs.push(None);
        for scored in &prompt.tokens {
            let offset = advance(&scored.token.0);
            self.push(scored, offset);
        }
    }
}

/// How many characters start in these bytes of UTF-8.
fn num_chars(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| **byte & 0xc0 != 0x80).count()
}

pub struct Writer {
    identity: Identity,
    options: Options,
    answers: Answers,
    /// Where each choice's next token starts.
    text_offsets: [usize; MAX_CHOICES],
}

impl Writer {
    pub fn new(identity: Identity, options: Options) -> Self {
        Self { identity, options, answers: Answers::default(), text_offsets: [0; MAX_CHOICES] }
    }

    /// Writes a whole answer, or the next part of one.
    fn choice(&mut self, index: usize, answer: Answer) -> CompletionChoice {
        let offset = &mut self.text_offsets[index];
        let (mut text, mut logprobs) = (answer.text, Logprobs::default());
        if let Some(prompt) = answer.prompt {
            *offset = prompt.text.chars().count();
            if self.options.echo {
                text.insert_str(0, &prompt.text);
                logprobs.push_prompt(&prompt);
            }
        }
        for scored in answer.tokens {
            let start = *offset;
            *offset += num_chars(&scored.token.0);
            logprobs.push(&scored, start);
        }
        CompletionChoice {
            index,
            text,
            logprobs: self.options.has_logprobs.then_some(logprobs),
            finish_reason: answer.finish_reason,
        }
    }

    fn completion<C>(&self, choices: Vec<C>, usage: Option<Usage>) -> Completion<C> {
        let Identity { id, created, model } = self.identity.clone();
        Completion { id, created, model, choices, usage }
    }
}

impl Reply for Writer {
    fn is_streamed(&self) -> bool {
        self.options.stream
    }

    fn collect(&mut self, event: Event) {
        self.answers.add(event);
    }

    fn whole(mut self, usage: Usage) -> impl Serialize {
        let Answers(answers) = std::mem::take(&mut self.answers);
        // Each becomes text before the next is made, since text is several times smaller.
        let choice = |(index, answer)| to_raw_value(&self.choice(index, answer)).expect("it is plain data");
        let choices: Vec<Box<RawValue>> = answers.into_iter().enumerate().map(choice).collect();
        self.completion(choices, Some(usage))
    }
}

impl Framing for Writer {
    fn write(&mut self, event: Event) -> Vec<Frame> {
        let mut part = Answer::default();
        part.add(event.piece);
        let choice = self.choice(event.choice, part);
        let has_tokens = choice.logprobs.as_ref().is_some_and(|logprobs| !logprobs.tokens.is_empty());
        if choice.text.is_empty() && !has_tokens && choice.finish_reason.is_none() {
            return Vec::new();
        }
        vec![sse::json(&self.completion(vec![choice], None))]
    }

    fn close(self, outcome: Result<Usage, ApiError>) -> Vec<Frame> {
        sse::done(outcome.map(|usage| {
            self.options.include_usage.then(|| self.completion::<CompletionChoice>(Vec::new(), Some(usage)))
        }))
    }
}
