//! A file of cases, and whether a run meets one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use fancy_regex::Regex;
use pavio_agent::{Outcome, Run, ToolCall};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    id: Option<Value>,
    pub question: String,
    /// The report has a score for each.
    pub group: Option<String>,
    /// Each attempt gets a copy of it as its root.
    pub folder: Option<PathBuf>,
    pub expect: Expectation,
    #[serde(skip)]
    line: usize,
    /// Of its line. A case that was edited is another case.
    #[serde(skip)]
    pub digest: String,
}

/// All of it must hold. An unknown field is refused, as a misspelt check would always pass.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expectation {
    equals: Option<String>,
    #[serde(deserialize_with = "one_or_more")]
    contains: Vec<String>,
    #[serde(deserialize_with = "patterns")]
    pattern: Vec<Regex>,
    #[serde(deserialize_with = "whole_words")]
    words: Vec<Regex>,
    #[serde(deserialize_with = "whole_patterns")]
    word_pattern: Vec<Regex>,
    #[serde(deserialize_with = "patterns")]
    not_pattern: Vec<Regex>,
    #[serde(deserialize_with = "present")]
    value: Option<Value>,
    /// In this order, with any others between. An empty list expects none at all.
    #[serde(deserialize_with = "calls")]
    tools: Option<Vec<ExpectedCall>>,
    /// It runs in the shell's sandbox after the run, and must succeed.
    pub command: Option<String>,
    /// Files of the folder that the run must leave as they are, such as the tests.
    #[serde(deserialize_with = "one_or_more")]
    pub unchanged: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExpectedCall {
    /// `*` is any.
    name: String,
    arguments: Option<Value>,
}

fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

fn as_list<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Value>, D::Error> {
    Ok(match Value::deserialize(from)? {
        Value::Array(items) => items,
        one => vec![one],
    })
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let text = |item: Value| match item {
        Value::String(text) if !text.trim().is_empty() => Ok(text.nfc().collect()),
        Value::Number(number) => Ok(number.to_string()),
        other => Err(serde::de::Error::custom(format!("{other} is no text to look for"))),
    };
    as_list(from)?.into_iter().map(text).collect()
}

fn compile<'de, D: Deserializer<'de>>(from: D, wrap: fn(&str) -> String) -> Result<Vec<Regex>, D::Error> {
    let compile = |text: String| {
        Regex::new(&wrap(&text))
            .map_err(|error| serde::de::Error::custom(format!("{text:?} is no pattern: {error}")))
    };
    one_or_more(from)?.into_iter().map(compile).collect()
}

fn patterns<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Regex>, D::Error> {
    compile(from, str::to_owned)
}

/// The guards keep 5 from matching in 5103, -5, 0.5 or 5.25.
fn as_whole(pattern: &str) -> String {
    format!(r"(?i)(?<!\w)(?<!\d[.,])(?<!\W-)(?<!^-)(?:{pattern})(?:[.,]0+)?(?!\w)(?![.,]\d)")
}

fn whole_words<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Regex>, D::Error> {
    compile(from, |words| as_whole(&fancy_regex::escape(words)))
}

fn whole_patterns<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Regex>, D::Error> {
    compile(from, as_whole)
}

fn calls<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<ExpectedCall>>, D::Error> {
    let call = |item: Value| match item {
        Value::String(name) => Ok(ExpectedCall { name, arguments: None }),
        other => ExpectedCall::deserialize(other).map_err(serde::de::Error::custom),
    };
    as_list(from)?.into_iter().map(call).collect::<Result<_, _>>().map(Some)
}

/// All are checked before any is run.
pub fn read(file: &Path) -> Result<Vec<Case>> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, "{} is not UTF-8; save it as that", file.display());
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let read = |(index, line)| {
        Case::parse(line, index + 1, file).with_context(|| format!("{}, line {}", file.display(), index + 1))
    };
    let cases = lines.map(read).collect::<Result<Vec<_>>>()?;
    ensure!(
        !cases.is_empty(),
        r#"{} has no cases; write lines of {{"question": …, "expect": {{"contains": …}}}}"#,
        file.display()
    );
    Ok(cases)
}

impl Case {
    fn parse(text: &str, line: usize, file: &Path) -> Result<Self> {
        let value: Value =
            serde_json::from_str(text).map_err(|_| anyhow!("it is not JSON; write one case a line"))?;
        let mut case = Self::deserialize(&value)?;
        let is_check = |(name, check): (&String, &Value)| {
            name == "value"
                || name == "tools"
                || !check.is_null() && check.as_array().is_none_or(|list| !list.is_empty())
        };
        ensure!(
            value["expect"].as_object().is_some_and(|checks| checks.iter().any(is_check)),
            "`expect` checks nothing"
        );
        ensure!(!case.question.trim().is_empty(), "`question` is empty");
        case.folder = case.folder.map(|folder| file.with_file_name("").join(folder));
        match &case.folder {
            Some(folder) => ensure!(folder.is_dir(), "the folder {} does not exist", folder.display()),
            None => ensure!(
                case.expect.command.is_none() && case.expect.unchanged.is_empty(),
                "`command` and `unchanged` need a `folder`"
            ),
        }
        for name in &case.expect.unchanged {
            ensure!(
                case.folder.iter().all(|folder| folder.join(name).is_file()),
                "`unchanged` names {name}, which its folder lacks"
            );
        }
        let digest = hex::encode(&Sha256::digest(value.to_string())[..8]);
        Ok(Self { line, digest, ..case })
    }

    pub fn name(&self) -> String {
        match &self.id {
            Some(Value::String(id)) => id.clone(),
            Some(id) => id.to_string(),
            None => format!("line {}", self.line),
        }
    }
}

impl Expectation {
    /// The first check of the run itself that fails. A run without an answer fails as its outcome.
    pub fn fault_of(&self, run: &Run) -> Option<String> {
        if run.outcome() != Some(Outcome::Answered) {
            return Some(run.outcome().unwrap_or(Outcome::Failed).to_string());
        }
        // An accent may be part of its letter, or follow it.
        let answer = &*String::from_iter(run.answer().unwrap_or_default().nfc());
        let (lower, typed) = (answer.to_lowercase(), serde_json::from_str::<Value>(answer));
        let matches = |pattern: &Regex| pattern.is_match(answer).ok();
        let is_value =
            |value: &Value| typed.as_ref().is_ok_and(|typed| holds(typed, value)) || value == answer.trim();
        let checks = [
            ("tools", self.tools.as_ref().is_none_or(|calls| are_made(calls, run))),
            ("equals", self.equals.as_ref().is_none_or(|text| text.trim().nfc().eq(answer.trim().chars()))),
            ("contains", self.contains.iter().all(|text| lower.contains(&text.to_lowercase()))),
            ("pattern", self.pattern.iter().all(|pattern| matches(pattern) == Some(true))),
            ("words", self.words.iter().all(|pattern| matches(pattern) == Some(true))),
            ("word_pattern", self.word_pattern.iter().all(|pattern| matches(pattern) == Some(true))),
            ("value", self.value.as_ref().is_none_or(is_value)),
            ("not_pattern", self.not_pattern.iter().all(|pattern| matches(pattern) == Some(false))),
        ];
        checks.into_iter().find(|(_, holds)| !holds).map(|(name, _)| name.to_owned())
    }
}

/// Those that a dry run left out count too.
fn are_made(expected: &[ExpectedCall], run: &Run) -> bool {
    let mut made = run.calls_made_or_rehearsed();
    if expected.is_empty() {
        return made.next().is_none();
    }
    expected.iter().all(|ExpectedCall { name, arguments }| {
        made.any(|call: ToolCall| {
            (name == "*" || *name == call.tool)
                && arguments.as_ref().is_none_or(|arguments| holds(&call.arguments, arguments))
        })
    })
}

/// An object may have more fields than are expected, and 2 is 2.0.
fn holds(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => expected
            .iter()
            .all(|(name, expected)| actual.get(name).is_some_and(|actual| holds(actual, expected))),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(actual, expected)| holds(actual, expected))
        }
        (Value::Number(actual), Value::Number(expected)) if actual.is_f64() || expected.is_f64() => {
            actual.as_f64() == expected.as_f64()
        }
        _ => actual == expected,
    }
}
