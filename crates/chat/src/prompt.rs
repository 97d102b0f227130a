//! Fits a conversation to its template. What the template can show reaches it untouched; the rest is rewritten as
//! plain messages, so that nothing is dropped.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::files::ModelFiles;
use crate::framing::{Framing, THINK};
use crate::guard::Guard;
use crate::history::{
    append, end_repetition, fit_roles, instruct, match_results, one_call_a_message, results_as_user_text,
    text_as_reasoning,
};
use crate::images;
use crate::python::dumps;
use crate::template::{Abilities, Template};
use crate::vocabulary::Vocabulary;
use crate::{
    Conversation, LoadError, Message, ReasoningEffort, RequestError, ResponseFormat, Role, TokenId, Tool,
    ToolCall, ToolFormat,
};

/// Text that looks like a special token of one of the usual templates.
pub(crate) static MARKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"<[|｜][^\s<>]+[|｜]>|<(start|end)_of_turn>|</?s>").expect("a valid pattern")
});

/// Marks where a message that is to be continued ends, wherever the template puts it.
const CUT: &str = "PavioCutsThePromptHere";

/// What a template writes after an assistant's reply.
#[derive(PartialEq, Eq)]
pub(crate) enum TurnEnd {
    Token(TokenId),
    /// A marker that the tokenizer splits, so that only a stop string can find it.
    Text(String),
    Unmarked,
}

impl TurnEnd {
    fn of(abilities: &Abilities, vocabulary: &Vocabulary) -> Self {
        let after_reply = abilities.after_reply.trim_start();
        match vocabulary.added_tokens().filter(|(text, _)| after_reply.starts_with(text)).max() {
            Some((_, id)) => Self::Token(id),
            None => match MARKER.find(after_reply).filter(|marker| marker.start() == 0) {
                Some(marker) => Self::Text(marker.as_str().to_owned()),
                None => Self::Unmarked,
            },
        }
    }
}

pub(crate) struct Prompter {
    /// The default template, then the one for tools if the model has two.
    templates: Vec<(Template, Abilities)>,
    format: ToolFormat,
    framing: Option<&'static Framing>,
    guard: Guard,
    turn_end: TurnEnd,
}

impl Prompter {
    /// `None` for a model without a template. Tells `vocabulary` which tokens the template gives a meaning.
    pub fn new(
        files: &ModelFiles,
        format: Option<ToolFormat>,
        vocabulary: &mut Vocabulary,
    ) -> Result<Option<Self>, LoadError> {
        let mut templates = Vec::new();
        let mut turn_end = TurnEnd::Unmarked;
        for source in files.template.iter().chain(&files.tool_template) {
            let template = Template::new(source, &files.named_tokens)?;
            let abilities = Abilities::of(&template);
            turn_end = TurnEnd::of(&abilities, vocabulary);
            if let TurnEnd::Token(id) = turn_end {
                vocabulary.set_turn_boundary(id);
            }
            if abilities.format == Some(ToolFormat::Harmony) {
                // What the template writes after a reply also ends the reasoning.
                let last = vocabulary.id(ToolFormat::Harmony.syntax().stop_tokens[0]);
                turn_end = last.map_or(TurnEnd::Unmarked, TurnEnd::Token);
            }
            if let TurnEnd::Token(id) = turn_end {
                vocabulary.set_turn_end(id);
            }
            // A fine-tune may add its turns' markers as ordinary tokens, which a message could then forge.
            let is_marker = |(text, _): &(&str, _)| {
                let shown = if text.contains('|') { source } else { &abilities.sample };
                text.starts_with(['<', '[']) && shown.contains(text)
            };
            let markers: Vec<_> = vocabulary
                .added_tokens()
                .filter(is_marker)
                .filter(|(text, _)| ![THINK.open, THINK.close].contains(text))
                .map(|(_, id)| id)
                .collect();
            markers.into_iter().for_each(|id| vocabulary.make_special(id));
            templates.push((template, abilities));
        }
        let Some((template, abilities)) = templates.last() else { return Ok(None) };
        // SmolLM2's template says nothing of tools, but it does name the model.
        let by_name = template.source().contains("assistant named SmolLM").then_some(ToolFormat::SmolLm2);
        let format = format.or(abilities.format).or(by_name).unwrap_or(ToolFormat::Generic);
        if (format == ToolFormat::Harmony) != (abilities.format == Some(ToolFormat::Harmony)) {
            return Err(LoadError::OtherChannels(format));
        }

        let sources: Vec<_> = templates.iter().map(|(template, _)| template.source()).collect();
        let framing = Framing::of(&sources, format, vocabulary);
        for text in format.syntax().stop_tokens {
            vocabulary.id(text).into_iter().for_each(|id| vocabulary.add_stop_token(id));
        }
        vocabulary.add_markup(&(format.syntax().markup() + &framing.unwrap_or(&THINK).markup()));
        let guard = Guard::new(vocabulary, sources.into_iter());
        Ok(Some(Self { templates, format, framing, guard, turn_end }))
    }

    pub fn format(&self) -> ToolFormat {
        self.format
    }

    pub fn turn_end(&self) -> &TurnEnd {
        &self.turn_end
    }

    /// A short conversation, as the default template renders it.
    pub fn sample(&self) -> &str {
        &self.templates[0].1.sample
    }

    /// Why a template cannot show even a question.
    pub fn fault(&self) -> Option<&str> {
        self.templates.iter().find_map(|(_, abilities)| abilities.fault.as_deref())
    }

    /// `None` unless the model may think before it answers.
    pub fn framing(&self) -> Option<&'static Framing> {
        self.framing
    }

    /// The prompt, with users' text guarded, and the order of its images. What the request sets overrides `variables`.
    pub fn render(
        &self,
        request: &Conversation,
        mut variables: Map<String, Value>,
    ) -> Result<(String, Vec<usize>), RequestError> {
        let tools: Vec<_> =
            request.offered_tools().iter().map(|tool| self.guard.value(&self.tool_value(tool))).collect();
        let (template, abilities) =
            &self.templates[if tools.is_empty() { 0 } else { self.templates.len() - 1 }];
        let is_native = !matches!(self.format, ToolFormat::Generic | ToolFormat::SmolLm2);
        let tools_variable = abilities.tools_variable.filter(|_| is_native);

        let mut messages = match_results(&self.guarded(&request.messages));
        match tools_variable {
            _ if tools.is_empty() => {}
            Some(name) => drop(variables.insert(name.into(), tools.into())),
            None => {
                let has_result = messages.last().is_some_and(|last| last.role == Role::Tool);
                let may_answer = has_result && !request.tool_choice.requires_call();
                instruct(&mut messages, &self.format.instructions(&tools, may_answer));
                if may_answer && self.format == ToolFormat::SmolLm2 {
                    end_repetition(&mut messages);
                }
            }
        }
        if let ResponseFormat::JsonSchema { schema, .. } = &request.response_format {
            // The grammar holds the shape, but only the prompt can tell the model what the fields mean.
            let schema = dumps(&self.guard.value(schema));
            instruct(&mut messages, &format!("Give your answer as JSON that follows this schema:\n{schema}"));
        }
        if tools_variable.is_none() || !abilities.calls {
            self.write_calls_as_text(&mut messages);
        } else if !abilities.parallel_calls {
            messages = one_call_a_message(messages);
        }
        if tools_variable.is_none() || !abilities.results {
            messages = results_as_user_text(messages);
        }
        if abilities.reasoning_key.is_some() && !abilities.text_before_calls {
            text_as_reasoning(&mut messages);
        }
        let mut messages = fit_roles(messages, abilities);
        if let Some(last) = messages.last_mut().filter(|_| request.continues_last) {
            last.content.push_str(CUT);
        }

        variables.insert(
            "messages".into(),
            messages.iter().map(|message| self.message_value(message, abilities)).collect(),
        );
        variables.insert("add_generation_prompt".into(), (!request.continues_last).into());
        if let Some(effort) = request.reasoning_effort {
            variables.insert("enable_thinking".into(), (effort != ReasoningEffort::None).into());
            let name = effort.template_names().iter().find(|name| abilities.efforts.contains(name));
            variables.extend(name.map(|&name| ("reasoning_effort".into(), name.into())));
        }
        variables.extend(
            request.template_kwargs.iter().map(|(key, value)| (key.clone(), self.guard.value(value))),
        );
        let mut text = template.render(variables)?;
        if request.continues_last {
            let hidden =
                || RequestError::invalid("messages", "this model's template cannot continue a reply");
            text.truncate(text.rfind(CUT).ok_or_else(hidden)?);
        }
        images::expand(text, &messages, request)
    }

    /// Tokenizes what `render` gave, or some turns of it. As in transformers, the template alone decides whether there is a BOS.
    pub fn encode(&self, text: &str, vocabulary: &Vocabulary) -> Result<Vec<TokenId>, RequestError> {
        vocabulary.encode_restoring(text, |c| self.guard.restore(c)).map_err(|error| {
            RequestError::invalid("messages", format!("cannot tokenize the prompt: {error}"))
        })
    }

    /// Guards all but the calls' arguments, which are guarded once parsed.
    fn guarded(&self, messages: &[Message]) -> Vec<Message> {
        let text = |text: &str| self.guard.text(text);
        let is_mistral = matches!(self.format, ToolFormat::Mistral | ToolFormat::MistralArgs);
        let id = |id: &str| if is_mistral { mistral_id(id) } else { text(id) };
        let call = |call: &ToolCall| ToolCall { id: id(&call.id), name: text(&call.name), ..call.clone() };
        let mut num_images = 0;
        let mut marked = |message: &Message| {
            let num_earlier = num_images;
            num_images += message.images.len();
            images::marked_text(message, num_earlier, &self.guard)
        };
        let guarded = |message: &Message| Message {
            role: message.role,
            content: marked(message),
            images: Vec::new(),
            name: message.name.as_deref().map(text),
            reasoning: message.reasoning.as_deref().map(text),
            tool_calls: message.tool_calls.iter().map(call).collect(),
            tool_call_id: message.tool_call_id.as_deref().map(id),
        };
        messages.iter().map(guarded).collect()
    }

    /// A call's arguments as an object. Those of a call that was cut off are unknown, and become an empty one.
    fn arguments(&self, call: &ToolCall) -> Value {
        let parsed = match crate::json::parse(&call.arguments) {
            Ok(Value::String(encoded_twice)) => crate::json::parse(&encoded_twice),
            other => other,
        };
        parsed.ok().filter(Value::is_object).map_or_else(|| json!({}), |object| self.guard.value(&object))
    }

    fn write_calls_as_text(&self, messages: &mut [Message]) {
        for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
            let calls = std::mem::take(&mut message.tool_calls);
            let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), self.arguments(call))).collect();
            append(&mut message.content, "\n", &self.format.syntax().write(&calls));
        }
    }

    fn message_value(&self, message: &Message, abilities: &Abilities) -> Value {
        let role = match message.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut value = json!({"role": role, "content": images::content(message)});
        // Templates test whether a key is there, so one without a value is left out.
        let optional = [
            ("name", &message.name),
            (abilities.reasoning_key.unwrap_or("reasoning_content"), &message.reasoning),
            ("tool_call_id", &message.tool_call_id),
        ];
        for (key, text) in optional {
            if let Some(text) = text {
                value[key] = text.as_str().into();
            }
        }
        if !message.tool_calls.is_empty() {
            let call = |call: &ToolCall| {
                let function = json!({"name": call.name, "arguments": self.arguments(call)});
                json!({"id": call.id, "type": "function", "function": function})
            };
            value["tool_calls"] = message.tool_calls.iter().map(call).collect();
        }
        value
    }

    fn tool_value(&self, tool: &Tool) -> Value {
        let mut function = json!({"name": tool.name});
        if let Some(description) = &tool.description {
            function["description"] = description.as_str().into();
        }
        if let Some(parameters) = &tool.parameters {
            function["parameters"] = parameters.clone();
        }
        if self.format == ToolFormat::Harmony {
            fit_to_harmony(&mut function);
        }
        json!({"type": "function", "function": function})
    }
}

/// Harmony's template joins a description, and the default of a choice, to text, and fails unless they are text.
fn fit_to_harmony(function: &mut Value) {
    if function.get("description").is_none() {
        function["description"] = "".into();
    }
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        let is_choice = property.get("enum").is_some() || property.get("oneOf").is_some();
        if let Some(default) = property.get_mut("default").filter(|it| is_choice && !it.is_string()) {
            *default = dumps(default).into();
        }
    }
}

/// Mistral's templates demand nine letters and digits. Equal ids stay equal.
fn mistral_id(id: &str) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    Sha256::digest(id)[..9]
        .iter()
        .map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()]))
        .collect()
}
