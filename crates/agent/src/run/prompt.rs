//! The requests of a run. Unless history is trimmed, each tool-picking request is the one before it with
//! messages added at its end, so that a server's prefix cache hits.

use std::fmt::Write;

use pavio_api::{ChatRequest, JsonSchema, Message, ResponseFormat, Tool, ToolCall};
use serde_json::{Value, json};

use super::memory::MAX_RECAP_LINES;
use super::{Exchange, Progress, Purpose, Run};
use crate::schema;
use crate::tool::ToolSpec;

pub(super) const JSON_FORMAT: &str = "Reply with one JSON object and nothing else.\n\
To call a tool: {\"tool\": \"NAME\", \"arguments\": {...}}\n\
To give the final answer: {\"answer\": \"TEXT\"}";

/// Without examples, a small model answers only the first part of a question, or describes the results.
const WRITER_INSTRUCTIONS: &str = "Answer from the results, briefly, in the question's language. \
Do every step that the question asks for. Two examples, whose facts are invented:\n\n\
Result of get_weather({\"city\":\"Lima\"}):\n19 degrees, cloudy\n\n\
Question: How warm is Lima? Subtract 4\nAnswer: Lima is at 19 degrees. 19 - 4 = 15.\n\n\
Result of get_book({\"id\":7}):\nIracema, by José de Alencar, 1865\n\n\
Question: Quem escreveu o livro 7?\nAnswer: José de Alencar escreveu o livro 7.";
/// A question up to this size is said again after each turn's results, which keeps a small model on it.
const MAX_REPEATED_QUESTION_BYTES: usize = 400;

impl Run {
    pub(crate) fn request(&self, purpose: &Purpose, native: bool) -> ChatRequest {
        let mut request = ChatRequest::new(self.settings.model_for(purpose), Vec::new());
        request.temperature = Some(0.0);
        request.extra.extend(self.start.subject.iter().map(|subject| ("user".into(), json!(subject))));
        let constrain = |name, schema| ResponseFormat::JsonSchema(JsonSchema::new(name, schema));
        match purpose {
            Purpose::Decide if native => {
                request.messages = self.deciding(true);
                let tool =
                    |tool: &ToolSpec| Tool::function(&tool.name, &tool.description, tool.parameters.clone());
                request.tools = self.settings.tools.iter().map(tool).collect();
            }
            Purpose::Decide => {
                request.messages = self.deciding(false);
                request.response_format = Some(constrain("step", self.step_schema()));
            }
            Purpose::Write => {
                request.messages = self.writing();
                request.response_format =
                    self.settings.answer_schema.clone().map(|schema| constrain("answer", schema));
            }
            Purpose::Summarise { call } => request.messages = self.summarising(call),
            Purpose::Recap => request.messages = self.recapping(),
        }
        request
    }

    /// The system prompt and the conversation so far. What varies least comes first.
    fn opening(&self, instructions: Option<String>, answer: impl Fn(&str) -> String) -> Vec<Message> {
        let schema = self.settings.answer_schema.as_ref();
        let schema =
            schema.map(|schema| format!("The final answer must be JSON that fits this schema: {schema}"));
        let summary =
            self.memory.summary.as_ref().map(|text| format!("Summary of the earlier conversation:\n{text}"));
        let parts: Vec<_> =
            [self.settings.system.clone(), instructions, schema, summary].into_iter().flatten().collect();

        let mut messages = Vec::from_iter((!parts.is_empty()).then(|| Message::system(parts.join("\n\n"))));
        for earlier in &self.memory.recent {
            messages.extend([Message::user(&earlier.question), Message::assistant(answer(&earlier.answer))]);
        }
        messages
    }

    fn deciding(&self, native: bool) -> Vec<Message> {
        let mut messages = if native {
            self.opening(None, str::to_owned)
        } else {
            self.opening(Some(self.json_instructions()), |answer| json!({"answer": answer}).to_string())
        };
        messages.push(Message::user(&self.start.question));
        let dropped = self.settings.keep_last.map_or(0, |kept| self.exchanges.len().saturating_sub(kept));
        let question =
            Some(&self.start.question).filter(|question| question.len() <= MAX_REPEATED_QUESTION_BYTES);
        let reminder = question.map(|question| format!("\n\nQuestion: {question}")).unwrap_or_default();
        for exchange in &self.exchanges[dropped..] {
            let render = if native && exchange.native { Exchange::as_native } else { Exchange::as_text };
            messages.extend(render(exchange, &reminder));
        }
        messages
    }

    fn json_instructions(&self) -> String {
        let mut text =
            String::from("Answer the user's question. Call these tools when they help, one at a time:\n");
        for tool in &self.settings.tools {
            let _ = writeln!(text, "- {}: {} Arguments: {}", tool.name, tool.description, tool.parameters);
        }
        text + "\n" + JSON_FORMAT
    }

    /// One object that is either a call, with that tool's arguments, or the answer.
    fn step_schema(&self) -> Value {
        let object = |properties: Value| {
            let required: Vec<_> =
                properties.as_object().into_iter().flat_map(|fields| fields.keys()).collect();
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        };
        let mut choices = Vec::new();
        for (index, tool) in self.settings.tools.iter().enumerate() {
            let mut arguments =
                schema::embedded(&tool.parameters, &format!("/anyOf/{index}/properties/arguments"));
            if let Some(fields) = arguments.as_object_mut() {
                fields.entry("additionalProperties").or_insert(json!(false));
            }
            choices.push(object(json!({"tool": {"const": tool.name}, "arguments": arguments})));
        }
        let place = format!("/anyOf/{}/properties/answer", choices.len());
        let answer = self.settings.answer_schema.as_ref().map(|schema| schema::embedded(schema, &place));
        choices.push(object(json!({"answer": answer.unwrap_or_else(|| json!({"type": "string"}))})));
        json!({"anyOf": choices})
    }

    fn writing(&self) -> Vec<Message> {
        let question = &self.start.question;
        // Rejected calls only distract, unless they are all that there is to explain.
        let any_made = self.calls().any(|call| call.result.is_some());
        let shown =
            self.calls().filter(|call| if any_made { call.result.is_some() } else { !call.call.repeated });
        let results: Vec<_> = shown.map(|call| call.labelled(&call.call.label())).collect();
        let is_prose = !results.is_empty() && self.settings.answer_schema.is_none();
        let mut messages = self.opening(is_prose.then(|| WRITER_INSTRUCTIONS.into()), str::to_owned);
        messages.push(Message::user(match results.join("\n\n") {
            none if none.is_empty() => question.clone(),
            results => format!("{results}\n\nQuestion: {question}"),
        }));
        for (said, feedback) in self.writing.iter().flat_map(|writing| &writing.rewrites) {
            messages.extend([Message::assistant(said), Message::user(feedback)]);
        }
        messages
    }

    fn summarising(&self, id: &str) -> Vec<Message> {
        let result =
            self.calls().find(|call| call.call.id == id).map(|call| call.labelled(&call.call.label()));
        vec![Message::user(format!(
            "{}\n\nSummarise this result in at most 5 lines. Keep the exact names and numbers that bear on this \
             question: {}",
            result.unwrap_or_default(),
            self.start.question
        ))]
    }

    fn recapping(&self) -> Vec<Message> {
        let mut text =
            self.memory.summary.as_ref().map(|old| format!("Earlier:\n{old}\n\n")).unwrap_or_default();
        for earlier in self.memory.overflow() {
            let _ = writeln!(text, "User: {}\nAssistant: {}", earlier.question, earlier.answer);
        }
        vec![Message::user(format!(
            "{text}\nSummarise this conversation in at most {MAX_RECAP_LINES} lines, in its own language. Keep names, \
             numbers, preferences and decisions."
        ))]
    }
}

impl Exchange {
    fn as_native(&self, reminder: &str) -> Vec<Message> {
        let mut reply = Message::assistant(&self.said);
        reply.content.take_if(|_| self.said.is_empty());
        // Thinking models expect their reasoning back while a tool is in use.
        reply.reasoning_content = Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        let mut results = Vec::new();
        for progress @ Progress { call, .. } in &self.calls {
            let mut sent = ToolCall::new(&call.id, &call.tool, call.arguments.to_string());
            sent.extra.clone_from(&call.extra);
            reply.tool_calls.push(sent);
            let is_last = reply.tool_calls.len() == self.calls.len();
            results.push(Message::tool(
                &call.id,
                progress.labelled(&call.tool) + if is_last { reminder } else { "" },
            ));
        }
        std::iter::once(reply).chain(results).collect()
    }

    fn as_text(&self, reminder: &str) -> Vec<Message> {
        let said = if self.native {
            let call =
                |Progress { call, .. }: &Progress| json!({"tool": call.tool, "arguments": call.arguments});
            self.calls.iter().map(|progress| call(progress).to_string()).collect::<Vec<_>>().join("\n")
        } else if self.said.is_empty() {
            // Some servers refuse an empty message.
            "(nothing)".into()
        } else {
            self.said.clone()
        };
        let results =
            self.calls.iter().map(|call| call.labelled(&call.call.tool)).chain(self.feedback.clone());
        vec![Message::assistant(said), Message::user(results.collect::<Vec<_>>().join("\n\n") + reminder)]
    }
}

impl Progress {
    fn labelled(&self, label: &str) -> String {
        match (&self.result, &self.summary) {
            (None, _) => {
                format!("Error from {label}: {}", self.call.rejected.as_deref().unwrap_or("No result."))
            }
            (Some((_, output)), _) if output.is_error => format!("Error from {label}: {}", output.text),
            (Some(_), Some(Some(summary))) => format!("Summary of the result of {label}:\n{summary}"),
            (Some((_, output)), _) => format!("Result of {label}:\n{}", output.text),
        }
    }
}
