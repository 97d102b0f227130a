//! Text with `{parameter}` holes, which the model fills, and `${VARIABLE}` holes, which the environment fills.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::parameters::Parameters;
use super::secrets::Secrets;

/// Braces that do not hold a plain name are text, so that an `awk` or `jq` program needs no escaping.
/// `{{name}}` stands for the text `{name}`.
static HOLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{(?<literal>\{\w+\})\}|\$\{(?<variable>\w+)\}|\{(?<parameter>[\w--\d]\w*)\}")
        .expect("a valid pattern")
});

#[derive(Debug)]
pub(super) enum Part {
    Text(String),
    Secret(String),
    Parameter(String),
}

#[derive(Debug)]
pub(super) struct Template(pub Vec<Part>);

impl Template {
    /// Reads the variables now, so that a missing one shows before the first run.
    pub fn parse(text: &str, parameters: &Parameters) -> Result<Self, String> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for hole in HOLE.captures_iter(text) {
            let whole = hole.get_match();
            parts.push(Part::Text(text[end..whole.start()].into()));
            end = whole.end();
            parts.push(if let Some(literal) = hole.name("literal") {
                Part::Text(literal.as_str().into())
            } else if let Some(name) = hole.name("variable").map(|name| name.as_str()) {
                Part::Secret(std::env::var(name).map_err(|_| format!("set the environment variable {name}"))?)
            } else if parameters.declares(&hole["parameter"]) {
                Part::Parameter(hole["parameter"].into())
            } else {
                let hole = whole.as_str();
                return Err(format!(
                    "{hole} is not one of its parameters; declare it, or write {{{hole}}} for the text"
                ));
            });
        }
        parts.push(Part::Text(text[end..].into()));
        Ok(Self(parts))
    }

    /// Text in which only the environment has a say. The variables' values join `secrets`.
    pub fn fixed(text: &str, secrets: &mut Secrets) -> Result<String, String> {
        let template = Self::parse(text, &Parameters::default())?;
        secrets.add(template.secrets());
        Ok(template.prefix())
    }

    /// What comes before the first parameter.
    pub fn prefix(&self) -> String {
        let fixed = self.0.iter().map_while(|part| match part {
            Part::Text(text) | Part::Secret(text) => Some(text.as_str()),
            Part::Parameter(_) => None,
        });
        fixed.collect()
    }

    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter_map(|part| if let Part::Parameter(name) = part { Some(name.as_str()) } else { None })
    }

    pub fn secrets(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .filter_map(|part| if let Part::Secret(value) = part { Some(value.clone()) } else { None })
    }

    /// `None` if the call leaves out a parameter that the template uses.
    pub fn fill(
        &self,
        values: &BTreeMap<String, String>,
        escape: impl Fn(String) -> String,
    ) -> Option<String> {
        let parts = self.0.iter().map(|part| match part {
            Part::Text(text) | Part::Secret(text) => Some(text.clone()),
            Part::Parameter(name) => values.get(name).cloned().map(&escape),
        });
        parts.collect()
    }
}
