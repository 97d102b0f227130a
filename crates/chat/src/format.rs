//! The ways in which models write tool calls. Each is one [`Syntax`], from which come its grammar, its parser, its
//! detection, and the text of earlier calls for a template that cannot show them.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::python::dumps;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    Hermes,
    QwenXml,
    Llama3,
    Mistral,
    /// Mistral's since 2025, where the name stands outside the JSON.
    MistralArgs,
    SmolLm2,
    /// That of Granite 3.
    Granite,
    /// That of gpt-oss, in which a call is a message of its own.
    Harmony,
    Gemma4,
    /// Hermes' syntax under a prompt of our own, for a template that knows no tools.
    Generic,
}

/// In a syntax's text, stands for a little optional whitespace.
pub(crate) const GAP: char = '~';
pub(crate) const QUOTE_MARK: &str = "<|\"|>";

/// Calls read `open call (separator call)* close`, and each
/// `before_name NAME after_name ARGUMENTS after_arguments`.
pub(crate) struct Syntax {
    /// Text that commits the model to calling. Each begins the first call.
    pub triggers: &'static [&'static str],
    /// Whether a trigger counts only at the start of the reply.
    pub at_start_only: bool,
    /// The alternatives, the usual one first.
    pub open: &'static [&'static str],
    pub before_name: &'static str,
    /// The alternatives, the usual one first.
    pub after_name: &'static [&'static str],
    pub arguments: Arguments,
    pub after_arguments: &'static str,
    /// `None` if a reply holds one call at most.
    pub separator: Option<&'static str>,
    pub close: &'static str,
    /// Whether the model says that no tool fits with `open close`.
    pub may_be_empty: bool,
    /// Tokens that end a reply, whatever the configuration lists.
    pub stop_tokens: &'static [&'static str],
}

pub(crate) enum Arguments {
    /// One JSON object.
    Json,
    /// `before_key KEY after_key VALUE after_value` for each, where a string is bare and any other value is JSON.
    Tagged(Tags),
    /// Like a JSON object, but keys are bare and sorted, and a string stands unescaped between two [`QUOTE_MARK`]s.
    Marked,
}

pub(crate) struct Tags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub after_value: &'static str,
}

const HERMES: Syntax = Syntax {
    triggers: &["<tool_call>"],
    at_start_only: false,
    open: &[""],
    before_name: "<tool_call>\n{\"name\": \"",
    after_name: &["\", \"arguments\": "],
    arguments: Arguments::Json,
    after_arguments: "}\n</tool_call>",
    separator: Some("\n"),
    close: "",
    may_be_empty: false,
    stop_tokens: &[],
};

const QWEN_XML: Syntax = Syntax {
    before_name: "<tool_call>\n<function=",
    after_name: &[">\n"],
    arguments: Arguments::Tagged(Tags {
        before_key: "<parameter=",
        after_key: ">\n",
        after_value: "\n</parameter>\n",
    }),
    after_arguments: "</function>\n</tool_call>",
    ..HERMES
};

const LLAMA3: Syntax = Syntax {
    triggers: &["{\"name\":", "{\"type\": \"function\","],
    at_start_only: true,
    open: &["{", "{\"type\": \"function\", "],
    before_name: "\"name\": \"",
    after_name: &["\", \"parameters\": "],
    after_arguments: "}",
    separator: None,
    ..HERMES
};

const MISTRAL: Syntax = Syntax {
    triggers: &["[TOOL_CALLS]"],
    open: &["[TOOL_CALLS]~["],
    before_name: "{\"name\": \"",
    after_arguments: "}",
    separator: Some(", "),
    close: "]",
    ..HERMES
};

const MISTRAL_ARGS: Syntax = Syntax {
    open: &[""],
    before_name: "[TOOL_CALLS]",
    after_name: &["[ARGS]"],
    after_arguments: "",
    separator: Some(""),
    close: "",
    ..MISTRAL
};

/// Granite 3.1 writes the second, as plain text, although its template asks for the first.
const GRANITE: Syntax = Syntax {
    triggers: &["<|tool_call|>", "<tool_call>"],
    open: &["<|tool_call|>~[", "<tool_call>~["],
    ..MISTRAL
};

const SMOLLM2: Syntax = Syntax {
    open: &["<tool_call>[~"],
    before_name: "{\"name\": \"",
    after_arguments: "}",
    separator: Some(", ~"),
    close: "~]</tool_call>",
    may_be_empty: true,
    ..HERMES
};

/// The template names the recipient before the channel, and the model mostly names it after.
const HARMONY: Syntax = Syntax {
    triggers: &[" to=functions", "<|channel|>commentary to=functions", "<|channel|>analysis to=functions"],
    open: &[" to=", "<|channel|>commentary to=", "<|channel|>analysis to="],
    before_name: "functions.",
    after_name: &[
        "<|channel|>commentary json<|message|>",
        "<|channel|>commentary <|constrain|>json<|message|>",
        " <|constrain|>json<|message|>",
        " json<|message|>",
        "<|message|>",
    ],
    after_arguments: "",
    separator: None,
    stop_tokens: &["<|return|>", "<|call|>"],
    ..HERMES
};

const GEMMA4: Syntax = Syntax {
    triggers: &["<|tool_call>"],
    before_name: "<|tool_call>call:",
    after_name: &[""],
    arguments: Arguments::Marked,
    after_arguments: "<tool_call|>",
    separator: Some(""),
    stop_tokens: &["<|tool_response>"],
    ..HERMES
};

/// The system prompt that SmolLM2 was trained with, from its model card (Hugging Face, Apache-2.0).
const SMOLLM2_PROMPT: &str = "\
You are an expert in composing functions. You are given a question and a set of possible functions. \n\
Based on the question, you will need to make one or more function/tool calls to achieve the purpose. \n\
If none of the functions can be used, point it out and refuse to answer. \n\
If the given question lacks the parameters required by the function, also point it out.

You have access to the following tools:
<tools>{tools}</tools>

The output MUST strictly adhere to the following format, and NO other text MUST be included.
The example format is as follows. Please make sure the parameter type is correct. \
If no function call is needed, please make the tool calls an empty list '[]'.
<tool_call>[
{\"name\": \"func_name1\", \"arguments\": {\"argument1\": \"value1\", \"argument2\": \"value2\"}},
... (more tool calls as required)
]</tool_call>";

/// Replaces that prompt after a result. Under any part of it, the model repeats its call in place of answering.
const SMOLLM2_AFTER_RESULT: &str = "\
You are a helpful assistant. You have access to the following tools:
<tools>{tools}</tools>

Answer the user in plain words from the results of the calls made so far. \
Call a tool again only if something is still missing.";

impl ToolFormat {
    pub const ALL: [Self; 10] = [
        Self::Hermes,
        Self::QwenXml,
        Self::Llama3,
        Self::Mistral,
        Self::MistralArgs,
        Self::SmolLm2,
        Self::Granite,
        Self::Harmony,
        Self::Gemma4,
        Self::Generic,
    ];

    /// For messages.
    pub fn names() -> String {
        Self::ALL.map(Self::name).join(", ")
    }

    fn name(self) -> &'static str {
        match self {
            Self::Hermes => "hermes",
            Self::QwenXml => "qwen-xml",
            Self::Llama3 => "llama3",
            Self::Mistral => "mistral",
            Self::MistralArgs => "mistral-args",
            Self::SmolLm2 => "smollm2",
            Self::Granite => "granite",
            Self::Harmony => "harmony",
            Self::Gemma4 => "gemma4",
            Self::Generic => "generic",
        }
    }

    pub(crate) fn syntax(self) -> &'static Syntax {
        match self {
            Self::Hermes | Self::Generic => &HERMES,
            Self::QwenXml => &QWEN_XML,
            Self::Llama3 => &LLAMA3,
            Self::Mistral => &MISTRAL,
            Self::MistralArgs => &MISTRAL_ARGS,
            Self::SmolLm2 => &SMOLLM2,
            Self::Granite => &GRANITE,
            Self::Harmony => &HARMONY,
            Self::Gemma4 => &GEMMA4,
        }
    }

    /// The format in which `text` calls the function `name`, whitespace aside.
    pub(crate) fn of_call(text: &str, name: &str) -> Option<Self> {
        let squeeze = |text: &str| text.replace(|c: char| c.is_whitespace() || c == GAP, "");
        let text = squeeze(text);
        Self::ALL.into_iter().find(|format| {
            let Syntax { open, before_name, after_name, .. } = format.syntax();
            text.contains(&squeeze(&[open[0], before_name, name, after_name[0]].concat()))
        })
    }

    /// Tells the model of `tools`, where its template does not.
    pub(crate) fn instructions(self, tools: &[Value], may_answer_from_result: bool) -> String {
        if self == Self::SmolLm2 {
            let prompt = if may_answer_from_result { SMOLLM2_AFTER_RESULT } else { SMOLLM2_PROMPT };
            return prompt.replace("{tools}", &dumps(&tools.into()));
        }
        let tools: Vec<_> = tools.iter().map(dumps).collect();
        let example =
            self.syntax().write(&[("function_name", serde_json::json!({"argument_name": "value"}))]);
        format!(
            "You can call these functions:\n<tools>\n{}\n</tools>\n\n\
             To call one, write exactly this form, with its name and arguments:\n{example}\n\n\
             Its result comes in the next message. When you need no function, answer in plain text.",
            tools.join("\n")
        )
    }
}

impl Syntax {
    /// Text that holds every marker which a call may have.
    pub fn markup(&self) -> String {
        self.write(&[("f", serde_json::json!({"key": "value"}))]) + &self.after_name.concat()
    }

    /// `calls`, each a name and an object of arguments, as the model would write them.
    pub fn write(&self, calls: &[(&str, Value)]) -> String {
        let tight = |text: &str| text.replace(GAP, "");
        let calls: Vec<_> = calls
            .iter()
            .map(|(name, arguments)| {
                let arguments = self.arguments.write(arguments);
                [self.before_name, name, self.after_name[0], &arguments, self.after_arguments].concat()
            })
            .collect();
        let (open, close) = (tight(self.open[0]), tight(self.close));
        let separator = self.separator.map_or_else(|| format!("{close}\n{open}"), tight);
        format!("{open}{}{close}", calls.join(&separator))
    }
}

impl Arguments {
    fn write(&self, arguments: &Value) -> String {
        match self {
            Self::Json => dumps(arguments),
            Self::Tagged(tags) => tags.write(arguments),
            Self::Marked => write_marked(arguments),
        }
    }
}

impl Tags {
    fn write(&self, arguments: &Value) -> String {
        let write = |(key, value): (&String, &Value)| {
            let value = value.as_str().map_or_else(|| dumps(value), str::to_owned);
            [self.before_key, key, self.after_key, &value, self.after_value].concat()
        };
        arguments.as_object().into_iter().flatten().map(write).collect()
    }
}

pub(crate) fn write_marked(value: &Value) -> String {
    match value {
        Value::String(text) => [QUOTE_MARK, text, QUOTE_MARK].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(write_marked)).join(",")),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|(key, _)| key.to_lowercase());
            let members = members.iter().map(|(key, value)| format!("{key}:{}", write_marked(value)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        scalar => dumps(scalar),
    }
}

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|format| format.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| format!("unknown tool format `{name}`; use one of {}", Self::names()))
    }
}

impl fmt::Display for ToolFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
