//! The grammar of a reply's calls, built from its format's syntax and the tools' schemas.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::crossings::Crossings;
use super::lark::{Lark, Spacing};
use super::schema::{self, Schema};
use super::tagged::{self, Kinds};
use super::{Grammar, Job, literal, marked};
use crate::format::{Arguments, GAP, Syntax};
use crate::{RequestError, Tool, ToolFormat};

/// Which calls a reply may hold.
pub(crate) struct CallRules<'a> {
    pub format: ToolFormat,
    /// With their positions in the request. Empty forbids calls.
    pub tools: Vec<(usize, &'a Tool)>,
    pub required: bool,
    pub parallel: bool,
    /// Whether the alternative to calling is a formatted answer, not free text.
    pub beside_answer: bool,
}

impl CallRules<'_> {
    pub(super) fn cache_key(&self) -> String {
        let tools: Vec<_> = self
            .tools
            .iter()
            .map(|(_, tool)| (&tool.name, &tool.parameters, tool.strict, &tool.text_pattern))
            .collect();
        let rules = (self.format.to_string(), tools, self.required, self.parallel, self.beside_answer);
        serde_json::to_string(&rules).expect("they are plain data")
    }

    /// The text that begins a call.
    fn triggers(&self) -> Vec<String> {
        let syntax = self.format.syntax();
        if !(self.beside_answer && syntax.at_start_only) {
            return syntax.triggers.iter().map(|&trigger| trigger.to_owned()).collect();
        }
        // Bare JSON could begin the answer too, until it has named a tool and its arguments.
        let heads = |open: &'static str| {
            self.tools.iter().map(move |(_, tool)| {
                [open, syntax.before_name, &tool.name, syntax.after_name[0].trim_end()].concat()
            })
        };
        syntax.open.iter().copied().flat_map(heads).collect()
    }

    /// Writes the grammar of calls to these tools, with these schemas.
    fn write<'t, 'v>(
        &self,
        lark: &mut Lark,
        schemas: impl Iterator<Item = (&'t Tool, &'v Value)>,
    ) -> Result<(), String> {
        let syntax = self.format.syntax();
        let first: Vec<_> =
            syntax.open.iter().map(|open| terminal(&[open, syntax.before_name].concat())).collect();
        lark.rule("FIRST", &first.join(" | "))?;
        let mut start = "FIRST call".to_owned();
        if let Some(separator) = syntax.separator.filter(|_| self.parallel) {
            lark.rule("NEXT", &terminal(&[syntax.after_arguments, separator, syntax.before_name].concat()))?;
            start += " (NEXT call)*";
        }
        let last = [syntax.after_arguments, syntax.close].concat();
        if !last.is_empty() {
            lark.rule("LAST", &terminal(&last))?;
            start += " LAST";
        }
        if syntax.may_be_empty && !self.required && !self.beside_answer {
            lark.rule("EMPTY", &terminal(&[syntax.open[0], syntax.close].concat()))?;
            start += " | EMPTY";
        }
        let after_name = Vec::from_iter(syntax.after_name.iter().map(|text| literal(text))).join(" | ");
        // gpt-oss writes no spaces, and its template shows it past calls with them.
        let spacing =
            if self.format == ToolFormat::Harmony { Spacing::OneLineOrTight } else { Spacing::OneLine };
        let mut calls = Vec::new();
        for (index, (tool, schema)) in schemas.enumerate() {
            let name = format!("arguments_{index}");
            lark.rule(&format!("NAME_{index}"), &format!("{} ({after_name})", literal(&tool.name)))?;
            calls.push(format!("NAME_{index} {name}"));
            match &syntax.arguments {
                Arguments::Json => lark.json(&name, schema, tool.strict, spacing)?,
                Arguments::Tagged(tags) => tagged::write(lark, &name, schema, tool, tags)?,
                Arguments::Marked => marked::write(lark, &name, schema, tool.strict)?,
            }
        }
        lark.rule("call", &calls.join(" | "))?;
        lark.rule("start", &start)
    }
}

/// A Lark terminal for a piece of syntax.
fn terminal(text: &str) -> String {
    let pieces: Vec<_> = text.split(GAP).map(literal).collect();
    format!("({})", pieces.join(r" /[ \n]?/ "))
}

/// All that the parser and the constraint know of a request's calls.
pub(crate) struct CallGrammar {
    pub syntax: &'static Syntax,
    pub triggers: Vec<String>,
    pub at_start_only: bool,
    /// How each tool's arguments are written, in a tagged syntax.
    pub kinds: HashMap<String, Kinds>,
    /// `None` if calls are forbidden.
    pub grammar: Option<Arc<Grammar>>,
    /// The tokens that would finish a trigger and go on in a way that the grammar forbids.
    pub misfits: Crossings,
    /// The tokens that would finish a trigger at all.
    pub finishers: Crossings,
}

impl CallGrammar {
    pub(super) fn compile(rules: &CallRules, job: &Job) -> Result<Self, RequestError> {
        let syntax = rules.format.syntax();
        let tools = || rules.tools.iter().map(|&(_, tool)| tool);
        let schemas: Vec<_> = rules
            .tools
            .iter()
            .map(|&(index, tool)| arguments_schema(index, tool, syntax))
            .collect::<Result<_, _>>()?;
        let mut values: Vec<_> = schemas.iter().map(|schema| schema.whole().clone()).collect();

        let mut grammar = None;
        if !schemas.is_empty() {
            let mut compiled = job.compile(|lark| rules.write(lark, tools().zip(&values)));
            if compiled.is_err() {
                for ((tool, schema), value) in tools().zip(&schemas).zip(&mut values) {
                    *value = schema.relax(|value| {
                        job.compile(|lark| rules.write(lark, [(tool, value)].into_iter())).map(drop)
                    })?;
                }
                compiled = job.compile(|lark| rules.write(lark, tools().zip(&values)));
            }
            grammar = Some(compiled.map(Arc::new).map_err(|reason| {
                RequestError::new(
                    "invalid_json_schema",
                    "tools",
                    format!("the tools' grammar cannot be used: {reason}"),
                )
            })?);
        }

        let triggers = rules.triggers();
        let finishers = Crossings::new(&triggers, job.vocabulary, |_| true);
        let mut matcher = grammar.as_ref().map(Grammar::start);
        let misfits = Crossings::new(&triggers, job.vocabulary, |text| {
            matcher.as_mut().is_none_or(|matcher| !matcher.fits(text))
        });
        let kinds = match syntax.arguments {
            Arguments::Json | Arguments::Marked => HashMap::new(),
            Arguments::Tagged(_) => {
                tools().zip(&values).map(|(tool, schema)| (tool.name.clone(), Kinds::new(schema))).collect()
            }
        };
        let at_start_only = syntax.at_start_only || rules.beside_answer;
        Ok(Self { syntax, triggers, at_start_only, kinds, grammar, misfits, finishers })
    }
}

/// A tool's schema, held to describing an object.
fn arguments_schema(index: usize, tool: &Tool, syntax: &Syntax) -> Result<Schema, RequestError> {
    let param = format!("tools[{index}].function.parameters");
    let mut value = tool.parameters.clone().filter(|value| !value.is_null()).unwrap_or_else(|| json!({}));
    let is_object =
        |kind: &Value| kind == "object" || kind.as_array().is_some_and(|all| all.contains(&"object".into()));
    let Some(root) = value.as_object_mut().filter(|root| root.get("type").is_none_or(is_object)) else {
        let message = "a function's parameters must be a JSON Schema of type object";
        return Err(RequestError::new("invalid_function_parameters", param, message));
    };
    let declares_none = root.get("properties").is_some_and(|properties| *properties == json!({}))
        && root.get("required").and_then(Value::as_array).is_none_or(Vec::is_empty)
        && !schema::COMBINATORS
            .iter()
            .chain(&["patternProperties"])
            .any(|&keyword| root.contains_key(keyword));
    if root.is_empty() || declares_none {
        root.entry("additionalProperties").or_insert(false.into());
    }
    root.insert("type".into(), "object".into());
    root.shift_remove("nullable");

    // A tagged syntax holds its bare strings to the pattern itself.
    let is_tagged = matches!(syntax.arguments, Arguments::Tagged(_));
    if let Some(pattern) = tool.text_pattern.as_ref().filter(|_| !is_tagged) {
        for property in
            root.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut)
        {
            property["pattern"] = format!("^(?:{pattern})$").into();
        }
    }

    let schema = Schema::new(value, tool.strict, param)?;
    match tagged::unenforceable(schema.whole()).filter(|_| is_tagged && tool.strict) {
        Some(keyword) => Err(schema.cannot_enforce(keyword)),
        None => Ok(schema),
    }
}
