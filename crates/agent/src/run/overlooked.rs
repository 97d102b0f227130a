//! Notices an answer that was given without the facts. A small model often says that it has no access to what its tools
//! would give it, or makes up what a file says.

use std::sync::LazyLock;

use regex::Regex;

use super::Run;
use super::prompt::MAX_REPEATED_QUESTION_BYTES;
use crate::tools;

/// The name of a document or of data. Other endings would take in "Node.js" and "example.com".
static FILE_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let endings = "txt|md|rst|log|[ct]sv|jsonl?|ya?ml|toml|ini|cfg|conf|xml";
    Regex::new(&format!(r"(?i)[\w./:-]*\w\.({endings})\b")).expect("a valid pattern")
});

static PLEADS_NO_ACCESS: LazyLock<Regex> = LazyLock::new(|| {
    let english =
        r"\bI (don.t|do not) have (the (cap)?ability|(\w+ )?access)|\bI (can.t|cannot|am unable to) access";
    Regex::new(&format!("(?i){english}|não (tenho acesso|(consigo|posso) acessar)")).expect("a valid pattern")
});

impl Run {
    /// What to fetch before `draft` can be believed. A long question is a document, whose words ask for nothing.
    pub(super) fn overlooked(&self, draft: &str) -> Option<String> {
        let question = Some(&self.start.question).filter(|it| it.len() <= MAX_REPEATED_QUESTION_BYTES)?;
        let mut names = FILE_NAME.find_iter(question).map(|name| name.as_str());
        match names.find(|name| self.is_tool("read_file") && !name.contains("://") && !self.has_met(name)) {
            Some(name) => Some(format!("Read {name}.")),
            None => {
                (self.calls().next().is_none() && PLEADS_NO_ACCESS.is_match(draft)).then(|| question.clone())
            }
        }
    }

    /// Whether a call or a result has named the file.
    fn has_met(&self, name: &str) -> bool {
        let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        self.calls().filter(|it| it.call.tool != tools::CALCULATE).any(|it| {
            let result = it.result.as_ref().map_or("", |(_, output)| &output.text);
            [&it.call.label(), result].iter().any(|text| text.to_lowercase().contains(&name))
        })
    }
}
