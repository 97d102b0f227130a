//! The requests of a comparison, from the trail or from a file.

use std::collections::VecDeque;

use pavio_api::FinishReason;
use pavio_chat::{Conversation, ImageSource, Message, Role, ToolChoice};
use pavio_ledger::{Record, Subjects, Timestamp, Tokens};
use pavio_runtime::{Input, Job, Prompt};
use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::sample::Turn;
use crate::body::{self, Body};
use crate::dialects;
use crate::error::ApiError;
use crate::governance::{ToolCall, Transcript, subjects_in};
use crate::limits::MAX_BODY_BYTES;
use crate::recorded::Recorded;
use crate::upstream::Wire;

/// What a model said to a request.
#[derive(Default)]
pub struct Answer {
    pub transcript: Transcript,
    /// Neither is known of an answer in a file.
    pub elapsed_ms: Option<u64>,
    pub tokens: Option<Tokens>,
}

pub struct Case {
    /// A record's id, or a place in the file.
    pub label: String,
    /// `None` for a record.
    line: Option<usize>,
    pub subjects: Subjects,
    pub time: Timestamp,
    /// Whether an upstream may be its judge.
    pub may_leave: bool,
    pub job: Job,
    /// `None` for a line that ends with a question.
    pub reference: Option<Answer>,
}

impl Case {
    pub fn of_record(
        record: &Record,
        Recorded { request, job, answer }: Recorded,
        may_leave: bool,
    ) -> Result<Self, ApiError> {
        let reference = Answer {
            transcript: answer,
            elapsed_ms: Some(request.timings.total_ms),
            tokens: Some(request.tokens),
        };
        Ok(Self {
            label: record.id.clone(),
            line: None,
            subjects: record.subjects()?,
            time: record.time,
            may_leave,
            job: with_one_choice(job),
            reference: Some(reference),
        })
    }

    pub fn is_recorded(&self) -> bool {
        self.line.is_none()
    }

    pub fn turn(&self) -> Turn {
        let parts = match &self.job.input {
            Input::Chat(chat) => Vec::from_iter(chat.messages.iter().map(digest_of_message)),
            Input::Raw { prompts, .. } => Vec::from_iter(prompts.iter().map(digest_of_prompt)),
        };
        let messages = self.conversation().map_or(&[][..], |chat| &chat.messages);
        let is_answered =
            |pair: &[Message]| pair[0].role != Role::Assistant && pair[1].role == Role::Assistant;
        let answered = messages.windows(2).zip(&parts).rev().filter(|(pair, _)| is_answered(pair));
        Turn {
            digest: Sha256::digest(parts.as_flattened()).into(),
            questions: parts
                .last()
                .into_iter()
                .chain(answered.map(|(_, part)| part).take(2))
                .copied()
                .collect(),
            order: (self.time, self.line, parts.len()),
        }
    }

    pub fn conversation(&self) -> Option<&Conversation> {
        match &self.job.input {
            Input::Chat(conversation) => Some(conversation),
            Input::Raw { .. } => None,
        }
    }
}

fn digest_of_message(message: &Message) -> [u8; 32] {
    let mut hasher = Sha256::new_with_prefix(&message.content);
    for image in &message.images {
        match &image.source {
            ImageSource::Bytes(bytes) => hasher.update(bytes),
            ImageSource::Url(name) | ImageSource::File(name) => hasher.update(name),
        }
    }
    hasher.finalize().into()
}

fn digest_of_prompt(prompt: &Prompt) -> [u8; 32] {
    match prompt {
        Prompt::Text(text) => Sha256::digest(text).into(),
        Prompt::Tokens(tokens) => Sha256::digest(format!("{tokens:?}")).into(),
    }
}

fn with_one_choice(mut job: Job) -> Job {
    (job.sampling.n, job.logprobs) = (1, None);
    if let Input::Raw { prompts, echo, .. } = &mut job.input {
        prompts.truncate(1);
        *echo = false;
    }
    job
}

/// The lines of a file that are not blank, each with its number.
pub fn lines(file: &[u8]) -> impl Iterator<Item = (usize, &[u8])> + Send {
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    (1..).zip(file.split(|byte| *byte == b'\n')).filter(|(_, line)| !line.trim_ascii().is_empty())
}

/// What `pavio dataset export` says of a row.
#[derive(Deserialize)]
struct Marks {
    #[serde(default)]
    local_only: bool,
    /// How many of its first answers are also in the file for training.
    #[serde(default)]
    trained_turns: usize,
}

/// One line of a file: a request of Chat Completions, whose assistant's turns are the answers to compare with.
pub struct Line {
    number: usize,
    marks: Marks,
    subjects: Subjects,
    job: Job,
    conversation: Conversation,
}

impl Line {
    /// Blocking.
    pub fn read(number: usize, bytes: &[u8]) -> Result<Self, ApiError> {
        let within_line = |error: ApiError| {
            let message = format!(
                r#"line {number}: {}. A line is an object such as {{"messages": [{{"role": "user", "content": "Hi"}}]}}, in UTF-8"#,
                error.message
            );
            ApiError::bad_request("invalid_file", "file", message)
        };
        if bytes.len() > MAX_BODY_BYTES {
            return Err(within_line(body::too_large(format!(
                "it is larger than {} MiB",
                MAX_BODY_BYTES >> 20
            ))));
        }
        body::object(bytes).and_then(|fields| Self::of_fields(number, fields)).map_err(within_line)
    }

    fn of_fields(number: usize, mut fields: Map<String, Value>) -> Result<Self, ApiError> {
        // TRL's other form of a conversation.
        if let (Some(Value::Array(prompt)), Some(Value::Array(completion))) =
            (fields.get("prompt"), fields.get("completion"))
        {
            fields.insert("messages".into(), [&prompt[..], completion].concat().into());
        }
        fields.insert("model".into(), "".into());
        let (body, mut subjects) = (Body::new(fields, Default::default()), Subjects::default());
        subjects_in(body.fields(), false, |found| subjects.extend(found))?;
        let marks = body.read()?;
        let mut job = with_one_choice(dialects::read_alone(Wire::Chat.route(), body)?.job);
        job.sampling.tuning.temperature.get_or_insert(0.0);
        let Input::Chat(conversation) = &mut job.input else {
            unreachable!("this dialect has only conversations")
        };
        let mut conversation = std::mem::take(conversation);
        if conversation
            .messages
            .first()
            .is_none_or(|first| first.role == Role::Assistant && conversation.messages.len() == 1)
        {
            return Err(ApiError::invalid("messages", "it asks nothing"));
        }
        give_ids(&mut conversation.messages);
        Ok(Self { number, marks, subjects, job, conversation })
    }

    /// Whether it ends with a question.
    pub fn is_unanswered(&self) -> bool {
        self.conversation.messages.last().is_some_and(|last| last.role != Role::Assistant)
    }

    /// One for each answer that follows a question or a result, and one for a question at its end.
    pub fn cases(self, time: Timestamp) -> impl Iterator<Item = Case> + Send {
        let messages = &self.conversation.messages;
        let is_answer = |end: usize| messages.get(end).is_none_or(|it| it.role == Role::Assistant);
        let is_asked = |end: usize| matches!(messages[end - 1].role, Role::User | Role::Tool);
        let ends = Vec::from_iter((1..=messages.len()).filter(|end| is_answer(*end) && is_asked(*end)));
        let num_cases = ends.len();
        let num_answers_before =
            |end: usize| messages[..end].iter().filter(|it| it.role == Role::Assistant).count();
        let num_trained =
            ends.iter().take_while(|end| num_answers_before(**end) < self.marks.trained_turns).count();
        (1..).zip(ends).skip(num_trained).map(move |(turn, end)| {
            let mut request = self.conversation.clone();
            let answer = request.messages.drain(end..).next();
            // What the line demands is what its last request did.
            if turn < num_cases {
                (request.tool_choice, request.response_format) = (ToolChoice::Auto, Default::default());
            }
            Case {
                label: format!("line {}, turn {turn}", self.number),
                line: Some(self.number),
                subjects: self.subjects.clone(),
                time,
                may_leave: !self.marks.local_only,
                job: Job { input: Input::Chat(request), ..self.job.clone() },
                reference: answer
                    .map(|answer| Answer { transcript: transcript(answer), ..Answer::default() }),
            }
        })
    }
}

/// TRL's conversations have no ids, and their results follow the order of the calls.
fn give_ids(messages: &mut [Message]) {
    let mut unanswered = VecDeque::new();
    for (turn, message) in messages.iter_mut().enumerate() {
        for (index, call) in message.tool_calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty())
        {
            call.id = format!("call_{turn}_{index}");
            unanswered.push_back(call.id.clone());
        }
        if message.role == Role::Tool && message.tool_call_id.is_none() {
            message.tool_call_id = unanswered.pop_front();
        }
    }
}

fn transcript(Message { content, tool_calls, .. }: Message) -> Transcript {
    let calls =
        tool_calls.into_iter().map(|it| ToolCall { id: it.id, name: it.name, arguments: it.arguments });
    Transcript {
        text: content,
        tool_calls: calls.collect(),
        finish_reason: Some(FinishReason::Stop),
        ..Transcript::default()
    }
}
