//! Rewrites GBNF, the notation of llama.cpp and of vLLM's grammars, as Lark.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::terminal;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"#.*|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d, ]+\}|::=|[\w-]+|\S"#)
        .expect("a valid pattern")
});
/// GBNF's escapes are a regex's too, so only the characters between them change.
static CHARACTER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)\\.|.").expect("a valid pattern"));

pub fn to_lark(text: &str) -> Result<String, String> {
    let tokens = TOKEN.find_iter(text).map(|token| token.as_str()).filter(|token| !token.starts_with('#'));
    let rules = split_rules(&Vec::from_iter(tokens))?;
    let terminals = without_recursion(&rules);
    let names: HashMap<&str, String> = (rules.iter().enumerate())
        .map(|(index, (name, _))| {
            (*name, format!("{}{index}", if terminals.contains(name) { "T" } else { "r" }))
        })
        .collect();

    let mut lark = format!("start: {}", names.get("root").ok_or("it has no rule named root")?);
    for (name, body) in &rules {
        let items = body.iter().map(|token| item(token, &names)).collect::<Result<Vec<_>, _>>()?;
        lark += &format!("\n{}: {}", names[name], items.join(" "));
    }
    Ok(lark)
}

type Rule<'a> = (&'a str, Vec<&'a str>);

fn split_rules<'a>(tokens: &[&'a str]) -> Result<Vec<Rule<'a>>, String> {
    let mut rules: Vec<Rule> = Vec::new();
    for (at, &token) in tokens.iter().enumerate().filter(|(_, token)| **token != "::=") {
        if tokens.get(at + 1) == Some(&"::=") {
            rules.push((token, Vec::new()));
        } else {
            rules.last_mut().ok_or("it must begin with a rule, such as root ::= \"yes\"")?.1.push(token);
        }
    }
    Ok(rules)
}

/// The rules that lead to none which holds itself. As terminals, they cost the parser nothing.
fn without_recursion<'a>(rules: &[Rule<'a>]) -> HashSet<&'a str> {
    let mut undecided: HashSet<&str> = rules.iter().map(|(name, _)| *name).collect();
    let mut found = HashSet::new();
    loop {
        let num_found = found.len();
        for (name, body) in rules {
            if undecided.contains(name) && !body.iter().any(|token| undecided.contains(token)) {
                found.extend(undecided.take(name));
            }
        }
        if found.len() == num_found {
            return found;
        }
    }
}

fn item(token: &str, names: &HashMap<&str, String>) -> Result<String, String> {
    let inside = |open, close| token.strip_prefix(open).and_then(|rest| rest.strip_suffix(close));
    let escaped = |text: &str, is_special: fn(&str) -> bool| {
        let escape = |found: &Captures| match &found[0] {
            character if character.len() == 1 && is_special(character) => regex::escape(character),
            other => other.to_owned(),
        };
        CHARACTER.replace_all(text, escape).into_owned()
    };
    if let Some(text) = inside('"', '"') {
        return Ok(terminal(&escaped(text, |_| true)));
    }
    if let Some(class) = inside('[', ']') {
        return Ok(terminal(&format!("[{}]", escaped(class, |character| "[&~".contains(character)))));
    }
    match token {
        "." => Ok("/(?s:.)/".into()),
        "(" | ")" | "|" | "*" | "+" | "?" => Ok(token.into()),
        _ if token.starts_with('{') => Ok(token.into()),
        _ => names.get(token).cloned().ok_or_else(|| format!("`{token:.40}` is not one of its rules")),
    }
}
