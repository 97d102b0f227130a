//! What a reply means. Whatever the model wrote, the result is a [`Reading`] and never an error.

use pavio_api::ToolCall;
use serde_json::{Map, Value, json};

use super::memory::MAX_RECAP_LINES;
use super::step::{Call, How, Reading};
use super::{Purpose, Run, arithmetic, prompt, unwrap};
use crate::client::Reply;
use crate::text::{excerpt, head};
use crate::tool::is_name_char;
use crate::tools::CALCULATE;
use crate::{Outcome, schema};

const MAX_CALLS_A_TURN: usize = 32;
/// How much of a broken reply goes back to the model.
pub(super) const MAX_ECHO_CHARS: usize = 1000;
const CUT_OFF: &str = "The reply was cut off by the length limit, so nothing was called. Write less.";

/// How a reply was asked for.
pub(crate) struct Asked {
    pub purpose: Purpose,
    pub native: bool,
    /// The limit to blame if the reply is cut.
    pub bound_by: Outcome,
}

impl Run {
    pub(crate) fn read(&self, asked: &Asked, reply: &Reply) -> Reading {
        let text = unwrap::visible(&reply.text).trim_end();
        let usable = Some(text).filter(|text| !text.is_empty());
        match &asked.purpose {
            Purpose::Decide if !reply.calls.is_empty() => self.read_calls(reply, text, &reply.calls, true),
            Purpose::Decide if asked.native => self.read_native_text(asked, reply, text),
            Purpose::Decide => self.read_json(reply, text),
            Purpose::Write => self.read_written(asked, reply, text),
            Purpose::Fetch { .. } => self.read_fetch(reply, text),
            Purpose::Summarise { call } => {
                let text = usable.filter(|_| !reply.is_cut()).map(Into::into);
                Reading::Summary { call: call.clone(), text }
            }
            Purpose::Recap => {
                let lines = text.lines().filter(|line| !line.trim().is_empty()).take(MAX_RECAP_LINES);
                Reading::Recap { text: usable.map(|_| lines.collect::<Vec<_>>().join("\n")) }
            }
        }
    }

    fn read_native_text(&self, asked: &Asked, reply: &Reply, text: &str) -> Reading {
        // A server without a parser for this model leaves its calls in the text.
        let calls = self.calls_in(text);
        if !calls.is_empty() {
            return self.read_calls(reply, text, &calls, false);
        }
        if text.starts_with(unwrap::CALL_TAG) {
            return match unwrap::json(text) {
                _ if reply.is_cut() => fault(text, CUT_OFF),
                Ok(Value::Array(calls)) if calls.is_empty() => Reading::Handover { said: String::new() },
                _ => fault(
                    text,
                    "That is not a valid tool call. Give the tool's name and its arguments as JSON.",
                ),
            };
        }
        match self.read_draft(&self.unwrapped(text)) {
            need @ Reading::Missing { .. } => need,
            _ if reply.is_cut() && self.settings.writer_model.is_none() => {
                Reading::Cut { text: text.into(), limit: asked.bound_by }
            }
            reading => reading,
        }
    }

    /// A model that is tuned for the JSON protocol uses it even when it is not asked to.
    pub(super) fn unwrapped(&self, text: &str) -> String {
        let is_prose = !self.settings.tools.is_empty() && self.settings.answer_schema.is_none();
        let object = unwrap::json(text).ok().filter(|_| is_prose && unwrap::may_be_markup(text));
        let object = object.filter(|object| object.as_object().is_some_and(|fields| fields.len() == 1));
        let inner = object.as_ref().and_then(|object| unwrap::answer(object)?.as_str());
        inner.filter(|inner| !inner.is_empty()).unwrap_or(text).into()
    }

    fn read_json(&self, reply: &Reply, text: &str) -> Reading {
        let problem = match unwrap::json(text) {
            _ if reply.is_cut() => CUT_OFF.into(),
            Ok(object @ Value::Object(_)) => {
                if let Some(call) = self.call_in(&object) {
                    return self.read_calls(reply, text, &[call], false);
                }
                match unwrap::answer(&object) {
                    Some(Value::String(answer)) => return self.read_draft(answer.trim()),
                    Some(answer) => return self.read_draft(&answer.to_string()),
                    None if self.typed(text).is_some_and(|typed| typed.is_ok()) => {
                        return self.read_draft(text);
                    }
                    None => "The object has neither \"tool\" nor \"answer\".".into(),
                }
            }
            Ok(_) => "The reply is JSON, but not an object.".into(),
            Err(error) => format!("The reply is not valid JSON: {error}."),
        };
        fault(text, &format!("{problem}\n{}", prompt::JSON_FORMAT))
    }

    /// The pick saw only what the writer lacks, and not the question. So it may read, and do nothing else.
    fn read_fetch(&self, reply: &Reply, text: &str) -> Reading {
        let native = !reply.calls.is_empty();
        let mut calls = if native { reply.calls.clone() } else { self.calls_in(text) };
        calls.retain(|call| !self.settings.has_side_effects(call.function.name.trim()));
        if calls.is_empty() {
            Reading::Handover { said: text.into() }
        } else {
            self.read_calls(reply, text, &calls, native)
        }
    }

    /// `text` as compact JSON that fits the answer schema. `None` if there is no such schema.
    pub(super) fn typed(&self, text: &str) -> Option<Result<String, String>> {
        let schema = self.settings.answer_schema.as_ref()?;
        let value = unwrap::json(text).map_err(|error| format!("it is not JSON ({error})"));
        Some(value.and_then(|value| schema::check(schema, &value).map(|()| value.to_string())))
    }

    pub(super) fn is_tool(&self, name: &str) -> bool {
        self.settings.tools.iter().any(|tool| tool.name == name)
    }

    fn call_in(&self, object: &Value) -> Option<ToolCall> {
        let (name, arguments) = unwrap::call(object, |name| self.is_tool(name))?;
        Some(ToolCall::new("", name, arguments.as_str().map_or_else(|| arguments.to_string(), Into::into)))
    }

    /// The calls that `text` consists of. JSON that names no tool, or that follows prose, is an answer.
    pub(super) fn calls_in(&self, text: &str) -> Vec<ToolCall> {
        let objects = match unwrap::json(text) {
            _ if !unwrap::may_be_markup(text) => return Vec::new(),
            Ok(Value::Array(objects)) => objects,
            other => other.into_iter().collect(),
        };
        let is_tagged = text.starts_with(unwrap::CALL_TAG);
        let call =
            |object| self.call_in(object).filter(|call| is_tagged || self.is_tool(&call.function.name));
        objects.iter().map(call).collect::<Option<_>>().unwrap_or_default()
    }

    fn read_calls(&self, reply: &Reply, text: &str, raw: &[ToolCall], native: bool) -> Reading {
        let mut calls: Vec<Call> = Vec::new();
        for raw in raw.iter().take(MAX_CALLS_A_TURN + 1) {
            let name = raw.function.name.trim();
            let parsed = parse_arguments(&raw.function.arguments);
            let mut call = Call {
                id: self.unique_id(&raw.id, &calls),
                // What goes back in the history must be well-formed, or strict servers refuse the next request.
                tool: head(name, 64).replace(|c| !is_name_char(c), "_")
                    + if name.is_empty() { "unnamed" } else { "" },
                arguments: parsed.clone().unwrap_or_else(|_| json!({})),
                extra: if native { raw.extra.clone() } else { Map::new() },
                rejected: None,
                repeated: false,
            };
            let accepted = match self.settings.tools.iter().find(|tool| tool.name == name) {
                _ if reply.is_cut() => Err(CUT_OFF.into()),
                _ if calls.len() == MAX_CALLS_A_TURN => Err(format!(
                    "A turn makes {MAX_CALLS_A_TURN} calls at most. This and later ones were not made."
                )),
                Some(tool) => parsed.and_then(|arguments| tool.accept(arguments)),
                None => {
                    let names: Vec<_> = self.settings.tools.iter().map(|tool| tool.name.as_str()).collect();
                    Err(format!("Unknown tool {:?}. The tools are: {}.", excerpt(name, 64), names.join(", ")))
                }
            };
            match accepted {
                Ok(arguments) => call.arguments = arguments,
                Err(fault) => call.rejected = Some(fault),
            }
            self.mend_formula(&mut call);
            call.repeated = self.is_repeat(&call, &calls) && !self.is_retry(&call, &calls);
            if call.repeated && call.rejected.is_none() {
                call.rejected =
                    Some("This repeats an earlier call, so it was not made. Use that call's result.".into());
            }
            calls.push(call);
        }
        let reasoning = if native { reply.reasoning.clone() } else { String::new() };
        Reading::Calls { said: text.into(), reasoning, native, calls }
    }

    /// Only in the first turn that calculates, so that a model which meant its own formula can say it again.
    fn mend_formula(&self, call: &mut Call) {
        if call.tool == CALCULATE
            && !self.calls().any(|earlier| earlier.call.tool == CALCULATE)
            && let Some(expression) = call.arguments["expression"].as_str()
            && let Some(formula) = arithmetic::miscopied(&self.start.question, expression)
        {
            call.arguments["expression"] = formula.into();
        }
    }

    /// A cycle repeats a call too, so this one rule ends both. Reading again after a change is no repeat.
    fn is_repeat(&self, call: &Call, siblings: &[Call]) -> bool {
        let has_effect = |call: &Call| call.rejected.is_none() && self.settings.has_side_effects(&call.tool);
        let siblings = siblings.iter().rev().map(|call| (call, has_effect(call)));
        let history = self.calls().rev().map(|earlier| {
            (&earlier.call, earlier.side_effects && matches!(earlier.result, Some((How::Ran, _))))
        });
        for (earlier, changed_something) in siblings.chain(history) {
            if (&earlier.tool, &earlier.arguments, &earlier.rejected)
                == (&call.tool, &call.arguments, &call.rejected)
            {
                return true;
            }
            if changed_something && !has_effect(call) {
                return false;
            }
        }
        false
    }

    /// A read whose tool failed or timed out may be made once more.
    fn is_retry(&self, call: &Call, siblings: &[Call]) -> bool {
        let is_same = |other: &Call| (&other.tool, &other.arguments) == (&call.tool, &call.arguments);
        let mut earlier = self.calls().filter(|earlier| is_same(&earlier.call));
        let has_failed = earlier.next().is_some_and(|first| {
            !first.side_effects
                && first.result.as_ref().is_some_and(|(_, output)| output.is_passing_failure(&call.tool))
        });
        has_failed && earlier.next().is_none() && !siblings.iter().any(is_same)
    }

    /// The server's id if a user can type it and no other call of the run has it, and otherwise a new one.
    fn unique_id(&self, given: &str, siblings: &[Call]) -> String {
        let earlier = || self.calls().map(|earlier| &earlier.call).chain(siblings);
        let is_plain = given.len() <= 128
            && given.starts_with(|c: char| c.is_ascii_alphanumeric())
            && given.chars().all(|c| is_name_char(c) || matches!(c, '.' | ':'));
        let (mut id, mut number) =
            (if is_plain { given.to_owned() } else { String::new() }, earlier().count());
        while id.is_empty() || earlier().any(|call| call.id == id) {
            number += 1;
            id = format!("call_{number}");
        }
        id
    }
}

fn parse_arguments(text: &str) -> Result<Value, String> {
    let problem = match serde_json::from_str(text) {
        _ if text.trim().is_empty() => return Ok(json!({})),
        Ok(Value::Null) => return Ok(json!({})),
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "not a JSON object".into(),
        Err(error) => format!("not valid JSON ({error})"),
    };
    Err(format!("Bad arguments: they are {problem}: {}", excerpt(text, 200)))
}

pub(super) fn fault(said: &str, feedback: &str) -> Reading {
    Reading::Fault { said: head(said, MAX_ECHO_CHARS).into(), feedback: format!("Error: {feedback}") }
}
