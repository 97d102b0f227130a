//! Chat templates, rendered as transformers renders them.

mod abilities;
mod python;

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use regex::Regex;
use serde_json::{Map, Value};

pub(crate) use abilities::Abilities;
pub(crate) use python::dumps;

use crate::json::remove_marks;
use crate::{LoadError, RequestError};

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
        python::install(&mut environment);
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
        let text = self.environment.get_template(NAME).and_then(|template| template.render(variables));
        let text = text.map_err(|error| {
            let message = format!("the model's chat template cannot render this conversation: {error}");
            RequestError::new("chat_template_error", "messages", message)
        })?;
        Ok(remove_marks(&text).into_owned())
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }
}
