//! Compiles response formats and tool calls to llguidance grammars, and caches them.
//!
//! | module | job |
//! |---|---|
//! | `schema` | what of a user's schema is enforced, relaxed or refused |
//! | `calls` | the grammar of a reply's calls |
//! | `tagged`, `marked`, `parts` | that of arguments which are not written as JSON |
//! | `text` | grammars that a request gives as text |
//! | `lark` | one attempt to compile, within limits on work |
//! | `cost` | what a schema would cost to compile |
//! | `integers` | integers that llguidance would round |
//! | `matcher` | follows a reply through a grammar, within limits on work and memory |
//! | `cache` | compiled grammars, shared fairly between scopes |
//! | `trie` | the vocabulary as llguidance sees it |

mod cache;
mod calls;
mod cost;
mod crossings;
mod integers;
mod lark;
mod marked;
mod matcher;
mod parts;
mod schema;
mod signatures;
mod tagged;
mod text;
mod trie;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use llguidance::ParserFactory;
use serde_json::{Value, json};

use cache::Cache;
pub(crate) use calls::{CallGrammar, CallRules};
pub(crate) use crossings::Crossings;
pub(crate) use integers::MAX_DIGITS;
use lark::{Lark, Spacing, TOO_COMPLEX};
use matcher::ScopeMemory;
pub(crate) use matcher::{Grammar, Matcher};
use schema::Schema;
pub(crate) use tagged::{NULLS, PYTHON_WORDS, ValueKind};

use crate::vocabulary::Vocabulary;
use crate::{Cancellation, RequestError, ResponseFormat, TextGrammar, validate};

/// No further attempt at a request's grammar starts after this long.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(10);
/// llguidance recurses along chains of `$ref`, whose length only a schema's size bounds. Pages are touched as used.
const COMPILE_STACK_BYTES: usize = 512 << 20;

pub(crate) struct Compiler {
    vocabulary: Arc<Vocabulary>,
    /// Built on first use: a server that is never asked for a grammar does not pay for the token trie.
    factory: OnceLock<Result<ParserFactory, String>>,
    answers: Cache<Grammar>,
    calls: Cache<CallGrammar>,
    memories: Mutex<HashMap<Vec<u8>, ScopeMemory>>,
}

impl Compiler {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self {
            vocabulary,
            factory: OnceLock::new(),
            answers: Cache::new(|grammar| Some(grammar)),
            calls: Cache::new(|calls| calls.grammar.as_deref()),
            memories: Mutex::default(),
        }
    }

    /// The grammar of an answer in `format`, or `None` for free text.
    pub fn answer(
        &self,
        format: &ResponseFormat,
        scope: &[u8],
        cancellation: &Cancellation,
    ) -> Result<Option<Arc<Grammar>>, RequestError> {
        validate::response_format(format)?;
        let (value, strict, spacing) = match format {
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::Grammar(grammar) => return self.text(grammar, scope, cancellation).map(Some),
            ResponseFormat::JsonObject => (&json!({"type": "object"}), false, Spacing::Free),
            ResponseFormat::JsonSchema { schema, strict } => (schema, *strict, Spacing::OneLine),
        };
        let compile = |job: &Job| {
            let attempt = |schema: &Value| job.compile(|lark| lark.json("start", schema, strict, spacing));
            let schema = Schema::new(value.clone(), strict, "response_format".into())?;
            attempt(schema.whole()).or_else(|_| {
                let relaxed = schema.relax(|schema| attempt(schema).map(drop))?;
                attempt(&relaxed).map_err(|reason| schema.error(&reason))
            })
        };
        let key = format!("{strict} {} {value}", spacing == Spacing::Free);
        let make = || self.job("response_format", scope, cancellation, compile);
        self.answers.get_or_insert(scope, &key, make).map(Some)
    }

    fn text(
        &self,
        grammar: &TextGrammar,
        scope: &[u8],
        cancellation: &Cancellation,
    ) -> Result<Arc<Grammar>, RequestError> {
        const PARAM: &str = "structured_outputs";
        let invalid = |reason| RequestError::invalid(PARAM, format!("the grammar cannot be used: {reason}"));
        let rules = grammar.to_lark().map_err(invalid)?;
        let compile = |job: &Job| job.compile(|lark| lark.given(&rules)).map_err(invalid);
        self.answers
            .get_or_insert(scope, &format!("lark {rules}"), || self.job(PARAM, scope, cancellation, compile))
    }

    pub fn calls(
        &self,
        rules: &CallRules,
        scope: &[u8],
        cancellation: &Cancellation,
    ) -> Result<Arc<CallGrammar>, RequestError> {
        self.calls.get_or_insert(scope, &rules.cache_key(), || {
            self.job("tools", scope, cancellation, |job| CallGrammar::compile(rules, job))
        })
    }

    pub fn clear_cache(&self) {
        self.answers.clear();
        self.calls.clear();
    }

    fn job<T: Send>(
        &self,
        param: &str,
        scope: &[u8],
        cancellation: &Cancellation,
        work: impl FnOnce(&Job) -> Result<T, RequestError> + Send,
    ) -> Result<T, RequestError> {
        let failed = |reason: &str| RequestError::invalid(param, format!("cannot build a grammar: {reason}"));
        let factory = self.factory.get_or_init(|| trie::factory(&self.vocabulary));
        let factory = factory.as_ref().map_err(|reason| failed(reason))?;
        let memory = self.memory_of(scope);
        // Either may hold grammars that have grown since it was last used.
        self.answers.trim();
        self.calls.trim();
        if memory.is_full() {
            let message = "the schemas of this key's running requests fill its share of memory; try again when \
                           they end";
            return Err(RequestError::new(RequestError::MEMORY_FULL, param, message));
        }
        let deadline = Instant::now() + MAX_COMPILE_TIME;
        let job = Job { factory, vocabulary: &self.vocabulary, memory, cancellation, deadline };
        let made = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILE_STACK_BYTES);
            let thread =
                builder.spawn_scoped(scope, || work(&job)).map_err(|error| failed(&error.to_string()))?;
            thread.join().map_err(|_| failed("the compiler failed on this schema"))?
        });
        cancellation.check().and(made)
    }

    fn memory_of(&self, scope: &[u8]) -> ScopeMemory {
        let mut memories = self.memories.lock().unwrap_or_else(PoisonError::into_inner);
        memories.entry(scope.to_owned()).or_default().clone()
    }
}

/// One request's compilations.
struct Job<'a> {
    factory: &'a ParserFactory,
    vocabulary: &'a Vocabulary,
    memory: ScopeMemory,
    cancellation: &'a Cancellation,
    deadline: Instant,
}

impl Job<'_> {
    /// Compiles the rules that `write` gives.
    fn compile(&self, write: impl FnOnce(&mut Lark) -> Result<(), String>) -> Result<Grammar, String> {
        if self.cancellation.check().is_err() || Instant::now() > self.deadline {
            return Err(TOO_COMPLEX.into());
        }
        let mut lark = Lark::default();
        write(&mut lark)?;
        lark.compile(self.factory, &self.memory)
    }
}

/// A Lark string literal.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
