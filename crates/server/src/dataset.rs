//! Writes the trail's conversations as TRL's SFT trainer reads them.
//!
//! Each turn of a conversation is a record that repeats the turns before it. A first pass keeps only hashes, and finds the
//! records that no other repeats. A second writes those.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::pin::pin;

use futures::TryStreamExt;
use pavio_chat::{Conversation, Message, Role, ToolCall, ToolChoice, json};
use pavio_ledger::{Dataset, Decimal, Entry, Filter, Ledger, Member, Order, Reading, Record, as_one_line};
use pavio_runtime::Input;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::compare::canonical;
use crate::error::ApiError;
use crate::recorded::{Confined, Recorded, Selection, Skipped};
use crate::routing::{Affinity, fraction};
use crate::upstream::write::{chat, without_empty};

type Hash = [u8; 32];

pub struct Options<'a> {
    pub name: &'a str,
    pub filter: Filter,
    /// The one that answered.
    pub model: Option<&'a str>,
    pub holdout_percent: Decimal,
    pub takes_redacted: bool,
    pub actor: &'a str,
}

/// What was written, which the caller has yet to put on record.
pub struct Export {
    pub dataset: Dataset,
    pub members: Vec<Member>,
    /// Records that another holds whole, and held-out requests that are also in the file for training.
    pub num_repeated: usize,
    pub skipped: Skipped,
}

/// A record, by the hashes of its conversation.
struct Outline {
    seq: i64,
    /// Of all but the last answer.
    prompt: Hash,
    whole: Hash,
    is_held_out: bool,
}

pub async fn export(
    ledger: &Ledger,
    options: Options<'_>,
    training: &mut impl Write,
    held_out: &mut impl Write,
) -> Result<Export, String> {
    let event =
        Entry::event("dataset_read", options.actor, json!({"name": options.name, "model": options.model}));
    let reading =
        ledger.begin_reading(options.filter.clone(), &event).await.map_err(|error| error.to_string())?;
    let exporter = Exporter { ledger, reading, options };
    let exported = async { exporter.write(exporter.choose().await?, training, held_out).await };
    exported.await.map_err(|error| error.message)
}

struct Exporter<'a> {
    ledger: &'a Ledger,
    reading: Reading,
    options: Options<'a>,
}

struct Chosen {
    /// By their records' numbers, each with whether it is held out.
    written: HashMap<i64, bool>,
    /// All that stands before an answer in the file for training.
    prompts: HashSet<Hash>,
    members: Vec<Member>,
    num_repeated: usize,
    skipped: Skipped,
}

impl Exporter<'_> {
    /// With its answer as its last message.
    async fn conversation(
        &self,
        record: &Record,
        skipped: &mut Skipped,
    ) -> Result<Option<Conversation>, ApiError> {
        let selection = Selection { model: self.options.model, takes_redacted: self.options.takes_redacted };
        let Some(Recorded { job, answer, .. }) = selection.read(self.ledger, record, skipped).await? else {
            return Ok(None);
        };
        let mut conversation = match job.input {
            Input::Chat(conversation) if conversation.images().next().is_none() => conversation,
            _ => {
                skipped.unsupported += 1;
                return Ok(None);
            }
        };
        let start = conversation.messages.pop_if(|_| conversation.continues_last).unwrap_or_default().content;
        let calls = answer.tool_calls.into_iter().map(|it| ToolCall {
            id: it.id,
            name: it.name,
            arguments: it.arguments,
        });
        conversation.messages.push(Message {
            reasoning: Some(answer.reasoning).filter(|text| !text.is_empty()),
            tool_calls: calls.collect(),
            ..Message::new(Role::Assistant, start + &answer.text)
        });
        if !conversation.messages.iter().all(is_worth_learning) {
            skipped.unsupported += 1;
            return Ok(None);
        }
        Ok(Some(conversation))
    }

    async fn choose(&self) -> Result<Chosen, ApiError> {
        let (mut outlines, mut skipped) = (Vec::new(), Skipped::default());
        // For training and held out: what stands before an answer, and what ends with one that is not the last.
        let (mut prompts, mut earlier_turns) = (HashSet::new(), [HashSet::new(), HashSet::new()]);
        let mut records = pin!(self.reading.records(Order::OldestFirst));
        while let Some(record) = records.try_next().await? {
            let Some(conversation) = self.conversation(&record, &mut skipped).await? else { continue };
            let (mut turns, is_held_out) = (turns(&conversation), self.is_held_out(&record, &conversation));
            prompts.extend(turns.iter().map(|(prompt, _)| *prompt).filter(|_| !is_held_out));
            let (prompt, whole) = turns.pop().expect("it ends with an answer");
            earlier_turns[usize::from(is_held_out)].extend(turns.into_iter().map(|(_, whole)| whole));
            outlines.push(Outline { seq: record.seq, prompt, whole, is_held_out });
        }

        let num_records = outlines.len();
        // A request that was trained on would flatter the model.
        outlines.retain(|it| !(it.is_held_out && prompts.contains(&it.prompt)));
        let mut seen = earlier_turns;
        let written = outlines.iter().filter(|it| seen[usize::from(it.is_held_out)].insert(it.whole));
        let written = HashMap::from_iter(written.map(|it| (it.seq, it.is_held_out)));
        let members =
            outlines.iter().map(|&Outline { seq, is_held_out, .. }| Member { seq, is_held_out }).collect();
        Ok(Chosen { num_repeated: num_records - written.len(), written, prompts, members, skipped })
    }

    /// By the subject, or else by the first question, so that all of either is on one side in every export.
    fn is_held_out(&self, record: &Record, conversation: &Conversation) -> bool {
        let question = conversation.messages.iter().find(|message| message.role == Role::User);
        let group = record.subject.as_deref().or(question.map(|message| message.content.as_str()));
        Affinity::new("holdout", group.unwrap_or_default()).draw("") < fraction(self.options.holdout_percent)
    }

    async fn write(
        &self,
        Chosen { written, prompts, members, num_repeated, skipped }: Chosen,
        training: &mut impl Write,
        held_out: &mut impl Write,
    ) -> Result<Export, ApiError> {
        let (mut hasher, mut counts, confined) =
            (Sha256::new(), [0, 0], Confined::keys_of(self.ledger).await?);
        let mut records = pin!(self.reading.records(Order::OldestFirst));
        while let Some(record) = records.try_next().await? {
            let Some(&is_held_out) = written.get(&record.seq) else { continue };
            // If it has been erased since, the ledger refuses the dataset.
            let Some(conversation) = self.conversation(&record, &mut Skipped::default()).await? else {
                continue;
            };
            let mut row = row(&conversation, is_held_out);
            if is_held_out {
                let num_trained =
                    turns(&conversation).iter().take_while(|(prompt, _)| prompts.contains(prompt)).count();
                if num_trained > 0 {
                    row["trained_turns"] = num_trained.into();
                }
            }
            if !confined.lets_leave(&record) {
                row["local_only"] = true.into();
            }
            let line = as_one_line(json::to_string(&row));
            let file: &mut dyn Write = if is_held_out { &mut *held_out } else { &mut *training };
            file.write_all(line.as_bytes())
                .map_err(|error| ApiError::internal(format!("cannot write: {error}")))?;
            counts[usize::from(is_held_out)] += 1;
            if !is_held_out {
                hasher.update(line);
            }
        }
        let dataset = Dataset {
            model: self.options.model.map(str::to_owned),
            conversations: counts[0],
            held_out_conversations: counts[1],
            records: members.len(),
            sha256: hex::encode(hasher.finalize()),
        };
        Ok(Export { dataset, members, num_repeated, skipped })
    }
}

/// False for an answer that is empty, or that has a call with broken arguments.
fn is_worth_learning(message: &Message) -> bool {
    let is_empty = message.content.trim().is_empty() && message.tool_calls.is_empty();
    !(message.role == Role::Assistant && is_empty)
        && message.tool_calls.iter().all(|call| arguments(call).is_some())
}

fn arguments(call: &ToolCall) -> Option<Value> {
    json::parse(if call.arguments.trim().is_empty() { "{}" } else { &call.arguments })
        .ok()
        .filter(Value::is_object)
}

/// For each answer, the hash of all before it and the hash with it. Clients send an answer back with other ids and
/// spacing, and without its reasoning, so those are left out.
fn turns(conversation: &Conversation) -> Vec<(Hash, Hash)> {
    let mut hasher =
        Sha256::new_with_prefix(json!(Vec::from_iter(conversation.tools.iter().map(chat::tool))).to_string());
    let mut turns = Vec::new();
    for Message { role, content, tool_calls, .. } in &conversation.messages {
        let before = hasher.clone().finalize().into();
        let calls = Vec::from_iter(tool_calls.iter().map(|call| (&call.name, canonical(&call.arguments))));
        hasher.update(json!([*role as u8, content.trim(), calls]).to_string());
        turns.extend((*role == Role::Assistant).then(|| (before, hasher.clone().finalize().into())));
    }
    turns
}

/// A held-out row also says what its last request demanded, for `pavio compare`.
fn row(conversation: &Conversation, is_held_out: bool) -> Value {
    let mut names = HashMap::new();
    let message = |message: &Message| {
        let mut written = chat::message(message);
        // Templates take arguments as a mapping, and some name a result after its function.
        for (index, call) in message.tool_calls.iter().enumerate() {
            written["tool_calls"][index]["function"]["arguments"] = arguments(call).into();
            names.insert(call.id.clone(), call.name.clone());
        }
        if let Some(name) = message.tool_call_id.as_ref().and_then(|id| names.get(id)) {
            written["name"] = json!(name);
        }
        written["reasoning_content"] = json!(message.reasoning);
        without_empty(written)
    };
    let mut row = json!({
        "messages": Vec::from_iter(conversation.messages.iter().map(message)),
        "tools": Vec::from_iter(conversation.tools.iter().map(chat::tool)),
    });
    if is_held_out {
        row["response_format"] = chat::response_format(&conversation.response_format);
        if conversation.tool_choice != ToolChoice::Auto {
            row["tool_choice"] = chat::tool_choice(&conversation.tool_choice);
        }
    }
    without_empty(row)
}
