//! Writes a Lark grammar as one regular expression, which every tool format can hold a string to.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

const MAX_PATTERN_BYTES: usize = 16 << 10;
/// Of rules within rules. The regex's parser has a limit of its own on nested groups.
const MAX_DEPTH: usize = 48;
/// How often a rule may be entered from within itself, tried in turn until the pattern fits.
const NESTINGS: [usize; 5] = [8, 4, 2, 1, 0];
const NOTHING: &str = r"[^\s\S]";

/// What `%import common` gives.
const COMMON: &str = r##"
DIGIT: "0".."9"
HEXDIGIT: DIGIT | "a".."f" | "A".."F"
INT: DIGIT+
SIGNED_INT: /[+-]/? INT
DECIMAL: INT "." INT? | "." INT
_EXP: /[eE]/ SIGNED_INT
FLOAT: INT _EXP | DECIMAL _EXP?
SIGNED_FLOAT: /[+-]/? FLOAT
NUMBER: FLOAT | INT
SIGNED_NUMBER: /[+-]/? NUMBER
ESCAPED_STRING: /"(\\.|[^"\\\n])*"/
LCASE_LETTER: "a".."z"
UCASE_LETTER: "A".."Z"
LETTER: LCASE_LETTER | UCASE_LETTER
WORD: LETTER+
CNAME: ("_" | LETTER) ("_" | LETTER | DIGIT)*
WS_INLINE: /[ \t]+/
WS: /[ \t\f\r\n]+/
CR: "\r"
LF: "\n"
NEWLINE: (CR? LF)+
SH_COMMENT: "#" /.*/
CPP_COMMENT: "//" /.*/
SQL_COMMENT: "--" /.*/
"##;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let comment = r"(?://|#).*";
    let text = r#""(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[imsux]*"#;
    let count = r"~ *\d+(?: *\.\. *\d+)?|\{[\d, ]+\}";
    Regex::new(&format!(r"{comment}|{text}|{count}|->|\.\.|%?\w+|\n|\S")).expect("a valid pattern")
});

pub fn from_lark(text: &str) -> Result<String, String> {
    let grammar = Rules::read(text)?;
    for nesting in NESTINGS {
        let mut writer = Writer { grammar: &grammar, nesting, open: Vec::new(), pattern: String::new() };
        match writer.rule("start") {
            Ok(()) => return Ok(writer.pattern),
            Err(Fault::Invalid(reason)) => return Err(reason),
            Err(Fault::TooLarge) => {}
        }
    }
    Err(format!("written out, it passes {MAX_PATTERN_BYTES} bytes or {MAX_DEPTH} levels; simplify it"))
}

#[derive(Default)]
struct Rules<'a> {
    bodies: HashMap<&'a str, Vec<&'a str>>,
    /// Each one's pattern.
    imported: HashMap<&'a str, String>,
    /// Alternatives that may stand between any two terminals.
    ignored: Vec<&'a str>,
}

impl<'a> Rules<'a> {
    fn read(text: &'a str) -> Result<Self, String> {
        let mut tokens: Vec<&str> = Vec::new();
        for token in TOKEN.find_iter(text).map(|token| token.as_str()) {
            // A rule goes on in a line that starts with a bar.
            while token == "|" && tokens.pop_if(|last| *last == "\n").is_some() {}
            if !token.starts_with("//") && !token.starts_with('#') {
                tokens.push(token);
            }
        }
        let mut rules = Self::default();
        for line in tokens.split(|token| *token == "\n") {
            match line {
                [] => {}
                ["%import", "common", ".", name, "->", alias] => rules.import(name, alias)?,
                ["%import", "common", names @ ..] => {
                    names.iter().filter(|name| is_name(name)).try_for_each(|name| rules.import(name, name))?
                }
                ["%ignore", body @ ..] => {
                    rules.ignored.extend((!rules.ignored.is_empty()).then_some("|").iter().chain(body))
                }
                // The marks before a name, and the priority after it, only shape a parse tree.
                ["?" | "!", name, ":", body @ ..]
                | [name, ":", body @ ..]
                | [name, ".", _, ":", body @ ..] => {
                    rules.bodies.insert(name, without_aliases(body));
                }
                _ => return Err(format!("cannot read the line `{:.60}`", line.join(" "))),
            }
        }
        Ok(rules)
    }

    fn import(&mut self, name: &str, alias: &'a str) -> Result<(), String> {
        static LIBRARY: LazyLock<Rules> = LazyLock::new(|| Rules::read(COMMON).expect("valid rules"));
        let (name, _) = LIBRARY.bodies.get_key_value(name).ok_or(format!("common has no `{name:.40}`"))?;
        let mut writer = Writer { grammar: &LIBRARY, nesting: 0, open: Vec::new(), pattern: String::new() };
        writer.rule(name).map_err(|_| format!("cannot import `{name}`"))?;
        self.imported.insert(alias, writer.pattern);
        Ok(())
    }
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphabetic() || first == '_')
}

fn is_terminal(name: &str) -> bool {
    !name.contains(char::is_lowercase)
}

fn without_aliases<'a>(body: &[&'a str]) -> Vec<&'a str> {
    let is_alias = |at: usize| body[at] == "->" || at > 0 && body[at - 1] == "->";
    (0..body.len()).filter(|&at| !is_alias(at)).map(|at| body[at]).collect()
}

/// Those of the whole body, not of its groups.
fn alternatives<'b, 'a>(body: &'b [&'a str]) -> Vec<&'b [&'a str]> {
    let mut depth = 0;
    let is_bar = |token: &&str| {
        depth += i32::from(matches!(*token, "(" | "[")) - i32::from(matches!(*token, ")" | "]"));
        depth == 0 && *token == "|"
    };
    body.split(is_bar).collect()
}

fn is_quantifier(token: &str) -> bool {
    token.starts_with(['+', '*', '?', '~', '{'])
}

enum Fault {
    TooLarge,
    Invalid(String),
}

struct Writer<'a> {
    grammar: &'a Rules<'a>,
    nesting: usize,
    /// The rules that are being written, the innermost last.
    open: Vec<&'a str>,
    pattern: String,
}

impl<'a> Writer<'a> {
    fn push(&mut self, text: &str) -> Result<(), Fault> {
        self.pattern.push_str(text);
        if self.pattern.len() > MAX_PATTERN_BYTES || self.open.len() > MAX_DEPTH {
            return Err(Fault::TooLarge);
        }
        Ok(())
    }

    /// A rule that only begins or ends with itself is a repetition, which needs no nesting.
    fn rule(&mut self, name: &'a str) -> Result<(), Fault> {
        let Some(body) = self.grammar.bodies.get(name) else {
            let unknown = || Fault::Invalid(format!("`{name:.40}` is not defined"));
            return self.push(self.grammar.imported.get(name).ok_or_else(unknown)?);
        };
        if self.open.iter().filter(|open| **open == name).count() > self.nesting {
            return self.push(NOTHING);
        }
        let (mut heads, mut middles, mut tails) = (Vec::new(), Vec::new(), Vec::new());
        for alternative in alternatives(body) {
            match alternative {
                [first, tail @ ..] if *first == name && !tail.first().is_some_and(|it| is_quantifier(it)) => {
                    tails.push(tail)
                }
                [head @ .., last] if *last == name => heads.push(head),
                _ => middles.push(alternative),
            }
        }
        self.open.push(name);
        for (choices, quantifier) in [(heads, "*"), (middles, ""), (tails, "*")] {
            if !choices.is_empty() {
                self.group(&choices)?;
                self.push(quantifier)?;
            } else if quantifier.is_empty() {
                self.push(NOTHING)?;
            }
        }
        self.open.pop();
        Ok(())
    }

    fn group(&mut self, choices: &[&[&'a str]]) -> Result<(), Fault> {
        for (index, choice) in choices.iter().enumerate() {
            self.push(if index == 0 { "(?:" } else { "|" })?;
            self.sequence(choice)?;
        }
        self.push(")")
    }

    /// Lark's operators are a regex's, but for its brackets and its counts.
    fn sequence(&mut self, mut tokens: &[&'a str]) -> Result<(), Fault> {
        while let [token, rest @ ..] = tokens {
            tokens = rest;
            match (*token, rest) {
                ("(", _) => self.push("(?:")?,
                ("[", _) => self.push("(?:(?:")?,
                ("]", _) => self.push(")?)")?,
                (")" | "|", _) => self.push(token)?,
                _ if token.starts_with('~') => {
                    self.push(&format!("{{{}}}", token[1..].replace("..", ",").replace(' ', "")))?
                }
                _ if is_quantifier(token) => self.push(token)?,
                (_, ["..", last, rest @ ..]) => {
                    tokens = rest;
                    self.terminal(|this| this.push(&format!("[{}-{}]", text(token)?, text(last)?)))?;
                }
                _ if is_name(token) && is_terminal(token) => self.terminal(|this| this.rule(token))?,
                _ if is_name(token) => {
                    self.push("(?:")?;
                    self.rule(token)?;
                    self.push(")")?;
                }
                _ => self.terminal(|this| this.push(&literal(token)?))?,
            }
        }
        Ok(())
    }

    /// In a rule, what the grammar ignores may follow it.
    fn terminal(&mut self, write: impl FnOnce(&mut Self) -> Result<(), Fault>) -> Result<(), Fault> {
        self.push("(?:")?;
        write(self)?;
        if !self.grammar.ignored.is_empty() && !self.open.iter().any(|name| is_terminal(name)) {
            self.open.push("%IGNORE");
            self.group(&[&self.grammar.ignored])?;
            self.open.pop();
            self.push("*")?;
        }
        self.push(")")
    }
}

/// The pattern of a string or of a regex, with its flags.
fn literal(token: &str) -> Result<String, Fault> {
    if let Some((pattern, flags)) = token.strip_prefix('/').and_then(|rest| rest.rsplit_once('/')) {
        return Ok(format!("(?{flags}:{pattern})"));
    }
    match token.strip_suffix('i') {
        Some(quoted) => Ok(format!("(?i:{})", text(quoted)?)),
        None => text(token),
    }
}

fn text(quoted: &str) -> Result<String, Fault> {
    let unreadable = |_| Fault::Invalid(format!("cannot read `{quoted:.40}`"));
    Ok(regex::escape(&serde_json::from_str::<String>(quoted).map_err(unreadable)?))
}
