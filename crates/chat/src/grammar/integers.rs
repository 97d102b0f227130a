//! Integers past 2^53 in a schema. llguidance reads every number as a float, and holds every integer within 64 bits.
//!
//! So each subschema with such an integer becomes a reference to a definition that nothing matches. Once llguidance has
//! made a rule of that definition, the rule gets an alternative: a regular expression for exactly the right digits.

use std::collections::HashMap;

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{Grammar, SymbolProps};
use serde_json::{Map, Value, json};

use super::cost::Budget;
use super::schema::visit;
use crate::json::long_integer;

/// A grammar would let a number's digits run on for ever. A 256-bit integer has 78.
pub(crate) const MAX_DIGITS: usize = 80;

/// Up to here, a float holds every integer and its successor.
const MAX_EXACT: f64 = 9_007_199_254_740_991.0;
const BOUNDS: [&str; 4] = ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"];
const RANGE_COST: usize = 100_000;
const RANGE_FUEL: u64 = 100_000;
const INEXACT: &str = "an integer past 2^53 stands where it cannot be enforced";

/// By the names of their definitions.
#[derive(Default)]
pub(super) struct ExactIntegers(HashMap<String, RegexAst>);

impl ExactIntegers {
    /// Takes them out of `root`, which is an object.
    pub fn extract(&mut self, root: &mut Value, budget: &mut Budget) -> Result<(), String> {
        let (mut definitions, mut outcome) = (Map::new(), Ok(()));
        visit(root, &mut |schema| {
            if outcome.is_ok() {
                outcome = self.replace(schema, &mut definitions, budget);
            }
        });
        if !definitions.is_empty() {
            definitions.extend(root["$defs"].as_object_mut().map(std::mem::take).unwrap_or_default());
            root["$defs"] = definitions.into();
        }
        outcome
    }

    fn replace(
        &mut self,
        schema: &mut Map<String, Value>,
        definitions: &mut Map<String, Value>,
        budget: &mut Budget,
    ) -> Result<(), String> {
        let is_inexact_at = |keyword: &&str| schema.get(*keyword).is_some_and(holds_inexact);
        let is_listed = ["const", "enum"].iter().any(is_inexact_at);
        if !is_listed && !BOUNDS.iter().any(is_inexact_at) {
            return Ok(());
        }
        let types = schema.get("type").map(|types| types.as_array().cloned().unwrap_or(vec![types.clone()]));
        let allows = |name: &str| types.as_ref().is_none_or(|types| types.contains(&name.into()));
        if !is_listed && (allows("number") || !allows("integer") || schema.contains_key("enum")) {
            // Any bound on a number is a float.
            for keyword in BOUNDS {
                if let Some(digits) = schema.get(keyword).and_then(Value::as_str).and_then(long_integer) {
                    schema[keyword] = json!(digits.parse::<f64>().ok());
                }
            }
            return Ok(());
        }
        let is_combined =
            ["multipleOf", "allOf", "anyOf", "oneOf", "$ref"].iter().any(|&it| schema.contains_key(it));
        let has_two_lists = schema.contains_key("const") && (!is_listed || schema.contains_key("enum"));
        if is_combined || has_two_lists || !(allows("integer") || allows("number")) {
            return Err(INEXACT.into());
        }

        budget.spend(RANGE_COST)?;
        let mut others = std::mem::take(schema);
        schema.extend(["$defs", "definitions", "$id"].iter().filter_map(|&it| others.shift_remove_entry(it)));
        let mut conditions = bounds(&others)?;
        if is_listed {
            conditions.push(take_listed(&mut others)?);
        } else {
            others.retain(|keyword, _| !BOUNDS.contains(&keyword.as_str()));
            others["type"] = types.into_iter().flatten().filter(|name| name != "integer").collect();
        }
        let integers = RegexAst::And(conditions);
        check_satisfiable(&integers)?;

        let name = format!("pavio-integers-{}", self.0.len());
        let reference = json!({"$ref": format!("#/$defs/{name}")});
        schema.insert("anyOf".into(), json!([reference, others]));
        definitions.insert(name.clone(), reference);
        self.0.insert(name, integers);
        Ok(())
    }

    /// Gives each definition's rule its integers.
    pub fn add_to(&self, grammar: &mut Grammar, lexer: &mut LexerSpec) -> Result<(), String> {
        if self.0.is_empty() {
            return Ok(());
        }
        // llguidance has no way to list a grammar's symbols, but every grammar numbers them alike.
        let mut numbering = Grammar::new(None);
        for _ in 0..grammar.num_symbols() {
            let symbol = numbering.fresh_symbol_ext("symbol", SymbolProps::default());
            let name = grammar.sym_name(symbol).rsplit_once("#/$defs/").map(|(_, name)| name.to_owned());
            let Some((name, integers)) = name.and_then(|name| self.0.get_key_value(&name)) else { continue };
            let grammar_id = grammar.sym_props(symbol).grammar_id;
            lexer.current_class = grammar_id;
            let terminal =
                grammar.fresh_symbol_ext(name, SymbolProps { grammar_id, ..SymbolProps::default() });
            lexer
                .add_greedy_lexeme(name.clone(), integers.clone(), false, None, usize::MAX)
                .and_then(|lexeme| grammar.make_terminal(terminal, lexeme, lexer))
                .and_then(|()| grammar.add_rule(symbol, vec![terminal]))
                .map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}

fn holds_inexact(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.as_f64().is_some_and(|number| number.abs() > MAX_EXACT),
        Value::String(text) => long_integer(text).is_some(),
        Value::Array(items) => items.iter().any(holds_inexact),
        Value::Object(fields) => fields.values().any(holds_inexact),
        _ => false,
    }
}

/// The digits of the greatest integer that is at most `value`, and whether it is equal.
fn floor(value: &Value) -> Result<(String, bool), String> {
    let (digits, is_equal) = match (value, value.as_f64()) {
        // Adding zero turns -0 into 0.
        (_, Some(float)) if value.is_f64() => (format!("{}", float.floor() + 0.0), float.fract() == 0.0),
        (Value::Number(number), _) => (number.to_string(), true),
        _ => (value.as_str().and_then(long_integer).ok_or(INEXACT)?.to_owned(), true),
    };
    Ok((digits, is_equal))
}

/// Leaves in `schema` only the listed values that llguidance holds exactly, and gives the rest.
fn take_listed(schema: &mut Map<String, Value>) -> Result<RegexAst, String> {
    let values = match (schema.shift_remove("const"), schema.shift_remove("enum")) {
        (Some(value), _) => vec![value],
        (_, Some(Value::Array(values))) => values,
        _ => return Err(INEXACT.into()),
    };
    let (inexact, exact): (Vec<_>, Vec<_>) = values.into_iter().partition(holds_inexact);
    if !exact.is_empty() && BOUNDS.iter().any(|&keyword| schema.get(keyword).is_some_and(holds_inexact)) {
        return Err(INEXACT.into());
    }
    if exact.is_empty() {
        schema.clear();
    }
    schema.insert("enum".into(), exact.into());
    let literals = inexact.iter().map(|value| Ok(RegexAst::Literal(floor(value)?.0)));
    literals.collect::<Result<_, _>>().map(RegexAst::Or)
}

/// What an integer must match to lie within the bounds of `schema`.
fn bounds(schema: &Map<String, Value>) -> Result<Vec<RegexAst>, String> {
    let mut conditions = vec![RegexAst::Regex("0|-?[1-9][0-9]*".into())];
    for (keyword, bound) in BOUNDS.into_iter().filter_map(|keyword| Some((keyword, schema.get(keyword)?))) {
        let (digits, is_equal) = floor(bound)?;
        if digits.len() > MAX_DIGITS {
            return Err(INEXACT.into());
        }
        let mut above = greater_than(&digits);
        if is_equal && matches!(keyword, "minimum" | "exclusiveMaximum") {
            above = RegexAst::Or(vec![above, RegexAst::Literal(digits)]);
        }
        conditions.push(if keyword.ends_with("inimum") { above } else { RegexAst::Not(above.into()) });
    }
    Ok(conditions)
}

/// Of the texts that are integers, matches those greater than `integer`.
fn greater_than(integer: &str) -> RegexAst {
    if let Some(size) = integer.strip_prefix('-') {
        let too_low = RegexAst::Or(vec![greater_than(size), RegexAst::Literal(size.into())]);
        return RegexAst::Not(RegexAst::Concat(vec![RegexAst::Byte(b'-'), too_low]).into());
    }
    let digits = |least: usize, most: u32| {
        RegexAst::Repeat(RegexAst::Regex("[0-9]".into()).into(), least as u32, most)
    };
    // From the last digit on: a greater digit and then any, or the same and then a greater rest.
    let as_long = integer.bytes().rev().enumerate().fold(RegexAst::NoMatch, |rest, (num_after, digit)| {
        let greater = RegexAst::Or((digit + 1..=b'9').map(RegexAst::Byte).collect());
        RegexAst::Or(vec![
            RegexAst::Concat(vec![greater, digits(num_after, num_after as u32)]),
            RegexAst::Concat(vec![RegexAst::Byte(digit), rest]),
        ])
    });
    RegexAst::Or(vec![as_long, digits(integer.len() + 1, u32::MAX)])
}

fn check_satisfiable(integers: &RegexAst) -> Result<(), String> {
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(integers).and_then(|expression| builder.to_regex_limited(expression, RANGE_FUEL));
    match regex.map_err(|error| error.to_string())?.always_empty() {
        true => Err("no integer lies within its bounds".into()),
        false => Ok(()),
    }
}
