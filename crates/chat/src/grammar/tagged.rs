//! Arguments written one to a tag, as in Qwen's XML form. A string is bare there, so the schema decides whether
//! `5` is a number, and the grammar and the parser must decide alike.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::lark::{Lark, Spacing};
use super::literal;
use super::parts::{has_only, properties, resolve, standalone};
use super::schema::COMBINATORS;
use super::signatures::{Parameter, Signature, signatures};
use super::text::terminal;
use crate::Tool;
use crate::format::Tags;
use crate::json::long_integer;

/// Qwen3.5's template writes a past call's values as Python prints them, and so the model does too.
pub(crate) const NULLS: [&str; 2] = ["null", "None"];
/// Each of Python's words, with JSON's and with its type.
pub(crate) const PYTHON_WORDS: [(&str, &str, &str); 3] =
    [("True", "true", "boolean"), ("False", "false", "boolean"), ("None", "null", "null")];

/// What a tag can hold.
const ANY_KEY: &str = r"/[^<>\n]{1,64}/";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ValueKind {
    /// A bare string.
    Text,
    /// A bare string, unless it is one of [`NULLS`].
    TextOrNull,
    /// Anything else. A string with a pattern, format or length is quoted too, so that these are enforced.
    Json,
}

/// The strings that a schema allows, where it allows nothing else but perhaps null.
struct Strings<'a> {
    /// `None` allows any.
    choices: Option<Vec<&'a str>>,
    nullable: bool,
}

/// A keyword at the top of the schema that one tag for each property cannot express.
pub(super) fn unenforceable(root: &Value) -> Option<&'static str> {
    let object = resolve(root, root);
    let keywords =
        ["allOf", "anyOf", "oneOf", "enum", "const", "patternProperties", "minProperties", "maxProperties"];
    let has_typed_extras = object["additionalProperties"].as_object().is_some_and(|extra| !extra.is_empty());
    let found = keywords.into_iter().find(|keyword| object.get(keyword).is_some());
    found.or((has_typed_extras && !properties(object).is_empty()).then_some("additionalProperties"))
}

/// How a tool's values are written. The parser does not know which signature a call has, so all signatures spell a
/// key's value in the widest way.
pub(crate) struct Kinds {
    declared: BTreeMap<String, ValueKind>,
    undeclared: ValueKind,
}

impl Kinds {
    pub(super) fn new(root: &Value) -> Self {
        Self::of_signatures(&signatures(root), root)
    }

    fn of_signatures(signatures: &[Signature], root: &Value) -> Self {
        let kind_of = |schemas: &[&Value]| match strings_of(schemas, root) {
            Some(Strings { nullable: true, .. }) => ValueKind::TextOrNull,
            Some(_) => ValueKind::Text,
            None => ValueKind::Json,
        };
        let mut declared = BTreeMap::new();
        for parameter in signatures.iter().flat_map(|signature| &signature.parameters) {
            let kind = declared.entry(parameter.key.to_owned()).or_insert(ValueKind::Text);
            *kind = kind_of(&parameter.schemas).max(*kind);
        }
        let undeclared = signatures.iter().filter_map(|signature| signature.any_key.as_deref()).map(kind_of);
        Self { declared, undeclared: undeclared.max().unwrap_or(ValueKind::Text) }
    }

    pub fn of(&self, key: &str) -> ValueKind {
        self.declared.get(key).copied().unwrap_or(self.undeclared)
    }
}

/// Writes the rule `name`, and those that it uses.
pub(super) fn write(
    lark: &mut Lark,
    name: &str,
    root: &Value,
    tool: &Tool,
    tags: &Tags,
) -> Result<(), String> {
    let end = literal(tags.after_value);
    match &tool.text_pattern {
        None => lark.rule(&format!("{name}_text[lazy]"), &format!("/(?s:.*)/ {end}"))?,
        Some(pattern) => {
            // The parser ends a value at the first closing tag, whether or not the pattern is done.
            let closed = terminal(&format!("(?s:.*){}(?s:.*)", regex::escape(tags.after_value.trim())));
            lark.given(&format!("{name}_text[lazy]: ({} & ~{closed}) {end}", terminal(pattern)))?
        }
    }
    let signatures = signatures(root);
    let kinds = Kinds::of_signatures(&signatures, root);
    let any_tag = format!("{name}_tag").to_uppercase();
    if signatures.iter().any(|signature| signature.any_key.is_some()) {
        write_undeclared_tag(lark, &any_tag, &kinds, tags)?;
    }
    let mut num_values = 0;
    let mut write_value = |schemas: &[&Value], kind: ValueKind| -> Result<String, String> {
        let value_name = format!("{name}_{num_values}");
        num_values += 1;
        Ok(match strings_of(schemas, root).filter(|_| kind != ValueKind::Json) {
            Some(Strings { choices: None, .. }) => format!("{name}_text"),
            Some(Strings { choices: Some(choices), nullable }) => {
                let choices = choices.into_iter().chain(NULLS.into_iter().filter(|_| nullable));
                let choices: Vec<_> =
                    choices.map(|choice| literal(&[choice, tags.after_value].concat())).collect();
                lark.rule(&value_name, &choices.join(" | "))?;
                value_name
            }
            None => format!("({}) {end}", write_json(lark, value_name, schemas, root, tool)?),
        })
    };
    let mut alternatives = Vec::new();
    for Signature { parameters, any_key } in &signatures {
        let mut sequence = Vec::new();
        for Parameter { key, schemas, is_required } in parameters {
            let value = write_value(schemas, kinds.of(key))?;
            let tag = literal(&[tags.before_key, key, tags.after_key].concat());
            sequence.push(format!("({tag} {value}){}", if *is_required { "" } else { "?" }));
        }
        if let Some(schemas) = any_key {
            sequence.push(format!("({any_tag} {})*", write_value(schemas, kinds.undeclared)?));
        }
        alternatives.push(format!("\"\" {}", sequence.join(" ")));
    }
    lark.rule(name, &alternatives.join(" | "))
}

/// Writes the terminal `name`, for the tag of any key but those that the parser reads by another kind.
fn write_undeclared_tag(lark: &mut Lark, name: &str, kinds: &Kinds, tags: &Tags) -> Result<(), String> {
    let unlike = kinds.declared.iter().filter(|(_, kind)| **kind != kinds.undeclared);
    let unlike = Vec::from_iter(unlike.map(|(key, _)| literal(key)));
    let except = if unlike.is_empty() { String::new() } else { format!(" & ~({})", unlike.join(" | ")) };
    let (before_key, after_key) = (literal(tags.before_key), literal(tags.after_key));
    lark.rule(name, &format!("{before_key} ({ANY_KEY}{except}) {after_key}"))
}

/// Writes the rule `name`, and gives it with the words that Python has for its values.
fn write_json(
    lark: &mut Lark,
    name: String,
    schemas: &[&Value],
    root: &Value,
    tool: &Tool,
) -> Result<String, String> {
    let schema = match *schemas {
        [] => &json!({}),
        [only] => only,
        ref several => &json!({"allOf": several}),
    };
    lark.json(&name, &standalone(schema, root), tool.strict, Spacing::OneLine)?;
    let words = PYTHON_WORDS.iter().filter(|(_, word, kind)| allows(schema, root, word, kind));
    let spellings = [name].into_iter().chain(words.map(|(python, ..)| literal(python)));
    Ok(Vec::from_iter(spellings).join(" | "))
}

/// Whether a schema, or one of its alternatives, plainly allows the JSON `word` of type `kind`.
fn allows(schema: &Value, root: &Value, word: &str, kind: &str) -> bool {
    let (schema, value) = (resolve(schema, root), word.parse::<Value>().expect("it is JSON"));
    let is_among =
        |listed: &Value, it: &Value| listed == it || listed.as_array().is_some_and(|all| all.contains(it));
    let plainly = |schema: &Value| {
        let is_combined = COMBINATORS.iter().any(|keyword| schema.get(keyword).is_some());
        is_among(&schema["type"], &kind.into())
            && !is_combined
            && schema.get("const").is_none_or(|only| *only == value)
            && schema.get("enum").is_none_or(|listed| is_among(listed, &value))
    };
    let alternatives = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"]));
    plainly(schema) || alternatives.is_some_and(|all| all.iter().any(|it| plainly(resolve(it, root))))
}

/// The strings that all of a parameter's schemas allow.
fn strings_of<'a>(schemas: &[&'a Value], root: &'a Value) -> Option<Strings<'a>> {
    let mut all = schemas.iter().map(|schema| strings(schema, root));
    let first = all.next().unwrap_or(Some(Strings { choices: None, nullable: false }))?;
    all.try_fold(first, |common, next| {
        let next = next?;
        let choices = match (common.choices, next.choices) {
            (Some(common), Some(next)) => {
                let next = HashSet::<_>::from_iter(next);
                let shared = Vec::from_iter(common.into_iter().filter(|choice| next.contains(choice)));
                Some(Some(shared).filter(|shared| !shared.is_empty())?)
            }
            (common, next) => common.or(next),
        };
        Some(Strings { choices, nullable: common.nullable && next.nullable })
    })
}

fn strings<'a>(schema: &'a Value, root: &'a Value) -> Option<Strings<'a>> {
    let mut schema = resolve(schema, root);
    let mut nullable = false;
    if let Some([a, b]) =
        schema["anyOf"].as_array().map(Vec::as_slice).filter(|_| has_only(schema, &["anyOf"]))
    {
        let null = json!({"type": "null"});
        let (other, _) = [(a, b), (b, a)].into_iter().find(|&(_, second)| *second == null)?;
        (schema, nullable) = (resolve(other, root), true);
    }
    if *schema != true && !has_only(schema, &["type", "enum", "const"]) {
        return None;
    }
    let list = |value: &'a Value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let types = schema.get("type").map(list);
    if types.is_some_and(|types| {
        !types.contains(&"string".into()) || types.iter().any(|t| t != "string" && t != "null")
    }) {
        return None;
    }
    let type_allows_null = types.map(|types| types.contains(&"null".into()));
    let Some(values) = schema.get("const").map(std::slice::from_ref).or(schema.get("enum").map(list)) else {
        return Some(Strings { choices: None, nullable: nullable || type_allows_null == Some(true) });
    };
    nullable |= values.contains(&Value::Null) && type_allows_null != Some(false);
    let choices = values.iter().filter(|value| !value.is_null()).map(|value| value.as_str());
    let choices: Vec<_> = choices.collect::<Option<_>>()?;
    // A bare choice must not read as null, hold a line that could close its tag, or stand for a number.
    let is_null = |choice: &str| choice == "null" || nullable && NULLS.contains(&choice);
    let is_plain =
        |choice: &&str| !is_null(choice) && !choice.contains('\n') && long_integer(choice).is_none();
    (!choices.is_empty() && choices.iter().all(is_plain))
        .then_some(Strings { choices: Some(choices), nullable })
}
