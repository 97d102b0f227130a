//! Grammars that a request gives as text, for its answer or for a tool's input.

mod gbnf;
mod regular;

use llguidance::regex_to_lark;

use super::literal;
use crate::TextGrammar;

pub const MAX_GRAMMAR_BYTES: usize = 32 << 10;
/// llguidance's own additions to Lark, whose cost nothing here bounds.
const EXTENSIONS: [&str; 4] = ["%json", "%lark", "%llguidance", "%regex"];

impl TextGrammar {
    fn check_size(&self) -> Result<(), String> {
        let num_bytes = match self {
            Self::Regex(text) | Self::Lark(text) | Self::Gbnf(text) => text.len(),
            Self::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        };
        match num_bytes {
            ..=MAX_GRAMMAR_BYTES => Ok(()),
            _ => Err(format!("it has {num_bytes} bytes, and the limit is {MAX_GRAMMAR_BYTES}")),
        }
    }

    /// With a rule named `start`.
    pub(super) fn to_lark(&self) -> Result<String, String> {
        self.check_size()?;
        match self {
            Self::Regex(pattern) => Ok(format!("start: {}", terminal(unanchored(pattern)))),
            Self::Choice(choices) if choices.is_empty() => Err("it has no choices".into()),
            Self::Choice(choices) => Ok(format!(
                "start: ANY\nANY: {}",
                Vec::from_iter(choices.iter().map(|it| literal(it))).join(" | ")
            )),
            Self::Lark(rules) => match EXTENSIONS.iter().find(|&&extension| rules.contains(extension)) {
                Some(extension) => Err(format!("{extension} is not part of Lark")),
                None => Ok(rules.clone()),
            },
            Self::Gbnf(rules) => gbnf::to_lark(rules),
        }
    }

    /// A regular expression without anchors, for text that lies inside a call. All that it matches follows the grammar,
    /// but a rule that holds itself nests only a few levels.
    pub fn to_pattern(&self) -> Result<String, String> {
        self.check_size()?;
        let pattern = match self {
            Self::Regex(pattern) => unanchored(pattern).to_owned(),
            Self::Lark(rules) => regular::from_lark(rules)?,
            Self::Choice(_) | Self::Gbnf(_) => return Err("a tool's grammar is Lark or a regex".into()),
        };
        // The last line says what is wrong. Those before it quote the pattern.
        let fault = |error: regex_syntax::Error| error.to_string().lines().last().unwrap_or("").to_owned();
        regex_syntax::ast::parse::Parser::new().parse(&pattern).map_err(|error| fault(error.into()))?;
        Ok(pattern)
    }
}

/// A pattern as a Lark terminal.
pub(super) fn terminal(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, ""))
}

fn unanchored(pattern: &str) -> &str {
    let pattern = pattern.strip_prefix('^').unwrap_or(pattern);
    let is_unescaped = |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    pattern.strip_suffix('$').filter(is_unescaped).unwrap_or(pattern)
}
