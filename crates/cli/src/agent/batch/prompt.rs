//! From an item's fields to its question.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};

const QUESTION_FIELDS: [&str; 3] = ["question", "pergunta", "prompt"];
static BRACES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{([^{}]+)\}").expect("a valid pattern"));
static PLAIN_NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\w[\w .-]*$").expect("a valid pattern"));

/// An item's fields by name, in their order.
#[derive(Default)]
pub struct Fields(pub Vec<(String, String)>);

impl Fields {
    /// Names match in any letter case, and with spaces around them.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| is_same_name(key, name)).map(|(_, value)| value.trim())
    }

    pub fn names(&self) -> String {
        self.0.iter().map(|(name, _)| format!("{name:?}")).collect::<Vec<_>>().join(", ")
    }
}

fn is_same_name(one: &str, other: &str) -> bool {
    one.trim().to_lowercase() == other.trim().to_lowercase()
}

pub struct Prompt {
    /// With none, each item holds its own question. If it names no field, the item's fields follow it.
    pub text: Option<String>,
    /// The field that identifies the item, in place of `id`.
    pub id_field: Option<String>,
    /// The field that says whom the item is about.
    pub subject_field: Option<String>,
    /// Whom an item is about if no field says.
    pub subject: Option<String>,
}

impl Prompt {
    pub fn question(&self, fields: &Fields) -> Result<String> {
        for (flag, name) in [("--id-field", &self.id_field), ("--subject-field", &self.subject_field)] {
            if let Some(name) = name.as_ref().filter(|name| fields.get(name).is_none()) {
                bail!("{flag} is {name:?}, but the fields are {}", fields.names());
            }
        }
        let question = match &self.text {
            None => QUESTION_FIELDS.iter().find_map(|name| fields.get(name)).map(Into::into).with_context(
                || {
                    format!(
                        "there is no field \"question\" among {}; rename one, or name it in --prompt",
                        fields.names()
                    )
                },
            )?,
            Some(template) if self.picks_from(fields) => fill(template, fields)?,
            Some(instruction) => format!("{instruction}\n\n{}", self.content(fields)?),
        };
        ensure!(!question.trim().is_empty(), "the question is empty");
        Ok(question)
    }

    pub fn id(&self, fields: &Fields) -> Option<String> {
        fields.get(self.id_name()).filter(|id| !id.is_empty()).map(Into::into)
    }

    /// Whether the id or the subject is among them.
    pub fn identifies(&self, fields: &Fields) -> bool {
        [self.id_name()]
            .into_iter()
            .chain(self.subject_field.as_deref())
            .any(|name| fields.get(name).is_some())
    }

    fn id_name(&self) -> &str {
        self.id_field.as_deref().unwrap_or("id")
    }

    /// A run with no subject could never be erased on its person's request, so a blank one is an error.
    pub fn subject(&self, fields: &Fields) -> Result<Option<String>> {
        let Some(name) = &self.subject_field else { return Ok(self.subject.clone()) };
        let own = fields.get(name).filter(|subject| !subject.is_empty()).map(Into::into);
        let subject = own.or_else(|| self.subject.clone());
        ensure!(subject.is_some(), "its subject, the field {name:?}, is blank; fill it in");
        Ok(subject)
    }

    /// Every field but the id, which has its own place in the output. Spreadsheets allow columns of one name, or none.
    pub fn carried(&self, fields: &Fields) -> Fields {
        let mut occurrences = HashMap::<&str, u32>::new();
        let mut carried = Vec::new();
        for (name, value) in &fields.0 {
            let name = name.trim();
            let occurrence = *occurrences.entry(name).and_modify(|count| *count += 1).or_insert(1);
            let is_id = occurrence == 1 && is_same_name(name, self.id_name());
            let is_blank = name.is_empty() && value.trim().is_empty();
            if !is_id && !is_blank {
                let name = if occurrence == 1 { name.into() } else { format!("{name}_{occurrence}") };
                carried.push((name, value.clone()));
            }
        }
        Fields(carried)
    }

    /// Whether the question is made of fields that are chosen by name, and not of all that there are.
    pub fn picks_from(&self, fields: &Fields) -> bool {
        self.text.as_ref().is_none_or(|text| holes(text, fields).next().is_some())
    }

    fn content(&self, fields: &Fields) -> Result<String> {
        let left_out = [Some(""), Some(self.id_name()), self.subject_field.as_deref()];
        let is_content = |name: &str| !left_out.iter().flatten().any(|other| is_same_name(name, other));
        let content: Vec<_> = fields.0.iter().filter(|(name, _)| is_content(name)).collect();
        ensure!(content.iter().any(|(_, value)| !value.trim().is_empty()), "the item is empty");
        let lines: Vec<_> = match content.as_slice() {
            [(_, only)] => vec![only.trim().into()],
            all => all.iter().map(|(name, value)| format!("{}: {}", name.trim(), value.trim())).collect(),
        };
        Ok(lines.join("\n"))
    }
}

/// Braces around anything but a plain name or one of the fields, as in an example of JSON, are text.
fn holes<'a>(text: &'a str, fields: &'a Fields) -> impl Iterator<Item = Captures<'a>> {
    let is_field = |name: &str| !name.trim().is_empty() && fields.get(name).is_some();
    BRACES.captures_iter(text).filter(move |hole| PLAIN_NAME.is_match(&hole[1]) || is_field(&hole[1]))
}

/// Fields are filled in once, so braces in their values stay text.
fn fill(template: &str, fields: &Fields) -> Result<String> {
    let (mut filled, mut end) = (String::new(), 0);
    for hole in holes(template, fields) {
        let value = fields.get(&hole[1]);
        let value = value
            .with_context(|| format!("--prompt names {}, but the fields are {}", &hole[0], fields.names()))?;
        filled.extend([&template[end..hole.get_match().start()], value]);
        end = hole.get_match().end();
    }
    Ok(filled + &template[end..])
}
