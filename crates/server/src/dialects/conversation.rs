//! Converts the conversation, tools and formats of Chat Completions to those of `pavio-chat`.

use pavio_api as api;
use pavio_chat as chat;

use crate::body::Body;
use crate::error::ApiError;
use crate::images;

pub const TEXT_ONLY: &str = "this server reads only text and images, and writes only text";
pub const FUNCTIONS_ONLY: &str = "this route takes only tools of type `function`";

pub fn convert(request: api::ChatRequest) -> Result<chat::Conversation, ApiError> {
    Ok(chat::Conversation {
        continues_last: request.extra.get("continue_final_message").is_some_and(|it| *it == true),
        messages: request.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
        tools: request.tools.into_iter().enumerate().map(tool).collect::<Result<_, _>>()?,
        tool_choice: tool_choice(request.tool_choice)?,
        parallel_tool_calls: request.parallel_tool_calls,
        response_format: response_format(request.response_format)?,
        reasoning_effort: request.reasoning_effort.map(|effort| effort.parse()).transpose()?,
        template_kwargs: request.chat_template_kwargs,
        stop: request.stop,
        ..chat::Conversation::default()
    })
}

fn message((index, message): (usize, api::Message)) -> Result<chat::Message, ApiError> {
    let param = format!("messages[{index}]");
    // OpenRouter and vLLM name it so, and clients send back what they were given.
    let other_reasoning = message.extra.get("reasoning").and_then(|text| text.as_str()).map(str::to_owned);
    let call = |call: api::ToolCall| chat::ToolCall {
        id: call.id,
        name: call.function.name,
        arguments: call.function.arguments,
    };
    Ok(chat::Message {
        role: role(&param, message.role)?,
        name: message.name,
        reasoning: message.reasoning_content.or(other_reasoning),
        tool_calls: message.tool_calls.into_iter().map(call).collect(),
        tool_call_id: message.tool_call_id,
        ..content(&format!("{param}.content"), message.content)?
    })
}

pub fn role(message_param: &str, role: api::Role) -> Result<chat::Role, ApiError> {
    match role {
        api::Role::System | api::Role::Developer => Ok(chat::Role::System),
        api::Role::User => Ok(chat::Role::User),
        api::Role::Assistant => Ok(chat::Role::Assistant),
        api::Role::Tool => Ok(chat::Role::Tool),
        _ => {
            Err(ApiError::unsupported(format!("{message_param}.role"), "this server does not know the role"))
        }
    }
}

/// A message with only this content, its parts joined.
pub fn content(param: &str, content: Option<api::Content>) -> Result<chat::Message, ApiError> {
    let parts = match content {
        Some(api::Content::Parts(parts)) => parts,
        other => {
            return Ok(chat::Message::new(
                chat::Role::User,
                other.as_ref().map(api::Content::text).unwrap_or_default(),
            ));
        }
    };
    let mut joined = chat::Message::default();
    for (index, part) in parts.iter().enumerate() {
        let (param, kind) = (format!("{param}[{index}]"), &part.kind);
        joined.append(match part.as_text() {
            _ if kind == "image_url" || kind == "input_image" => image_part(param, part)?,
            Some(text) => chat::Message::new(chat::Role::User, text),
            None if let Some(id) = part.extra.get("file").and_then(|file| file["file_id"].as_str()) => {
                image(param, chat::ImageSource::File(id.to_owned()), false)
            }
            None if kind.ends_with("text") => return Err(ApiError::missing(format!("{param}.text"))),
            None => return Err(ApiError::unsupported(param, format!("it is `{kind:.40}`, but {TEXT_ONLY}"))),
        });
    }
    Ok(joined)
}

/// Chat Completions has the URL and the detail in an object, and Responses in the part itself.
fn image_part(param: String, part: &api::ContentPart) -> Result<chat::Message, ApiError> {
    let field = |name: &str| part.extra.get(name).unwrap_or_default();
    let source =
        match (field("image_url").as_str().or(field("image_url")["url"].as_str()), field("file_id").as_str())
        {
            (Some(url), _) => images::source_of_url(&param, url)?,
            (None, Some(id)) => chat::ImageSource::File(id.to_owned()),
            (None, None) => return Err(ApiError::missing(format!("{param}.image_url"))),
        };
    Ok(image(param, source, *field("detail") == "low" || field("image_url")["detail"] == "low"))
}

/// A message with only this image.
pub fn image(param: String, source: chat::ImageSource, is_coarse: bool) -> chat::Message {
    let image = chat::Image { offset: 0, param, source, is_coarse, marker: "", text: String::new() };
    chat::Message { images: vec![image], ..chat::Message::default() }
}

fn tool((index, tool): (usize, api::Tool)) -> Result<chat::Tool, ApiError> {
    if tool.kind != "function" {
        return Err(unsupported_tool(&format!("tools[{index}]"), &tool.kind));
    }
    tool.function.map(function).ok_or_else(|| ApiError::missing(format!("tools[{index}].function")))
}

fn unsupported_tool(tool_param: &str, kind: &str) -> ApiError {
    ApiError::unsupported(format!("{tool_param}.type"), format!("it is `{kind:.40}`, but {FUNCTIONS_ONLY}"))
}

pub fn function(function: api::Function) -> chat::Tool {
    chat::Tool {
        name: function.name,
        description: function.description,
        parameters: function.parameters,
        strict: function.strict.unwrap_or(false),
        text_pattern: None,
    }
}

pub fn tool_choice(choice: Option<api::ToolChoice>) -> Result<chat::ToolChoice, ApiError> {
    Ok(match choice.unwrap_or_default() {
        api::ToolChoice::Auto => chat::ToolChoice::Auto,
        api::ToolChoice::None => chat::ToolChoice::None,
        api::ToolChoice::Required => chat::ToolChoice::Required,
        api::ToolChoice::Function(name) => chat::ToolChoice::Function(name),
        api::ToolChoice::AutoAmong(names) => chat::ToolChoice::Allowed { names, required: false },
        api::ToolChoice::RequiredAmong(names) => chat::ToolChoice::Allowed { names, required: true },
        _ => return Err(ApiError::unsupported("tool_choice", FUNCTIONS_ONLY)),
    })
}

pub fn response_format(format: Option<api::ResponseFormat>) -> Result<chat::ResponseFormat, ApiError> {
    Ok(match format.unwrap_or_default() {
        api::ResponseFormat::Text => chat::ResponseFormat::Text,
        api::ResponseFormat::JsonObject => chat::ResponseFormat::JsonObject,
        api::ResponseFormat::JsonSchema(format) => json_schema("response_format.json_schema", format)?,
        _ => return Err(ApiError::unsupported("response_format", "use text, json_object or json_schema")),
    })
}

/// The format's description joins its schema's, which the model reads.
pub fn json_schema(param: &str, format: api::JsonSchema) -> Result<chat::ResponseFormat, ApiError> {
    // Without this check, a schema that was put one level too high would be dropped in silence.
    let mut schema = format.schema.ok_or_else(|| ApiError::missing(format!("{param}.schema")))?;
    if schema.is_object() && format.description.is_some() {
        schema["description"] = joined(format.description.as_deref(), schema["description"].as_str()).into();
    }
    Ok(chat::ResponseFormat::JsonSchema { schema, strict: format.strict.unwrap_or(false) })
}

/// Two descriptions as one.
pub fn joined(outer: Option<&str>, inner: Option<&str>) -> Option<String> {
    outer.or(inner).map(|_| Vec::from_iter(outer.into_iter().chain(inner)).join("\n"))
}

/// llama.cpp enforces a `schema` beside `json_object`, so its clients would not notice that it is dropped.
pub fn refuse_stray_schema(body: &Body) -> Result<(), ApiError> {
    match body.get("response_format") {
        Some(format) if format["type"] == "json_object" && !format["schema"].is_null() => {
            Err(ApiError::unsupported(
                "response_format.schema",
                "use the type `json_schema`, and put it in `json_schema.schema`",
            ))
        }
        _ => Ok(()),
    }
}
