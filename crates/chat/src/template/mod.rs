//! Chat templates, rendered as transformers renders them.

mod abilities;

use std::io;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use regex::Regex;
use serde_json::{Map, Value};

pub(crate) use abilities::Abilities;

use crate::json::remove_marks;
use crate::{LoadError, MAX_PROMPT_BYTES, RequestError};

/// One unit is an instruction, or 64 bytes handled.
const FUEL: u64 = 10_000_000;
const NAME: &str = "chat template";

/// `{% generation %}` marks the assistant's text for training, and renders as its body.
static GENERATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern"));

/// A compiled Jinja chat template.
pub struct Template {
    environment: Environment<'static>,
    source: String,
    /// Variables that every rendering has.
    globals: Map<String, Value>,
}

impl Template {
    /// `globals` are the tokenizer's named tokens, such as `bos_token`.
    pub fn new(source: &str, globals: &Map<String, Value>) -> Result<Self, LoadError> {
        let failed = |error: minijinja::Error| LoadError::Template(error.to_string());
        // Jinja reads every line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = GENERATION.replace_all(&source, "${1}${2}with${3}").into_owned();

        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?;
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        // Debug information would copy the conversation into error messages.
        environment.set_debug(false);
        crate::python::install(&mut environment);
        environment.add_template_owned(NAME, source.clone()).map_err(failed)?;

        let mut globals = globals.clone();
        globals.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        Ok(Self { environment, source, globals })
    }

    /// Renders with `variables`, such as `messages`, `tools` and `add_generation_prompt`.
    pub fn render(&self, variables: Map<String, Value>) -> Result<String, RequestError> {
        let mut context = self.globals.clone();
        context.extend(variables);
        let variables = minijinja::Value::from(Serde(&context));
        drop(context);
        let mut text = PromptText::default();
        let template = self.environment.get_template(NAME);
        match template.and_then(|template| template.render_captured_to(variables, &mut text).map(drop)) {
            Ok(()) => Ok(remove_marks(&String::from_utf8_lossy(&text.bytes)).into_owned()),
            Err(_) if text.is_too_long => {
                let message = format!("the prompt passes the limit of {MAX_PROMPT_BYTES} bytes; shorten it");
                Err(RequestError::new("context_length_exceeded", "messages", message))
            }
            Err(error) => {
                let message = format!("the model's chat template cannot render this conversation: {error}");
                Err(RequestError::new("chat_template_error", "messages", message))
            }
        }
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }
}

/// Stops a template at the limit on a prompt, which it can pass by far if it writes a long variable in every turn.
#[derive(Default)]
struct PromptText {
    bytes: Vec<u8>,
    is_too_long: bool,
}

impl io::Write for PromptText {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        self.is_too_long |= self.bytes.len() + more.len() > MAX_PROMPT_BYTES;
        if self.is_too_long { Err(io::ErrorKind::FileTooLarge.into()) } else { self.bytes.write(more) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
