//! Finds out what a template can show, by rendering small conversations and looking for their words.

use serde_json::{Map, Value, json};

use super::Template;
use crate::ToolFormat;

const FUNCTION: &str = "probe_function";
const CALL_ID: &str = "probe0001";
/// How a template that shows no calls tells the model to write them.
const ASKED_FOR: [(&str, ToolFormat); 2] =
    [("<tool_call>\n{", ToolFormat::Hermes), ("<|tool_call|>", ToolFormat::Granite)];

pub(crate) struct Abilities {
    /// A system message at the start.
    pub system: bool,
    /// A system message anywhere else.
    pub late_system: bool,
    /// Whether it loses the opening system message unless the last message is the user's.
    pub forgets_system: bool,
    /// A system message with no user's after it.
    pub lone_system: bool,
    /// Two user messages in a row.
    pub repeated_role: bool,
    /// An assistant's message before any user's, such as a greeting.
    pub opening_reply: bool,
    /// The variable from which it lists tools.
    pub tools_variable: Option<&'static str>,
    pub calls: bool,
    /// Several calls in one message.
    pub parallel_calls: bool,
    pub results: bool,
    /// The key from which it shows the reasoning that led to a call.
    pub reasoning_key: Option<&'static str>,
    /// A message's text beside its reasoning and its calls, ahead of their results.
    pub text_before_calls: bool,
    /// The values of `reasoning_effort` that it takes.
    pub efforts: Vec<&'static str>,
    /// How it writes calls, or tells the model to.
    pub format: Option<ToolFormat>,
    /// What it writes after an assistant's text.
    pub after_reply: String,
    /// A short conversation without tools.
    pub sample: String,
    /// Why it cannot show even a question.
    pub fault: Option<String>,
}

impl Abilities {
    pub fn of(template: &Template) -> Self {
        let say = |role: &str, content: &str| json!({"role": role, "content": content});
        let (user, reply) = (say("user", "a"), say("assistant", "b"));
        let try_render = |messages: Value, tools_variable: Option<&str>| {
            let mut variables = Map::new();
            variables.insert("messages".into(), messages);
            variables.insert("add_generation_prompt".into(), true.into());
            variables.extend(tools_variable.map(|name| (name.into(), json!([tool()]))));
            template.render(variables)
        };
        let render = |messages, tools_variable| try_render(messages, tools_variable).unwrap_or_default();

        // SmolLM3 reads its tools from `xml_tools`.
        let tools_variable = ["tools", "xml_tools"]
            .into_iter()
            .find(|name| render(json!([user]), Some(name)).contains(FUNCTION));
        // A template for tools may fail without any.
        let usual_tools = tools_variable.filter(|_| render(json!([user]), None).is_empty());
        let shows = |messages: Value| render(messages, usual_tools).contains("probe_text");

        let call = json!({
            "id": CALL_ID,
            "type": "function",
            "function": {"name": FUNCTION, "arguments": {"text": "probe_argument"}},
        });
        let calling = |calls: Value| json!({"role": "assistant", "content": "", "tool_calls": calls});
        let result =
            json!({"role": "tool", "content": "probe_result", "tool_call_id": CALL_ID, "name": FUNCTION});
        let exchange = render(json!([user, calling(json!([call])), result]), tools_variable);
        let parallel = render(json!([user, calling(json!([call, call])), result, result]), tools_variable);
        let calls = exchange.contains("probe_argument");
        let asked_for = ASKED_FOR.iter().find(|(words, _)| !calls && exchange.contains(words));

        let explained = |key: &str, content: &str| {
            let mut message = calling(json!([call]));
            (message[key], message["content"]) = ("probe_reasoning".into(), content.into());
            render(json!([user, message, result]), tools_variable)
        };
        let reasoning_key = ["reasoning_content", "thinking"]
            .into_iter()
            .find(|key| explained(key, "").contains("probe_reasoning"));
        let announced = explained(reasoning_key.unwrap_or("reasoning_content"), "probe_text");
        let before_result = announced.split("probe_result").next().unwrap_or_default();

        let takes_effort = |effort: &&str| {
            let variables = [("messages", json!([user])), ("reasoning_effort", json!(effort))];
            let is_named =
                ["'", "\""].iter().any(|quote| template.source().contains(&[quote, *effort, quote].concat()));
            (is_named || matches!(*effort, "low" | "medium" | "high"))
                && template
                    .render(variables.into_iter().map(|(key, value)| (key.into(), value)).collect())
                    .is_ok()
        };
        let efforts =
            ["none", "minimal", "low", "medium", "high", "xhigh"].into_iter().filter(takes_effort).collect();

        let turn = render(json!([user, say("assistant", "probe_text"), user]), usual_tools);
        let fault = match try_render(json!([say("user", "probe_text")]), usual_tools) {
            Ok(text) if text.contains("probe_text") => None,
            Ok(_) => Some("leaves the user's message out of the prompt".to_owned()),
            Err(error) => Some(error.message),
        };
        Self {
            fault,
            system: shows(json!([say("system", "probe_text"), user])),
            late_system: shows(json!([say("system", "c"), user, reply, say("system", "probe_text"), user])),
            forgets_system: try_render(json!([say("system", "probe_text"), user, reply]), usual_tools)
                .is_ok_and(|text| !text.contains("probe_text")),
            lone_system: shows(json!([say("system", "probe_text")])),
            repeated_role: shows(json!([user, say("user", "probe_text")])),
            opening_reply: shows(json!([say("assistant", "probe_text"), user])),
            tools_variable,
            calls,
            parallel_calls: parallel.matches("probe_argument").count() == 2,
            results: exchange.contains("probe_result"),
            reasoning_key,
            text_before_calls: before_result.contains("probe_text"),
            efforts,
            // Some of Mistral's templates show an id within a call, which the model need not write.
            format: ToolFormat::of_call(&exchange.replace(&format!("[CALL_ID]{CALL_ID}"), ""), FUNCTION)
                .or(asked_for.map(|(_, format)| *format)),
            after_reply: turn.split_once("probe_text").map_or("", |(_, after)| after).to_owned(),
            sample: turn,
        }
    }
}

fn tool() -> Value {
    let text = json!({"type": "string", "description": "d"});
    let parameters = json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
    json!({"type": "function", "function": {"name": FUNCTION, "description": "d", "parameters": parameters}})
}
