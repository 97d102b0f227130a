//! From an item's fields to its question.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

const QUESTION_FIELDS: [&str; 3] = ["question", "pergunta", "prompt"];
/// Braces around anything but a name, as in an example of JSON, are text.
static HOLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{(\w[\w .-]*)\}").expect("a valid pattern"));

/// An item's fields by name, in their order.
pub struct Fields(pub Vec<(String, String)>);

impl Fields {
    /// Names match in any letter case, and with spaces around them.
    pub fn get(&self, name: &str) -> Option<&str> {
        let name = name.trim().to_lowercase();
        self.0.iter().find(|(key, _)| key.trim().to_lowercase() == name).map(|(_, value)| value.trim())
    }

    fn names(&self) -> String {
        self.0.iter().map(|(name, _)| format!("{name:?}")).collect::<Vec<_>>().join(", ")
    }
}

pub enum Prompt {
    /// Each item holds its own question.
    None,
    /// The item's fields follow it.
    Instruction(String),
    /// It names the fields that it wants.
    Template(String),
}

impl Prompt {
    pub fn new(text: Option<&str>) -> Self {
        match text {
            None => Self::None,
            Some(text) if HOLE.is_match(text) => Self::Template(text.into()),
            Some(text) => Self::Instruction(text.into()),
        }
    }

    /// Fields are filled in once, so braces in their values stay text.
    pub fn question(&self, fields: &Fields) -> Result<String> {
        let question = match self {
            Self::None => {
                QUESTION_FIELDS.iter().find_map(|name| fields.get(name)).map(Into::into).with_context(
                    || {
                        format!(
                            "there is no field \"question\" among {}; rename one, or name it in --prompt",
                            fields.names()
                        )
                    },
                )?
            }
            Self::Instruction(instruction) => {
                let is_content =
                    |name: &str| !["", "id", "subject"].contains(&name.trim().to_lowercase().as_str());
                let content: Vec<_> = fields.0.iter().filter(|(name, _)| is_content(name)).collect();
                let lines: Vec<_> = match content.as_slice() {
                    [(_, only)] => vec![only.trim().into()],
                    all => {
                        all.iter().map(|(name, value)| format!("{}: {}", name.trim(), value.trim())).collect()
                    }
                };
                ensure!(content.iter().any(|(_, value)| !value.trim().is_empty()), "the item is empty");
                format!("{instruction}\n\n{}", lines.join("\n"))
            }
            Self::Template(template) => {
                for hole in HOLE.captures_iter(template) {
                    let name = &hole[1];
                    ensure!(
                        fields.get(name).is_some(),
                        "--prompt names {{{name}}}, but the fields are {}",
                        fields.names()
                    );
                }
                let fill = |hole: &regex::Captures| fields.get(&hole[1]).unwrap_or_default().to_owned();
                HOLE.replace_all(template, fill).into_owned()
            }
        };
        ensure!(!question.trim().is_empty(), "the question is empty");
        Ok(question)
    }
}
