//! Compiles response formats and tool calls to llguidance grammars, and caches them.

mod calls;
mod schema;
mod tagged;
mod trie;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use lru::LruCache;
use serde_json::{Value, json};

pub(crate) use calls::{CallGrammar, CallRules};
use schema::{Schema, Spacing};
pub(crate) use tagged::ValueKind;

use crate::token_cache::scoped_key;
use crate::vocabulary::Vocabulary;
use crate::{RequestError, ResponseFormat, validate};

const CACHE_ENTRIES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const MAX_GRAMMAR_BYTES: usize = 8 << 20;
/// No further attempt at a request's grammar starts after this long. llguidance's fuel bounds each one.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(10);
/// llguidance recurses along chains of `$ref`, whose length only a schema's size bounds. Pages are touched as used.
const COMPILE_STACK_BYTES: usize = 512 << 20;

/// A compiled grammar, at its start.
pub(crate) struct Grammar(Mutex<Matcher>);

impl Grammar {
    /// A matcher that shares nothing, so that one request's work counts against no other's limits.
    pub fn start(&self) -> Matcher {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }
}

pub(crate) struct Compiler {
    vocabulary: Arc<Vocabulary>,
    /// Built on first use: a server that is never asked for a grammar does not pay for the token trie.
    factory: OnceLock<Result<ParserFactory, String>>,
    answers: Cache<Grammar>,
    calls: Cache<CallGrammar>,
}

impl Compiler {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, factory: OnceLock::new(), answers: Cache::new(), calls: Cache::new() }
    }

    /// The grammar of an answer in `format`, or `None` for free text.
    pub fn answer(
        &self,
        format: &ResponseFormat,
        scope: &[u8],
    ) -> Result<Option<Arc<Grammar>>, RequestError> {
        validate::response_format(format)?;
        let (value, strict, spacing) = match format {
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::JsonObject => (&json!({"type": "object"}), false, Spacing::Free),
            ResponseFormat::JsonSchema { schema, strict } => (schema, *strict, Spacing::OneLine),
        };
        let compile = || {
            self.job("response_format", |job| {
                let lark = |schema: &Value| format!("start: {}\n", schema::rule(schema, strict, spacing));
                let schema = Schema::new(value, strict, "response_format".into())?;
                job.compile(lark(schema.whole())).or_else(|_| {
                    let relaxed = schema.relax(|schema| job.compile(lark(schema)).map(drop))?;
                    job.compile(lark(&relaxed)).map_err(|reason| schema.error(&reason))
                })
            })
        };
        self.answers
            .get_or_insert(scope, &json!([value, strict, spacing == Spacing::Free]), compile)
            .map(Some)
    }

    pub fn calls(&self, rules: &CallRules, scope: &[u8]) -> Result<Arc<CallGrammar>, RequestError> {
        self.calls.get_or_insert(scope, &rules.cache_key(), || {
            self.job("tools", |job| CallGrammar::compile(rules, job))
        })
    }

    pub fn clear_cache(&self) {
        self.answers.lock().clear();
        self.calls.lock().clear();
    }

    fn job<T: Send>(
        &self,
        param: &str,
        work: impl FnOnce(&Job) -> Result<T, RequestError> + Send,
    ) -> Result<T, RequestError> {
        let failed = |reason: &str| RequestError::invalid(param, format!("cannot build a grammar: {reason}"));
        let factory = self.factory.get_or_init(|| trie::factory(&self.vocabulary));
        let factory = factory.as_ref().map_err(|reason| failed(reason))?;
        let job = Job { factory, vocabulary: &self.vocabulary, deadline: Instant::now() + MAX_COMPILE_TIME };
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILE_STACK_BYTES);
            let thread =
                builder.spawn_scoped(scope, || work(&job)).map_err(|error| failed(&error.to_string()))?;
            thread.join().map_err(|_| failed("the compiler failed on this schema"))?
        })
    }
}

/// One request's compilations.
struct Job<'a> {
    factory: &'a ParserFactory,
    vocabulary: &'a Vocabulary,
    deadline: Instant,
}

impl Job<'_> {
    fn compile(&self, lark: String) -> Result<Grammar, String> {
        if lark.len() > MAX_GRAMMAR_BYTES || Instant::now() > self.deadline {
            return Err("it is too complex; simplify it".into());
        }
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher = Matcher::new(Ok(parser.map_err(|error| reason(&error.to_string()))?));
        // Finds a grammar that nothing can match, and leaves the lexer's first states built for every later use.
        matcher.compute_mask().map_err(|error| reason(&error.to_string()))?;
        Ok(Grammar(Mutex::new(matcher)))
    }
}

/// llguidance's message without its listing of the grammar, which the user never wrote.
pub(crate) fn reason(message: &str) -> String {
    let is_listing = |line: &&str| line.contains(" | ") || line.starts_with("<");
    let lines: Vec<_> = message.lines().map(str::trim).take_while(|line| !is_listing(line)).collect();
    let text = lines.join(" ");
    let text =
        text.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*text, |(_, rest)| rest);
    format!("{text:.300}")
}

/// A Lark string literal.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

struct Cache<T>(Mutex<LruCache<[u8; 32], Arc<T>>>);

impl<T> Cache<T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::new(CACHE_ENTRIES)))
    }

    fn lock(&self) -> MutexGuard<'_, LruCache<[u8; 32], Arc<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock is not held while `make` runs, so a slow schema delays no other request.
    fn get_or_insert(
        &self,
        scope: &[u8],
        key: &Value,
        make: impl FnOnce() -> Result<T, RequestError>,
    ) -> Result<Arc<T>, RequestError> {
        let key = scoped_key(scope, &key.to_string());
        if let Some(found) = self.lock().get(&key) {
            return Ok(found.clone());
        }
        let made = Arc::new(make()?);
        self.lock().put(key, made.clone());
        Ok(made)
    }
}
