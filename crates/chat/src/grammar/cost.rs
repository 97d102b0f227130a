//! What llguidance would spend on a schema, worked out before it spends it.
//!
//! Its own limits count subschemas but not their sizes, and it copies one side of an intersection for each option of the
//! other. So a few kilobytes of `$ref` and `allOf` can unfold into gigabytes. This unfolds a schema in the same way, but
//! shares what llguidance would copy, and adds up the sizes. A unit is roughly a byte or ten nanoseconds.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::LazyLock;

use referencing::{Draft, Registry, Resolver};
use regex::Regex;
use serde_json::{Map, Value};

use super::lark::TOO_COMPLEX;

/// For one attempt at a grammar.
const MAX_COST: usize = 100_000_000;
const SUBSCHEMA: usize = 400;
const TEXT_BYTE: usize = 4;
/// llguidance searches a pattern for a match, to know that there is one.
const PATTERN: usize = 30_000;
const PATTERN_BYTE: usize = 100;
const UNICODE_CLASS: usize = 100_000;
/// llguidance's own limit on the depth of an intersection.
const MAX_DEPTH: usize = 128;
const NUM_TYPES: usize = 7;
const DRAFT: Draft = Draft::Draft202012;

/// The keywords that give a subschema no shape of its own.
const APPLICATORS: &[&str] =
    &["const", "enum", "allOf", "anyOf", "oneOf", "$ref", "$defs", "definitions", "$id"];

static IGNORES_CASE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\(\?[a-zA-Z]*i").expect("a valid pattern"));

#[derive(Default)]
pub(super) struct Budget {
    spent: usize,
}

impl Budget {
    pub fn spend(&mut self, cost: usize) -> Result<(), String> {
        self.spent = self.spent.saturating_add(cost);
        if self.spent > MAX_COST { Err(TOO_COMPLEX.into()) } else { Ok(()) }
    }

    pub fn spend_on(&mut self, schema: &Value) -> Result<(), String> {
        let resource = draft_of(schema).create_resource(schema.clone());
        let base = resource.id().unwrap_or("json-schema:///").to_owned();
        let registry = Registry::try_new(&base, resource).map_err(|error| error.to_string())?;
        let resolver = registry.try_resolver(&base).map_err(|error| error.to_string())?;
        let root = resolver.lookup(&base).map_err(|error| error.to_string())?.contents();
        let shape = Unfolding { budget: self, definitions: HashMap::new() }.shape(root, &resolver)?;
        self.spend(shape.size)
    }
}

fn draft_of(schema: &Value) -> Draft {
    DRAFT.detect(schema).unwrap_or(DRAFT)
}

#[derive(Clone)]
struct Shape<'a> {
    /// What a copy costs to make and to compile.
    size: usize,
    kind: Kind<'a>,
}

#[derive(Clone)]
enum Kind<'a> {
    Plain,
    /// By its URI.
    Reference(Rc<str>),
    Options {
        options: Rc<[Shape<'a>]>,
        are_exclusive: bool,
    },
    Container(Rc<Container<'a>>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Name(&'a str),
    Index(usize),
}

/// An object or a list.
#[derive(Default)]
struct Container<'a> {
    declared: HashMap<Key<'a>, Shape<'a>>,
    /// What any other property or item may be.
    rest: Option<Shape<'a>>,
    num_patterns: usize,
    has_min_properties: bool,
}

impl<'a> Shape<'a> {
    fn plain(size: usize) -> Self {
        Self { size: SUBSCHEMA + size, kind: Kind::Plain }
    }

    fn container(container: Container<'a>) -> Self {
        let key_size = |key: &Key| if let Key::Name(name) = key { TEXT_BYTE * name.len() } else { 0 };
        let declared = container.declared.iter().map(|(key, shape)| key_size(key) + shape.size);
        let parts = declared.chain(container.rest.as_ref().map(|rest| rest.size));
        // Each tail of the properties is hashed, and for "at least one" all that is done again for each property. Each
        // pattern is compared with every other and with every name.
        let (count, patterns) = (container.declared.len() as f64, container.num_patterns as f64);
        let sequence = count * count / 2.0;
        let variants =
            if container.has_min_properties { count * (count * SUBSCHEMA as f64 + sequence) } else { 0.0 };
        let comparisons = patterns * (patterns * PATTERN as f64 + count * SUBSCHEMA as f64);
        let own = (sequence + variants + comparisons).min(MAX_COST as f64) as usize;
        Self {
            size: parts.fold(SUBSCHEMA + own, usize::saturating_add),
            kind: Kind::Container(container.into()),
        }
    }

    /// The shape of the one value that `const` allows.
    fn constant(value: &'a Value) -> Self {
        let declared = match value {
            Value::String(text) => return Self::plain(TEXT_BYTE * text.len()),
            Value::Array(items) => (0..).map(Key::Index).zip(items.iter().map(Self::constant)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(name, item)| (Key::Name(name), Self::constant(item))).collect()
            }
            _ => return Self::plain(0),
        };
        Self::container(Container { declared, ..Container::default() })
    }
}

pub(super) fn pattern_size(pattern: &str) -> usize {
    let folded = if IGNORES_CASE.is_match(pattern) { pattern.matches(['[', '\\']).count() } else { 0 };
    let classes = folded + pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
    PATTERN + PATTERN_BYTE * pattern.len() + UNICODE_CLASS * classes
}

struct Unfolding<'a, 'b> {
    budget: &'b mut Budget,
    /// By URI. `None` while one is being unfolded.
    definitions: HashMap<Rc<str>, Option<Shape<'a>>>,
}

impl<'a> Unfolding<'a, '_> {
    fn shape(&mut self, schema: &'a Value, resolver: &Resolver<'a>) -> Result<Shape<'a>, String> {
        self.budget.spend(SUBSCHEMA)?;
        let Some(keywords) = schema.as_object() else { return Ok(Shape::plain(0)) };
        let resource = draft_of(schema).create_resource_ref(schema);
        let resolver = &resolver.in_subresource(resource).map_err(|error| error.to_string())?;

        let mut parts = Vec::new();
        if keywords.keys().any(|keyword| !APPLICATORS.contains(&keyword.as_str())) {
            parts.push(self.own_shape(keywords, resolver)?);
        }
        for (keyword, value) in keywords {
            let items = value.as_array().into_iter().flatten();
            match (keyword.as_str(), value) {
                ("const", _) => parts.push(Shape::constant(value)),
                ("enum", _) => parts.push(self.options(items.map(Shape::constant).collect(), false)?),
                ("allOf", _) => parts.extend(self.shapes(items, resolver)?),
                ("anyOf" | "oneOf", _) => {
                    let options = self.shapes(items, resolver)?;
                    parts.push(self.options(options, keyword == "oneOf")?);
                }
                ("$ref", Value::String(target)) => parts.push(self.define(target, resolver)?),
                _ => {}
            }
        }
        let mut parts = parts.into_iter();
        let first = parts.next().unwrap_or(Shape::plain(0));
        parts.try_fold(first, |all, part| self.intersect(&all, &part, 0))
    }

    fn shapes(
        &mut self,
        schemas: impl Iterator<Item = &'a Value>,
        resolver: &Resolver<'a>,
    ) -> Result<Vec<Shape<'a>>, String> {
        schemas.map(|schema| self.shape(schema, resolver)).collect()
    }

    /// Of the keywords that are no applicators.
    fn own_shape(
        &mut self,
        keywords: &'a Map<String, Value>,
        resolver: &Resolver<'a>,
    ) -> Result<Shape<'a>, String> {
        let (mut container, mut rest, mut size) = (Container::default(), Vec::new(), 0);
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("properties", Value::Object(properties)) => {
                    let shapes = self.shapes(properties.values(), resolver)?;
                    container.declared.extend(properties.keys().map(|name| Key::Name(name)).zip(shapes));
                }
                ("prefixItems" | "items", Value::Array(items)) => {
                    container
                        .declared
                        .extend((0..).map(Key::Index).zip(self.shapes(items.iter(), resolver)?));
                }
                ("patternProperties", Value::Object(patterns)) => {
                    container.num_patterns = patterns.len();
                    size += patterns.keys().map(|pattern| pattern_size(pattern)).sum::<usize>();
                    rest.extend(self.shapes(patterns.values(), resolver)?);
                }
                ("items" | "additionalItems" | "additionalProperties", _) => {
                    rest.push(self.shape(value, resolver)?)
                }
                ("pattern", Value::String(pattern)) => size += pattern_size(pattern),
                ("format" | "multipleOf", _) => size += PATTERN,
                // llguidance would build the rest of the subschema again for each.
                ("type", Value::Array(types))
                    if (1..types.len()).any(|at| at >= NUM_TYPES || types[..at].contains(&types[at])) =>
                {
                    return Err("a list of types names one twice".into());
                }
                ("minProperties", _) => container.has_min_properties = true,
                _ => {}
            }
        }
        container.rest = if rest.len() > 1 { Some(self.options(rest, false)?) } else { rest.pop() };
        // An undeclared name gets a copy of what the other properties may be, as do declared ones that fit a pattern.
        let rest_size = container.rest.as_ref().map_or(0, |rest| rest.size);
        let required = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        for name in required.filter_map(Value::as_str) {
            container.declared.entry(Key::Name(name)).or_insert(Shape::plain(rest_size));
        }
        if container.num_patterns > 0 {
            size = size.saturating_add(rest_size.saturating_mul(container.declared.len()));
        }
        let is_plain =
            container.declared.is_empty() && container.rest.is_none() && !container.has_min_properties;
        let shape = if is_plain { Shape::plain(0) } else { Shape::container(container) };
        Ok(Shape { size: shape.size.saturating_add(size), ..shape })
    }

    fn options(&mut self, options: Vec<Shape<'a>>, are_exclusive: bool) -> Result<Shape<'a>, String> {
        let size = options.iter().map(|option| option.size).fold(SUBSCHEMA, usize::saturating_add);
        if are_exclusive {
            // Each option of a `oneOf` is compared with every other.
            self.budget.spend((size / SUBSCHEMA).saturating_pow(2))?;
        }
        Ok(Shape { size, kind: Kind::Options { options: options.into(), are_exclusive } })
    }

    fn define(&mut self, target: &str, resolver: &Resolver<'a>) -> Result<Shape<'a>, String> {
        let uri = resolver.resolve_against(&resolver.base_uri().borrow(), target);
        let uri: Rc<str> = uri.map_err(|error| error.to_string())?.normalize().into_string().into();
        self.budget.spend(TEXT_BYTE * uri.len())?;
        if !self.definitions.contains_key(&uri) {
            self.definitions.insert(uri.clone(), None);
            let schema = resolver.lookup(&uri).map_err(|error| error.to_string())?.contents();
            let shape = self.shape(schema, resolver)?;
            self.budget.spend(shape.size)?;
            self.definitions.insert(uri.clone(), Some(shape));
        }
        Ok(Shape { size: SUBSCHEMA + TEXT_BYTE * uri.len(), kind: Kind::Reference(uri) })
    }

    fn intersect(&mut self, a: &Shape<'a>, b: &Shape<'a>, depth: usize) -> Result<Shape<'a>, String> {
        if depth > MAX_DEPTH {
            return Err("it combines a recursive $ref with other keywords".into());
        }
        let size = a.size.saturating_add(b.size);
        self.budget.spend(size)?;
        match ((&a.kind, b), (&b.kind, a)) {
            ((Kind::Reference(uri), other), _) | (_, (Kind::Reference(uri), other)) => {
                // llguidance refuses one that is still being unfolded.
                let target = self.definitions[uri].clone().unwrap_or(Shape::plain(0));
                self.intersect(&target, other, depth + 1)
            }
            ((Kind::Options { options, are_exclusive }, other), _)
            | (_, (Kind::Options { options, are_exclusive }, other)) => {
                let options = options.iter().map(|option| self.intersect(option, other, depth + 1));
                let options = options.collect::<Result<_, _>>()?;
                self.options(options, *are_exclusive)
            }
            ((Kind::Container(a), _), (Kind::Container(b), _)) => self.intersect_containers(a, b, depth + 1),
            ((Kind::Plain, other), _) | (_, (Kind::Plain, other)) => {
                Ok(Shape { size: size - SUBSCHEMA, kind: other.kind.clone() })
            }
        }
    }

    fn intersect_containers(
        &mut self,
        a: &Container<'a>,
        b: &Container<'a>,
        depth: usize,
    ) -> Result<Shape<'a>, String> {
        let mut both = |a: Option<&Shape<'a>>, b: Option<&Shape<'a>>| match (a, b) {
            (Some(a), Some(b)) => self.intersect(a, b, depth).map(Some),
            _ => Ok(a.or(b).cloned()),
        };
        let mut declared = HashMap::new();
        for key in a.declared.keys().chain(b.declared.keys().filter(|key| !a.declared.contains_key(key))) {
            let [in_a, in_b] = [a, b].map(|side| side.declared.get(key).or(side.rest.as_ref()));
            declared.extend(both(in_a, in_b)?.map(|shape| (*key, shape)));
        }
        Ok(Shape::container(Container {
            declared,
            rest: both(a.rest.as_ref(), b.rest.as_ref())?,
            num_patterns: a.num_patterns + b.num_patterns,
            has_min_properties: a.has_min_properties || b.has_min_properties,
        }))
    }
}
