//! The writer step: the answer comes from a fresh prompt, with the question and the results and no tools.
//!
//! A small model that has seen a result tends to repeat its call, to tell of it, or to do the remaining sum in its
//! head. From a fresh prompt with a few examples it answers, shows its sums, and can name a fact that it lacks.

use std::sync::LazyLock;

use pavio_api::Message;
use regex::Regex;

use super::read::Asked;
use super::step::Reading;
use super::{Progress, Run, arithmetic, read, unwrap};
use crate::client::Reply;
use crate::text::{excerpt, head};
use crate::tools;

const MISSING: &str = "Missing:";
/// To ask for a fact, fetch it, write the answer and correct it.
const TURNS_TO_FETCH: u32 = 4;
/// A longer draft is more than a figure, and would lose by being written again in brief.
const MAX_DOUBTED_CHARS: usize = 400;

const INSTRUCTIONS: &str = "Answer the question from the results, in its language.";
const METHOD: &str = "State the facts that it needs, then write any calculation as an equation.";
const IF_MISSING: &str = "Only if no result holds those facts, reply \"Missing:\" and say what to get.";

/// Invented results and questions, with their replies. Those that ask for more come early, or the model always does.
const EXAMPLES: [(&str, &str, &str); 6] = [
    (
        "Error from get_book({\"id\":\"menu.pdf\"}): There is no such book.",
        "Double the price of the soup in menu.pdf.",
        "Missing: read menu.pdf.",
    ),
    (
        "Result of get_weather({\"city\":\"Lima\"}):\nwind: 7\ndegrees: 19\nhumidity: 80",
        "Get the weather in Lima and divide the humidity by 4.",
        "The humidity is 80. 80 / 4 = 20.",
    ),
    (
        "Result of list_books({}):\nDom Casmurro: 256 pages\nIracema: 112 pages (the shortest)",
        "What is the first sentence of the shortest book?",
        "Missing: read Iracema.",
    ),
    (
        "Result of read_page({\"name\":\"livro7.html\"}):\nIracema\nAutor: José de Alencar\nAno: 1865",
        "Leia livro7.html. Quem escreveu o livro?",
        "José de Alencar escreveu o livro.",
    ),
    (
        "Result of list_rooms({}):\nThere are 3 rooms:\nhall: 90 seats (the widest)\nlab: 24 seats\n\
         studio: 8 seats (the narrowest)",
        "How many seats has the lab? Subtract 5",
        "The lab has 24 seats. 24 - 5 = 19.",
    ),
    (
        "Result of get_fares({}):\nbus: 5.50\ntrain: 8.25",
        "Qual é a tarifa de train? Some 30 a ela.",
        "A tarifa de train é 8.25. 8.25 + 30 = 38.25.",
    ),
];

/// How models that are trained on calls alone decline a question that no tool fits, such as a greeting.
static STOCK_REFUSAL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^The (given )?(query|question) cannot be answered with the \w+ (tools|functions)\.$")
        .expect("a valid pattern")
});

#[derive(Clone, Debug, Default)]
pub(super) struct Writing {
    pub after_repeat: bool,
    /// What the writer lacks, until a tool has been picked for it.
    pub need: Option<String>,
    /// Earlier attempts, each with what was wrong with it.
    pub rewrites: Vec<(String, String)>,
}

/// Whether a reply that begins with `text` may be a request for a fact, and so no answer.
pub(crate) fn may_be_need(text: &str) -> bool {
    MISSING.starts_with(text) || text.starts_with(MISSING)
}

impl Run {
    pub(super) fn writer_prompt(&self) -> Vec<Message> {
        let posed =
            |results: &str, question: &str| Message::user(format!("{results}\n\nQuestion: {question}"));
        // Rejected calls only distract, unless they are all that there is to explain.
        let any_made = self.made().next().is_some();
        let shown =
            self.calls().filter(|call| if any_made { call.result.is_some() } else { !call.call.repeated });
        let results: Vec<_> = shown.map(|call| call.labelled(&call.call.label())).collect();

        let (mut instructions, mut examples) = (Vec::new(), Vec::new());
        if !results.is_empty() && self.settings.answer_schema.is_none() {
            instructions.push(INSTRUCTIONS);
            // A model that was chosen to write needs no examples, and would only be made terse by them.
            if self.settings.writer_model.is_none() {
                instructions.push(METHOD);
                examples.extend(EXAMPLES.iter().filter(|(.., reply)| self.may_ask() || !may_be_need(reply)));
            }
            instructions.extend(self.may_ask().then_some(IF_MISSING));
        }
        let mut messages =
            Vec::from_iter(self.system((!instructions.is_empty()).then(|| instructions.join(" "))));
        for (results, question, reply) in examples {
            messages.extend([posed(results, question), Message::assistant(reply)]);
        }
        messages.extend(self.remembered(str::to_owned));
        messages.push(match results.join("\n\n") {
            none if none.is_empty() => Message::user(&self.start.question),
            results => posed(&results, &self.start.question),
        });
        for (said, feedback) in self.writing.iter().flat_map(|writing| &writing.rewrites) {
            messages.extend([Message::assistant(said), Message::user(feedback)]);
        }
        messages
    }

    /// Without a result, the writer would ask for more whatever the question.
    fn may_ask(&self) -> bool {
        self.may_fetch() && self.calls().next().is_some()
    }

    /// One fact may be fetched in a run, if the turns allow it and a tool could fetch it.
    fn may_fetch(&self) -> bool {
        !self.has_fetched
            && self.turns.saturating_add(TURNS_TO_FETCH) <= self.settings.limits.max_turns
            && self.settings.answer_schema.is_none()
            && self.settings.tools.iter().any(|tool| !tool.side_effects && tool.name != tools::CALCULATE)
    }

    /// The tool-picking model's own answer stands, unless the writer is wanted or needed.
    pub(super) fn read_draft(&self, text: &str) -> Reading {
        if let Some(need) = self.overlooked(text).filter(|_| self.may_fetch()) {
            return Reading::Missing { need };
        }
        let is_poor = || {
            self.has_spare_turn()
                && (STOCK_REFUSAL.is_match(text)
                    || self.narrates(text)
                    || self.skips_the_calculator(text)
                    || self.miscalculation(text).is_some())
        };
        let answer = self.typed(text).map_or_else(|| (!is_poor()).then(|| text.into()), Result::ok);
        match answer {
            Some(text) if !text.is_empty() && self.settings.writer_model.is_none() => {
                Reading::Answer { text }
            }
            _ => Reading::Handover { said: text.into() },
        }
    }

    pub(super) fn read_written(&self, asked: &Asked, reply: &Reply, text: &str) -> Reading {
        let has_tools = !self.settings.tools.is_empty();
        let is_call = has_tools && (text.starts_with(unwrap::CALL_TAG) || !self.calls_in(text).is_empty());
        if let Some(need) = text.strip_prefix(MISSING).filter(|_| self.may_ask()) {
            return Reading::Missing { need: excerpt(need, 200) };
        }
        if reply.is_cut() && !is_call {
            return Reading::Cut { text: text.into(), limit: asked.bound_by };
        }
        if text.is_empty() || is_call || !reply.calls.is_empty() {
            return if has_tools && !self.is_looping() {
                read::fault(text, "The reply held no answer. Call a tool, or answer the question.")
            } else {
                Reading::Silent { said: text.into() }
            };
        }
        let feedback = match (self.typed(text), self.miscalculation(text)) {
            (Some(Ok(text)), _) => return Reading::Answer { text },
            (None, None) => return Reading::Answer { text: self.unwrapped(text) },
            (None, Some(fault)) => format!("{fault}. Answer the question again, with the right number."),
            (Some(Err(fault)), _) => {
                format!("Error: the answer does not fit the schema: {fault}. Reply with the JSON alone.")
            }
        };
        Reading::Rewrite { said: head(text, read::MAX_ECHO_CHARS).into(), feedback }
    }

    fn made(&self) -> impl Iterator<Item = &Progress> {
        self.calls().filter(|call| call.result.is_some())
    }

    /// Whether a turn is left after the one that is being read.
    fn has_spare_turn(&self) -> bool {
        self.turns + 1 < self.settings.limits.max_turns
    }

    /// As in "The function search_files found…".
    fn narrates(&self, text: &str) -> bool {
        let text = text.replace(['"', '`', '\''], "");
        let tells_of =
            |tool| ["function", "função"].iter().any(|word| text.contains(&format!("{word} {tool}")));
        self.made().any(|call| tells_of(&call.call.tool))
    }

    /// Whether `text` gives a figure from the tools' results that neither the calculator nor an equation accounts for.
    fn skips_the_calculator(&self, text: &str) -> bool {
        let outputs = || self.made().filter_map(|call| Some((&call.call.tool, &call.result.as_ref()?.1)));
        let has_calculated = outputs().any(|(tool, output)| tool == tools::CALCULATE && !output.is_error);
        let known = outputs().map(|(_, output)| output.text.as_str());
        self.is_tool(tools::CALCULATE)
            && !has_calculated
            && outputs().next().is_some()
            && text.chars().count() <= MAX_DOUBTED_CHARS
            && arithmetic::is_unchecked(text, &self.start.question, known)
    }

    /// Only an agent with the calculator is held to it, and it is corrected once.
    fn miscalculation(&self, text: &str) -> Option<String> {
        let is_first_try = self.writing.as_ref().is_none_or(|writing| writing.rewrites.is_empty());
        let is_checked = self.is_tool(tools::CALCULATE) && is_first_try && self.has_spare_turn();
        is_checked.then(|| arithmetic::false_equation(text)).flatten()
    }
}
