//! What a choice said, as the audit trail logs it in every dialect. This is a stored format.

use pavio_api::FinishReason;
use pavio_runtime::Piece;
use serde::{Deserialize, Serialize};

/// How many characters of each side a difference shows.
const EXCERPT_CHARS: usize = 40;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Transcript {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    pub text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// `None` if it was cancelled, or failed.
    pub finish_reason: Option<FinishReason>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

/// Where a replay first departs from the log.
#[derive(Debug, PartialEq, Serialize)]
pub struct Difference {
    field: String,
    /// In characters.
    offset: usize,
    logged: String,
    replayed: String,
}

impl Transcript {
    pub fn add(&mut self, piece: &Piece) {
        match piece {
            Piece::Started { .. } => {}
            Piece::Reasoning(text) => self.reasoning.push_str(text),
            Piece::Text { text, .. } => self.text.push_str(text),
            Piece::CallStart { id, name, .. } => self.tool_calls.push(ToolCall {
                id: id.clone(),
                name: name.clone(),
                arguments: String::new(),
            }),
            Piece::CallArguments { index, text } => self.tool_calls[*index].arguments.push_str(text),
            Piece::Finished { reason, .. } => self.finish_reason = Some(reason.clone()),
        }
    }

    pub fn num_bytes(&self) -> usize {
        let calls = self.tool_calls.iter().map(|call| call.name.len() + call.arguments.len());
        self.reasoning.len() + self.text.len() + calls.sum::<usize>()
    }

    /// Whether this replay has gone as far as `logged` did.
    pub fn has_reached(&self, logged: &Self) -> bool {
        self.finish_reason.is_some()
            || logged.finish_reason.is_none() && self.num_bytes() >= logged.num_bytes()
    }

    /// In the order in which they are generated. Call ids are random, and so are left out.
    fn fields(&self, num_calls: usize) -> Vec<(String, String)> {
        let mut fields =
            vec![("reasoning".into(), self.reasoning.clone()), ("text".into(), self.text.clone())];
        for index in 0..num_calls {
            let call = self.tool_calls.get(index).map(|call| (call.name.clone(), call.arguments.clone()));
            let (name, arguments) = call.unwrap_or_default();
            fields.push((format!("tool_calls[{index}].name"), name));
            fields.push((format!("tool_calls[{index}].arguments"), arguments));
        }
        let reason = serde_json::json!(self.finish_reason).as_str().unwrap_or_default().to_owned();
        fields.push(("finish_reason".into(), reason));
        fields
    }

    /// A replay may go on past the end of a reply that was cut short.
    pub fn difference(&self, logged: &Self) -> Option<Difference> {
        let num_calls = self.tool_calls.len().max(logged.tool_calls.len());
        let is_whole = logged.finish_reason.is_some();
        let mut pairs = logged.fields(num_calls).into_iter().zip(self.fields(num_calls));
        let ((field, old), (_, new)) =
            pairs.find(|((_, old), (_, new))| if is_whole { old != new } else { !new.starts_with(old) })?;
        let offset = old.chars().zip(new.chars()).take_while(|(old, new)| old == new).count();
        let excerpt = |text: String| text.chars().skip(offset).take(EXCERPT_CHARS).collect();
        Some(Difference { field, offset, logged: excerpt(old), replayed: excerpt(new) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn difference(logged: Value, replayed: Value) -> Value {
        let read = |value| serde_json::from_value::<Transcript>(value).unwrap();
        json!(read(replayed).difference(&read(logged)))
    }

    #[test]
    fn a_difference_is_placed_by_characters_and_a_cancelled_reply_may_go_on() {
        let said = |text: &str, reason: Option<&str>| json!({"text": text, "finish_reason": reason});
        assert_eq!(
            difference(said("ação boa", Some("stop")), said("ação má", Some("stop"))),
            json!({"field": "text", "offset": 5, "logged": "boa", "replayed": "má"})
        );
        assert_eq!(difference(said("aç", None), said("ação", Some("stop"))), Value::Null);
        assert_eq!(difference(said("aç", Some("stop")), said("ação", Some("stop")))["offset"], 2);
        assert_eq!(difference(said("a", Some("stop")), said("a", Some("length")))["field"], "finish_reason");

        let called = |id: &str, arguments: &str| json!({"tool_calls": [{"id": id, "name": "f", "arguments": arguments}], "finish_reason": "tool_calls"});
        assert_eq!(difference(called("a", "{}"), called("b", "{}")), Value::Null);
        assert_eq!(difference(called("a", "{}"), called("a", "{ }"))["field"], "tool_calls[0].arguments");
    }
}
