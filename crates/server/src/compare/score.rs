//! How far a candidate's answer agrees with the reference.

use std::collections::BTreeMap;

use pavio_chat::{Conversation, ResponseFormat, json};
use serde_json::Value;

use crate::governance::Transcript;
use crate::recorded::is_whole;

/// The longest common subsequence takes time with the square of this.
const MAX_WORDS: usize = 4000;

/// Each is `None` where it does not apply. The numbers are from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scores {
    pub same_tool: Option<f64>,
    pub same_arguments: Option<f64>,
    pub valid: Option<f64>,
    pub same_fields: Option<f64>,
    pub closeness: Option<f64>,
    /// One word can turn a text around, so no closeness short of this is agreement.
    pub same_words: Option<bool>,
    pub judged: Option<Judgement>,
    pub is_whole: bool,
}

/// A judge's two verdicts on the candidate: 1 for better, 0.5 for as good, 0 for worse.
#[derive(Clone, Copy, Debug)]
pub struct Judgement(pub [f64; 2]);

impl Judgement {
    pub fn is_consistent(self) -> bool {
        self.0[0] == self.0[1]
    }

    pub fn mean(self) -> f64 {
        (self.0[0] + self.0[1]) / 2.0
    }
}

impl Scores {
    /// A candidate that failed is an empty transcript. Blocking.
    pub fn of(request: Option<&Conversation>, reference: &Transcript, candidate: &Transcript) -> Self {
        let (expected, made) = (calls(reference), calls(candidate));
        let mut scores = Self { is_whole: is_whole(candidate), ..Self::default() };
        if !expected.is_empty() || !made.is_empty() {
            let has_same_names = expected.iter().map(|(name, _)| name).eq(made.iter().map(|(name, _)| name));
            scores.same_tool = Some(f64::from(has_same_names));
            scores.same_arguments = (!expected.is_empty()).then_some(f64::from(expected == made));
        }
        if expected.is_empty() {
            // A client that got bare JSON cannot read it in a fence.
            let is_fenced = without_fence(&reference.text) != reference.text;
            let given = if is_fenced { without_fence(&candidate.text) } else { &candidate.text };
            match structured(without_fence(&reference.text)) {
                Some(fields) => scores.same_fields = Some(same_fields(&fields, structured(given).as_ref())),
                None => {
                    let [expected, given] = [&reference.text, &candidate.text].map(|text| words(text));
                    (scores.closeness, scores.same_words) =
                        (Some(closeness(&expected, &given)), Some(expected == given));
                }
            }
        }
        scores.valid = request.and_then(|request| is_valid(request, reference, candidate)).map(f64::from);
        scores
    }

    /// Whether a client could have had either answer.
    pub fn agrees(&self) -> bool {
        let is_exact =
            [self.same_tool, self.same_arguments, self.same_fields].into_iter().flatten().all(|it| it == 1.0);
        let is_judged_as_good = self.judged.is_some_and(|it| it.0.iter().all(|verdict| *verdict >= 0.5));
        let is_as_good = self.same_words != Some(false) || is_judged_as_good;
        self.is_whole && is_exact && is_as_good
    }

    /// Whether both sides gave a whole free text, which a judge can read.
    pub fn is_free_text(&self) -> bool {
        self.closeness.is_some() && self.same_tool.is_none() && self.is_whole
    }

    /// Lower is worse.
    pub fn rank(&self) -> f64 {
        let all = [
            self.same_tool,
            self.same_arguments,
            self.same_fields,
            self.closeness,
            self.judged.map(Judgement::mean),
        ];
        all.iter().flatten().sum::<f64>() / all.iter().flatten().count().max(1) as f64
    }
}

/// Names and arguments, in an order of their own.
fn calls(answer: &Transcript) -> Vec<(&str, String)> {
    let mut calls =
        Vec::from_iter(answer.tool_calls.iter().map(|it| (it.name.as_str(), canonical(&it.arguments))));
    calls.sort();
    calls
}

/// Arguments without what JSON leaves free: spacing, escapes, the order of keys, and the way to write a number.
pub fn canonical(arguments: &str) -> String {
    let parsed = json::parse(if arguments.trim().is_empty() { "{}" } else { arguments });
    parsed.map_or_else(|_| arguments.to_owned(), |value| format!("{:?}", leaves(&value)))
}

/// By their paths.
fn leaves(value: &Value) -> BTreeMap<String, String> {
    let (mut leaves, mut unread) = (BTreeMap::new(), vec![(String::new(), value)]);
    while let Some((path, value)) = unread.pop() {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                unread.extend(fields.iter().map(|(key, field)| (format!("{path}.{key:?}"), field)));
            }
            Value::Array(items) if !items.is_empty() => {
                unread
                    .extend(items.iter().enumerate().map(|(index, item)| (format!("{path}[{index}]"), item)));
            }
            Value::Number(number) if number.is_f64() => {
                _ = leaves.insert(path, number.as_f64().unwrap_or_default().to_string())
            }
            leaf => _ = leaves.insert(path, leaf.to_string()),
        }
    }
    leaves
}

fn without_fence(text: &str) -> &str {
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    fenced.map_or(text, |inner| inner.trim_start_matches("json"))
}

/// The object or list that a text is.
fn structured(text: &str) -> Option<Value> {
    json::parse(text).ok().filter(|it| it.is_object() || it.is_array())
}

/// The share of either's fields that both have with the same value.
fn same_fields(reference: &Value, candidate: Option<&Value>) -> f64 {
    let (expected, given) = (leaves(reference), candidate.map(leaves).unwrap_or_default());
    let num_same = expected.iter().filter(|(path, value)| given.get(*path) == Some(value)).count();
    let num_added = given.keys().filter(|path| !expected.contains_key(*path)).count();
    num_same as f64 / (expected.len() + num_added) as f64
}

/// ROUGE-L: the F1 score of the longest common subsequence of words.
fn closeness(expected: &[String], given: &[String]) -> f64 {
    let [expected, given] = [expected, given].map(|words| &words[..words.len().min(MAX_WORDS)]);
    if expected.is_empty() || given.is_empty() {
        return f64::from(expected == given);
    }
    let mut lengths = vec![0_usize; given.len() + 1];
    for word in expected {
        let mut diagonal = 0;
        for (index, other) in given.iter().enumerate() {
            let longest = if word == other { diagonal + 1 } else { lengths[index].max(lengths[index + 1]) };
            diagonal = std::mem::replace(&mut lengths[index + 1], longest);
        }
    }
    2.0 * lengths[given.len()] as f64 / (expected.len() + given.len()) as f64
}

/// In lower case, and without the marks that end a sentence or stress a word. A number keeps its sign and its decimals.
fn words(text: &str) -> Vec<String> {
    let bare = text.split_whitespace().map(|word| {
        word.trim_start_matches(['"', '*']).trim_end_matches(['"', '*', '.', ',', ';', ':', '!', '?'])
    });
    bare.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// `None` if no schema applies to what the candidate gave or should have given.
fn is_valid(request: &Conversation, reference: &Transcript, candidate: &Transcript) -> Option<bool> {
    let fits = |text: &str, schema: Option<&Value>| {
        let Ok(value) = serde_json::from_str::<Value>(text) else { return Some(false) };
        schema.map_or(Some(value.is_object()), |schema| {
            Some(jsonschema::validator_for(schema).ok()?.is_valid(&value))
        })
    };
    if !candidate.tool_calls.is_empty() {
        let fitting = candidate.tool_calls.iter().map(|call| {
            match request.tools.iter().find(|it| it.name == call.name) {
                Some(tool) => fits(&call.arguments, tool.parameters.as_ref()),
                None => Some(false),
            }
        });
        return Some(fitting.collect::<Option<Vec<_>>>()?.into_iter().all(|fits| fits));
    }
    match &request.response_format {
        ResponseFormat::JsonSchema { schema, .. } => fits(&candidate.text, Some(schema)),
        ResponseFormat::JsonObject => fits(&candidate.text, None),
        _ => (!reference.tool_calls.is_empty() && !is_whole(candidate)).then_some(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in Lin (2004), "ROUGE", section 3.1.
    #[test]
    fn closeness_is_rouge_l() {
        let (reference, closeness) =
            ("police killed the gunman", |one, other| closeness(&words(one), &words(other)));
        assert_eq!(closeness(reference, "Police kill the gunman."), 0.75);
        assert_eq!(closeness(reference, "the gunman kill police"), 0.5);
        assert_eq!(
            (closeness("Ação!", "ação"), closeness("👍", "👎"), closeness(reference, "")),
            (1.0, 0.0, 0.0)
        );
    }

    #[test]
    fn an_answer_that_a_client_would_take_otherwise_disagrees() {
        let agrees = |reference: &str, candidate: &str| {
            let finish_reason = Some(pavio_api::FinishReason::Stop);
            let said = |text: &str| Transcript {
                text: text.into(),
                finish_reason: finish_reason.clone(),
                ..Transcript::default()
            };
            Scores::of(None, &said(reference), &said(candidate)).agrees()
        };
        let (approved, fenced) =
            ("The refund is approved, and we will send it to you today.", "```json\n{\"a\": 1}\n```");
        assert!(agrees("Sim.", "**sim**") && agrees(fenced, r#"{"a":1}"#) && agrees(fenced, fenced));
        assert!(!agrees("5", "-5") && !agrees("0.5", ".5 5") && !agrees(r#"{"a": 1}"#, fenced));
        assert!(!agrees(approved, &approved.replace("is", "is not")));
    }

    #[test]
    fn arguments_are_the_same_however_they_are_written() {
        assert_eq!(canonical(r#"{"b": [1.0, "\u00e9"], "a": {}}"#), canonical(r#"{"a":{},"b":[1,"é"]}"#));
        assert_eq!(canonical(""), canonical("{}"));
        for (one, other) in
            [(r#"{"a":1}"#, r#"{"a":"1"}"#), ("[1,2]", "[2,1]"), (r#"{"a":{"b":1}}"#, r#"{"a.b":1}"#)]
        {
            assert_ne!(canonical(one), canonical(other));
        }
        assert_ne!(canonical("[12345678901234567890123]"), canonical("[12345678901234567890124]"));
    }
}
