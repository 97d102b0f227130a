//! One attempt at a grammar: its rules in Lark, and their compilation. Nothing can interrupt llguidance while it
//! compiles, so each stage's work is bounded before it starts.

use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::toktrie::InferenceCapabilities;
use llguidance::{Logger, ParserFactory};
use serde_json::{Value, json};

use super::cost::{Budget, pattern_size};
use super::integers::ExactIntegers;
use super::matcher::{Grammar, ScopeMemory};
use super::schema::{MAX_PROPERTIES, visit};

pub(super) const TOO_COMPLEX: &str = "it is too complex; simplify it";

/// What a byte of the rules costs, in the units of [`Budget`].
const TEXT_COST: usize = 10;
/// Past this many symbols, or with a keyword that needs a search, a grammar is slow.
const MAX_QUICK_SYMBOLS: usize = 5000;
/// The lexer's work for one token of a slow grammar. A quick one keeps llguidance's default.
const SLOW_STEP_FUEL: u64 = 4_000_000;

/// The whitespace between JSON's tokens. It is always bounded, or a model could write nothing else.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spacing {
    /// A space, or a line break and its indentation.
    Free,
    /// A space after each comma and colon, as `json.dumps` writes it. With no choice of layout, all that lies between
    /// two values is forced, and costs no step of the model.
    OneLine,
    /// That, or no space at all.
    OneLineOrTight,
}

#[derive(Default)]
pub(super) struct Lark {
    text: String,
    budget: Budget,
    integers: ExactIntegers,
    needs_search: bool,
}

impl Lark {
    pub fn rule(&mut self, name: &str, body: &str) -> Result<(), String> {
        self.budget.spend(TEXT_COST * body.len())?;
        self.text.extend([name, ": ", body, "\n"]);
        Ok(())
    }

    /// Adds rules that hold a request's own patterns.
    pub fn given(&mut self, rules: &str) -> Result<(), String> {
        self.budget.spend(pattern_size(rules))?;
        self.needs_search = true;
        self.text.extend([rules, "\n"]);
        Ok(())
    }

    /// Adds the rule `name`, for JSON that follows `schema`.
    pub fn json(&mut self, name: &str, schema: &Value, strict: bool, spacing: Spacing) -> Result<(), String> {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        self.integers.extract(&mut schema, &mut self.budget)?;
        self.budget.spend_on(&schema)?;
        visit(&mut schema, &mut |schema| {
            let has = |keywords: &[&str]| keywords.iter().any(|&keyword| schema.contains_key(keyword));
            self.needs_search |= has(&["pattern", "patternProperties", "multipleOf"])
                || has(&["format"]) && has(&["minLength", "maxLength"]);
        });

        let mut options = match spacing {
            Spacing::Free => json!({"whitespace_pattern": r" |\n{1,2}[ \t]{0,40}"}),
            Spacing::OneLine => {
                json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "})
            }
            Spacing::OneLineOrTight => {
                json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"})
            }
        };
        options["lenient"] = (!strict).into();
        // Models trained on `json.dumps` write accents as escapes.
        options["json_allow_general_unicode_escapes"] = true.into();
        schema["x-guidance"] = options;
        self.rule(name, &format!("%json {schema}"))
    }

    pub fn compile(self, factory: &ParserFactory, memory: &ScopeMemory) -> Result<Grammar, String> {
        let outcome =
            llguidance::panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(self.build(factory, memory))));
        outcome.unwrap_or_else(|panic| Err(panic.to_string())).map_err(|message| reason(&message))
    }

    fn build(self, factory: &ParserFactory, memory: &ScopeMemory) -> Result<Grammar, String> {
        // Verbose errors quote the output so far, which must not reach a log.
        let mut limits = ParserLimits { verbose_errors: false, ..ParserLimits::default() };
        let (mut rules, mut lexer) = GrammarInit::Serialized(TopLevelGrammar::from_lark(self.text))
            .to_internal(Some(factory.tok_env().clone()), limits.clone())
            .map_err(|error| error.to_string())?;
        self.integers.add_to(&mut rules, &mut lexer)?;
        try_first_bytes(&lexer, &limits)?;

        let num_symbols = rules.num_symbols();
        let is_slow = self.needs_search || num_symbols > MAX_QUICK_SYMBOLS;
        limits.max_items_in_row = 2 * MAX_QUICK_SYMBOLS;
        if is_slow {
            limits.step_lexer_fuel = SLOW_STEP_FUEL;
            // Each optional property takes four items of a row.
            (limits.max_items_in_row, limits.step_max_items) = (5 * MAX_PROPERTIES, 50 * MAX_PROPERTIES);
        }
        let (rules, silent) = (GrammarInit::Internal(rules, lexer), Logger::new(0, 0));
        let parser =
            factory.create_parser_from_init_ext(rules, silent, InferenceCapabilities::default(), limits);
        Grammar::new(parser.map_err(|error| error.to_string())?, num_symbols, is_slow, memory)
    }
}

/// llguidance tries every first byte of every lexeme with no limit on the work, and after a digit under `multipleOf`
/// that is a search of all the remainders. This does the same under a limit.
fn try_first_bytes(lexer: &LexerSpec, limits: &ParserLimits) -> Result<(), String> {
    let mut automaton = lexer.to_regex_vec(&mut limits.clone()).map_err(|error| error.to_string())?;
    automaton.set_fuel(limits.initial_lexer_fuel);
    let start = automaton.initial_state(&lexer.all_lexemes());
    for byte in 0..=u8::MAX {
        automaton.transition(start, byte);
    }
    if automaton.has_error() { Err(TOO_COMPLEX.into()) } else { Ok(()) }
}

/// llguidance's message without its listing of the grammar, which the user never wrote.
fn reason(message: &str) -> String {
    let is_listing = |line: &&str| line.contains(" | ") || line.starts_with("<");
    let lines: Vec<_> = message.lines().map(str::trim).take_while(|line| !is_listing(line)).collect();
    let text = lines.join(" ");
    let text =
        text.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*text, |(_, rest)| rest);
    format!("{text:.300}")
}
