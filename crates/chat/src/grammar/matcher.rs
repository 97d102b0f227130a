//! A compiled grammar, and a reply's place in it. Each step's work is bounded, and so is the memory of all the grammars
//! of a scope.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::TokenParser;
use llguidance::derivre::NextByte;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokEnv, TokTrie};

use crate::{ConstraintError, TokenId};

/// Of all of a scope's grammars and replies together.
const MAX_SCOPE_BYTES: usize = 192 << 20;
/// A grammar and a reply that have grown by less than this go on even in a full scope.
const ASSURED_BYTES: usize = 1 << 20;
/// What llguidance keeps for each symbol, each item of the parser, and each unit of the lexer's work.
const SYMBOL_BYTES: usize = 500;
const ITEM_BYTES: usize = 16;
const FUEL_BYTES: usize = 8;
/// How far one step looks for forced text. A schema can force gigabytes.
const MAX_FORCED_BYTES: usize = 128;
const MAX_FORCED_ITEMS: usize = 20_000;

/// The bytes that a scope's grammars take.
#[derive(Clone, Default)]
pub(super) struct ScopeMemory(Arc<AtomicUsize>);

impl ScopeMemory {
    pub fn is_full(&self) -> bool {
        self.0.load(Relaxed) > MAX_SCOPE_BYTES
    }
}

/// A part of a scope's memory, until it is dropped.
struct Held {
    scope: ScopeMemory,
    num_bytes: AtomicUsize,
}

impl Held {
    fn new(scope: &ScopeMemory) -> Self {
        Self { scope: scope.clone(), num_bytes: AtomicUsize::new(0) }
    }

    fn grow_to(&self, num_bytes: usize) {
        let before = self.num_bytes.fetch_max(num_bytes, Relaxed);
        self.scope.0.fetch_add(num_bytes.saturating_sub(before), Relaxed);
    }

    fn num_bytes(&self) -> usize {
        self.num_bytes.load(Relaxed)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.scope.0.fetch_sub(self.num_bytes(), Relaxed);
    }
}

/// All the replies under one grammar share its lexer, whose states are built as they are first needed.
pub(crate) struct Grammar {
    start: Mutex<TokenParser>,
    /// Whether one step may take long enough to hold up other replies.
    pub is_slow: bool,
    rule_bytes: usize,
    initial_bytes: usize,
    held: Held,
    has_failed: AtomicBool,
}

impl Grammar {
    pub(super) fn new(
        mut parser: TokenParser,
        num_symbols: usize,
        is_slow: bool,
        memory: &ScopeMemory,
    ) -> Result<Self, String> {
        parser.start_without_prompt();
        // Finds a grammar that nothing can match.
        parser.compute_mask().map_err(|error| error.to_string())?;
        parser.invalidate_bias_cache();
        let (rule_bytes, held) = (num_symbols * SYMBOL_BYTES, Held::new(memory));
        let initial_bytes = rule_bytes + lexer_bytes(&parser);
        held.grow_to(initial_bytes);
        Ok(Self { start: parser.into(), is_slow, rule_bytes, initial_bytes, held, has_failed: false.into() })
    }

    pub fn start(self: &Arc<Self>) -> Matcher {
        let parser = self.start.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let rows = Held::new(&self.held.scope);
        Matcher { grammar: self.clone(), parser, rows, last_token: None, forced: None, has_failed: false }
    }

    pub fn num_bytes(&self) -> usize {
        self.held.num_bytes()
    }

    /// A lexer that has passed a limit stays broken.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }
}

/// llguidance's own estimate leaves out its searches, and each state's set of lexemes.
fn lexer_bytes(parser: &TokenParser) -> usize {
    let stats = parser.parser.lexer_stats();
    stats.num_bytes + FUEL_BYTES * stats.total_fuel_spent + stats.num_states * stats.num_regexps / 8
}

pub(crate) struct Matcher {
    grammar: Arc<Grammar>,
    parser: TokenParser,
    rows: Held,
    last_token: Option<TokenId>,
    /// `None` until they have been looked for.
    forced: Option<Vec<TokenId>>,
    has_failed: bool,
}

impl Matcher {
    /// Whether only the end of the turn can follow.
    pub fn is_finished(&self) -> bool {
        !self.has_failed && self.parser.stopped()
    }

    /// The first of the tokens that must come next.
    pub fn forced(&mut self) -> Result<&[TokenId], ConstraintError> {
        if self.forced.is_none() {
            let last_token = self.last_token;
            self.forced = Some(self.step(|parser| forced_tokens(parser, last_token))?);
        }
        Ok(self.forced.as_deref().unwrap_or_default())
    }

    pub fn allowed(&mut self) -> Result<SimpleVob, ConstraintError> {
        let environment = self.parser.token_env.clone();
        if self.is_finished() {
            return Ok(environment.tok_trie().eos_token_set());
        }
        match self.forced()?.first() {
            Some(&token) => Ok(environment.tok_trie().singleton_token_set(token)),
            None => self.step(|parser| parser.compute_mask().ok()),
        }
    }

    /// Says whether the grammar allows `token`. If not, nothing changes.
    pub fn consume(&mut self, token: TokenId) -> Result<bool, ConstraintError> {
        let num_items = self.step(|parser| {
            if !parser.validate_token(token).ok()? {
                return Some(None);
            }
            let before = parser.parser_stats().all_items;
            parser.consume_token(token).ok()?;
            let num_items = parser.parser_stats().all_items - before;
            parser.check_stop().ok()?;
            Some(Some(num_items))
        })?;
        let Some(num_items) = num_items else { return Ok(false) };
        self.rows.grow_to(self.rows.num_bytes() + ITEM_BYTES * num_items);
        (self.last_token, self.forced) = (Some(token), None);
        Ok(true)
    }

    /// Any tokens that spell `text`, if there are some.
    pub fn spell(&self, text: &[u8]) -> Option<Vec<TokenId>> {
        let trie = self.parser.token_env.tok_trie();
        Some(trie.greedy_tokenize(text)).filter(|tokens| trie.decode_raw(tokens) == text)
    }

    /// Whether the grammar can go on with `text`.
    pub fn fits(&mut self, text: &[u8]) -> bool {
        self.spell(text).is_some_and(|tokens| {
            self.step(|parser| parser.validate_tokens_raw(&tokens).ok())
                .is_ok_and(|valid| valid == tokens.len())
        })
    }

    /// Runs `work` with a fresh allowance for the lexer, and counts the memory that it leaves taken.
    fn step<T>(&mut self, work: impl FnOnce(&mut TokenParser) -> Option<T>) -> Result<T, ConstraintError> {
        let Self { grammar, parser, rows, has_failed, .. } = self;
        let has_grown = grammar.num_bytes() - grammar.initial_bytes + rows.num_bytes() > ASSURED_BYTES;
        let step = || {
            // Only a mask renews the allowance. One that is given a prefix is not cached.
            parser.parser.compute_bias(&EmptyMask(parser.token_env.clone()), b" ");
            let outcome = work(parser).filter(|_| parser.parser.get_error().is_none());
            grammar.held.grow_to(grammar.rule_bytes + lexer_bytes(parser));
            Ok(outcome)
        };
        let may_go_on = !(*has_failed || has_grown && rows.scope.is_full());
        let outcome = may_go_on.then(|| llguidance::panic_utils::catch_unwind(AssertUnwindSafe(step)).ok());
        outcome.flatten().flatten().ok_or_else(|| {
            *has_failed = true;
            grammar.has_failed.store(true, Relaxed);
            ConstraintError::Exhausted
        })
    }
}

struct EmptyMask(TokEnv);

impl BiasComputer for EmptyMask {
    fn compute_bias(&self, _: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        self.trie().alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0.tok_trie()
    }
}

/// The forced text, split as the model is used to seeing it, less the last tokens if a longer one could stand there.
fn forced_tokens(parser: &mut TokenParser, last_token: Option<TokenId>) -> Option<Vec<TokenId>> {
    let text = forced_text(parser)?;
    if text.is_empty() {
        return Some(Vec::new());
    }
    let environment = parser.token_env.clone();
    let trie = environment.tok_trie();
    let before = last_token.as_slice();
    let in_context = environment.tokenize_bytes(&[trie.decode_raw(before), text.clone()].concat());
    let mut tokens =
        in_context.strip_prefix(before).map_or_else(|| environment.tokenize_bytes(&text), <[_]>::to_vec);
    // A vocabulary may have no token for a byte, and the mask then finds the dead end.
    if trie.decode_raw(&tokens) != text {
        return Some(Vec::new());
    }
    let (num_doubtful, _) = parser.parser.with_recognizer(|next| {
        next.trie_started("forced");
        text.iter().for_each(|&byte| _ = next.try_push_byte(byte));
        let doubtful = trie.chop_tokens(&mut Nested { recognizer: next, depth: 0 }, &tokens);
        next.trie_finished();
        doubtful
    });
    tokens.truncate(tokens.len() - num_doubtful);
    Some(tokens)
}

/// The bytes that must come next, up to the first place where the reply could end.
fn forced_text(parser: &mut TokenParser) -> Option<Vec<u8>> {
    if parser.is_accepting() {
        return Some(Vec::new());
    }
    let last_item = parser.parser_stats().all_items + MAX_FORCED_ITEMS;
    let mut text = Vec::new();
    parser.parser.with_recognizer(|next| {
        next.trie_started("forced");
        while text.len() < MAX_FORCED_BYTES
            && next.stats_mut().all_items < last_item
            && let Some(byte) = only_byte(next).filter(|&byte| next.try_push_byte(byte))
        {
            text.push(byte);
        }
        next.trie_finished();
    });

    let environment = parser.token_env.clone();
    let last_item = parser.parser_stats().all_items + MAX_FORCED_ITEMS;
    for end in 1..text.len() {
        let mut ending = environment.tok_trie().greedy_tokenize(&text[..end]);
        ending.push(environment.tok_trie().eos_token());
        let may_end = parser.validate_tokens_raw(&ending).ok()? == ending.len();
        if may_end || parser.parser_stats().all_items > last_item {
            text.truncate(end);
            break;
        }
    }
    Some(text)
}

fn only_byte(next: &mut ParserRecognizer) -> Option<u8> {
    let state = next.lexer_state();
    if let NextByte::ForcedByte(byte) = next.lexer_mut().next_byte(state) {
        return Some(byte);
    }
    let mut allowed = (0..=u8::MAX).filter(|&byte| next.byte_allowed(byte));
    allowed.next().filter(|_| allowed.next().is_none())
}

/// Lets a walk of the trie begin and end inside another, which llguidance's own recognizer does not.
struct Nested<'a, 'b> {
    recognizer: &'a mut ParserRecognizer<'b>,
    depth: usize,
}

impl Recognizer for Nested<'_, '_> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let is_allowed = self.recognizer.try_push_byte(byte);
        self.depth += usize::from(is_allowed);
        is_allowed
    }

    fn pop_bytes(&mut self, count: usize) {
        self.recognizer.pop_bytes(count);
        self.depth -= count;
    }

    fn trie_finished(&mut self) {
        self.pop_bytes(self.depth);
    }

    fn collapse(&mut self) {}
}
