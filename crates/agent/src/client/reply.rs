use pavio_api::{ChatChunk, ChatCompletion, ErrorResponse, FinishReason, ToolCall, ToolCallDelta, Usage};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// What the model wrote, whether it came whole or in chunks.
#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    pub finish: Option<FinishReason>,
    pub usage: Option<Usage>,
    /// The stream's `index` of each of `calls`.
    indices: Vec<usize>,
}

impl Reply {
    pub(super) fn whole(body: Value) -> Result<Self, String> {
        let completion: ChatCompletion = decode(body)?;
        let choice = completion.choices.into_iter().next().ok_or("it has no choices")?;
        Ok(Self {
            text: choice.message.text().into_owned(),
            reasoning: choice.message.reasoning_content.unwrap_or_default(),
            calls: choice.message.tool_calls,
            finish: choice.finish_reason,
            usage: completion.usage,
            indices: Vec::new(),
        })
    }

    pub(super) fn extend(&mut self, chunk: &str) -> Result<(), String> {
        let chunk: ChatChunk = decode(serde_json::from_str(chunk).map_err(|error| error.to_string())?)?;
        self.usage = chunk.usage.or(self.usage);
        for choice in chunk.choices {
            self.text.extend(choice.delta.content);
            self.reasoning.extend(choice.delta.reasoning_content);
            self.finish = choice.finish_reason.or(self.finish.take());
            choice.delta.tool_calls.into_iter().for_each(|delta| self.extend_call(delta));
        }
        Ok(())
    }

    fn extend_call(&mut self, delta: ToolCallDelta) {
        let (id, name) = (delta.id.unwrap_or_default(), delta.function.name.unwrap_or_default());
        // Some servers send every call at index 0. Then a new id starts a new call, and so does a name that
        // brings more arguments after complete ones.
        let open = self.indices.iter().rposition(|&index| index == delta.index).filter(|&open| {
            let call = &self.calls[open];
            let has_new_id = !id.is_empty() && !call.id.is_empty() && id != call.id;
            let may_start = !name.is_empty() && (id.is_empty() || !delta.function.arguments.is_empty());
            let is_complete = || serde_json::from_str::<Value>(&call.function.arguments).is_ok();
            !(has_new_id || (may_start && is_complete()))
        });
        let open = open.unwrap_or_else(|| {
            self.indices.push(delta.index);
            self.calls.push(ToolCall::default());
            self.calls.len() - 1
        });
        let call = &mut self.calls[open];
        if call.id.is_empty() {
            call.id = id;
        }
        if call.function.name != name {
            call.function.name += &name;
        }
        call.function.arguments += &delta.function.arguments;
        call.extra.extend(delta.extra);
    }

    pub fn is_cut(&self) -> bool {
        self.finish == Some(FinishReason::Length)
    }

    pub fn bytes(&self) -> usize {
        let calls = self.calls.iter().map(|call| call.function.name.len() + call.function.arguments.len());
        self.text.len() + self.reasoning.len() + calls.sum::<usize>()
    }
}

/// Gateways report an error under status 200 once they have begun to answer.
fn decode<T: DeserializeOwned>(body: Value) -> Result<T, String> {
    if !body["error"].is_null() {
        let error = serde_json::from_value::<ErrorResponse>(body).map_err(|error| error.to_string())?;
        return Err(error.error.message);
    }
    serde_json::from_value(body).map_err(|error| error.to_string())
}
