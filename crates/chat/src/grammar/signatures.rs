//! Spells out the lists of parameters that a schema allows, where its top combines several objects.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::parts::{properties, referred, resolve};
use super::schema::{MAX_PROPERTIES, is_impossible};

const MAX_SIGNATURES: usize = 64;
/// It also ends a schema that refers to itself.
const MAX_PARTS: usize = 256;

pub(super) struct Signature<'a> {
    pub parameters: Vec<Parameter<'a>>,
    /// What the value of any key must fit, if it declares no key and allows others.
    pub any_key: Option<Vec<&'a Value>>,
}

pub(super) struct Parameter<'a> {
    pub key: &'a str,
    /// Its value must fit all of them.
    pub schemas: Vec<&'a Value>,
    pub is_required: bool,
}

/// Objects that must all hold.
type Conjunction<'a> = Vec<&'a Value>;

/// A call fits one of them. Past the limits there is one, with only the parameters that the top itself declares.
pub(super) fn signatures(root: &Value) -> Vec<Signature<'_>> {
    let num_declared = |object: &&Value| object["properties"].as_object().map_or(0, |it| it.len());
    let is_usable = |all: &Vec<Conjunction>| {
        !all.is_empty() && all.iter().flatten().map(num_declared).sum::<usize>() <= MAX_PROPERTIES
    };
    let mut parts_left = MAX_PARTS;
    let conjunctions = expand(root, root, &mut parts_left).filter(is_usable);
    conjunctions.unwrap_or_else(|| vec![vec![resolve(root, root)]]).iter().map(|it| merge(it)).collect()
}

/// Into disjunctive normal form.
fn expand<'a>(schema: &'a Value, root: &'a Value, parts_left: &mut usize) -> Option<Vec<Conjunction<'a>>> {
    *parts_left = parts_left.checked_sub(1)?;
    let object = resolve(schema, root);
    let binding = object["allOf"]
        .as_array()
        .into_iter()
        .flatten()
        .chain(referred(object, root))
        .map(std::slice::from_ref);
    let choices =
        ["anyOf", "oneOf"].into_iter().filter_map(|keyword| Some(object[keyword].as_array()?.as_slice()));

    let mut conjunctions = vec![vec![object]];
    for options in binding.chain(choices) {
        let mut product = Vec::new();
        for option in options.iter().filter(|option| !is_impossible(option)) {
            for more in expand(option, root, parts_left)? {
                product.extend(conjunctions.iter().map(|earlier| [&earlier[..], &more].concat()));
            }
            if product.len() > MAX_SIGNATURES {
                return None;
            }
        }
        conjunctions = product;
    }
    Some(conjunctions)
}

fn merge<'a>(objects: &[&'a Value]) -> Signature<'a> {
    let (mut parameters, mut places) = (Vec::new(), HashMap::new());
    for (key, schema, is_required) in objects.iter().flat_map(|object| properties(object)) {
        let place = *places.entry(key).or_insert_with(|| {
            parameters.push(Parameter { key, schemas: Vec::new(), is_required: false });
            parameters.len() - 1
        });
        let parameter = &mut parameters[place];
        parameter.is_required |= is_required;
        if *schema != true && !parameter.schemas.contains(&schema) {
            parameter.schemas.push(schema);
        }
    }
    let others =
        parameters.is_empty().then(|| Vec::from_iter(objects.iter().copied().filter_map(undeclared)));
    let any_key = others.filter(|schemas| !schemas.iter().copied().any(is_impossible));
    Signature { parameters, any_key }
}

/// The schema of the properties that an object does not name, if it has one. Where that depends on a key's pattern,
/// it takes any JSON.
fn undeclared(object: &Value) -> Option<&Value> {
    static ANY_JSON: LazyLock<Value> =
        LazyLock::new(|| json!({"type": ["string", "number", "boolean", "null", "array", "object"]}));
    let additional = object.get("additionalProperties").filter(|it| **it != true);
    let mut by_pattern = object["patternProperties"].as_object().into_iter().flat_map(Map::values);
    let Some(first) = by_pattern.next() else { return additional };
    let is_the_only = by_pattern.chain(additional.filter(|it| **it != false)).all(|other| other == first);
    Some(if is_the_only { first } else { &ANY_JSON })
}
