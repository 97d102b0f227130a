//! Runs the model's draft head after a step.
//!
//! The head has keys and values of its own, so it follows every row that a step has computed, whether or not a guess is
//! wanted. A later request finds them in the prefix cache.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{BLOCK_SIZE, Batch};
use pavio_model::{DRAFT_LIMITS, Hidden};

use super::Worker;
use crate::{
    DraftHead, TokenId,
    block_pool::BlockId,
    scheduler::{Sequence, SequenceId},
    speculation::Guess,
};

/// Heads are trained to guess one token, and each further guess is right less often.
const MAX_DEPTH: usize = 3;
/// How often a guess is taken to be right before the head has said how sure it is.
const USUAL_CHANCE: f32 = 0.75;

/// The rows that a sequence had in a step. It outlasts a sequence that the step ends.
pub struct Trail {
    pub id: SequenceId,
    first_row: usize,
    position: usize,
    /// The token that follows each row, as far as it is known.
    following: Vec<TokenId>,
    /// Those whose keys and values stay, so without a rejected draft's.
    num_rows: usize,
    /// Whether its rows reach the token before the sequence's last.
    is_current: bool,
    tables: Vec<Vec<BlockId>>,
    guesses: Vec<Guess>,
}

impl Trail {
    pub fn of(sequence: &Sequence, first_row: usize) -> Self {
        let Range { start, end } = sequence.positions;
        Self {
            id: sequence.id,
            first_row,
            position: start,
            following: sequence.tokens[start + 1..sequence.tokens.len().min(end + 1)].into(),
            num_rows: end - start,
            is_current: false,
            tables: sequence.blocks.by_group().iter().map(|table| table.as_ref().into()).collect(),
            guesses: Vec::new(),
        }
    }

    /// Adds what the step generated, of which the draft foresaw the first `num_foreseen`.
    pub fn extend(&mut self, tokens: &[TokenId], num_foreseen: usize) {
        self.following.extend(tokens);
        self.num_rows += num_foreseen.min(tokens.len().saturating_sub(1));
        self.is_current = !tokens.is_empty() && self.following.len() == self.num_rows;
    }

    /// Adds some of its rows to a pass of the head.
    fn push(&self, rows: Range<usize>, num_logits: usize, pass: &mut Pass) {
        pass.batch.push(&self.following[rows.clone()], self.position + rows.start, &self.tables, num_logits);
        pass.sources.push(self.first_row + rows.start..self.first_row + rows.end);
    }

    /// That of the row which takes its last guess.
    fn next_position(&self) -> usize {
        self.position + self.num_rows + self.guesses.len() - 1
    }

    fn chance(&self) -> f32 {
        self.guesses.last().map_or(1.0, |guess| guess.chance)
    }
}

#[derive(Default)]
struct Pass {
    batch: Batch,
    sources: Vec<Range<usize>>,
}

/// What decides how far it pays to guess.
#[derive(Clone, Copy)]
struct Budget {
    cost: f32,
    cheap_rows: usize,
    max_context: usize,
    num_tokens: usize,
}

impl Budget {
    /// Whether one more guess for each of `trails` promises more tokens than its time takes, and its rows are cheap.
    fn allows(self, trails: &[&mut Trail], depth: usize) -> bool {
        let expected = |trail: &&mut Trail| 1.0 + trail.guesses.iter().map(|it| it.chance).sum::<f32>();
        let gain: f32 = trails.iter().map(|trail| trail.chance() * USUAL_CHANCE).sum();
        let rate = trails.iter().map(expected).sum::<f32>() / (1.0 + self.cost * depth as f32);
        depth < MAX_DEPTH
            && gain > self.cost * rate
            && trails.len() * (depth + 2) <= self.cheap_rows
            && trails.len() <= DRAFT_LIMITS.max_sequences
    }
}

impl Worker {
    pub(super) fn run_draft_head(&mut self) -> Result<()> {
        let (mut trails, vocab_size) = (std::mem::take(&mut self.trails), self.model.vocab_size());
        let Some(head) = self.model.draft_head() else { return Ok(()) };
        for trail in &mut trails {
            // The head has no row for an adapter's own tokens, and nothing follows the last row of a scored prompt.
            trail.following.resize(trail.num_rows, 0);
            trail.following.iter_mut().filter(|token| **token as usize >= vocab_size).for_each(|it| *it = 0);
        }
        let (cheap_rows, max_context) = (self.pace.cheap_rows, self.options.limits.max_context);
        let budget = Budget {
            cost: head.cost(),
            cheap_rows,
            max_context,
            num_tokens: self.options.num_tokens.min(vocab_size),
        };
        let (mut guessing, mut others): (Vec<_>, Vec<_>) = trails.iter_mut().partition(|trail| {
            trail.is_current && self.generations.get(&trail.id).is_some_and(|it| it.wants_guesses())
        });
        if !budget.allows(&guessing, 0) {
            others.append(&mut guessing);
        }

        // The last few rows of those that guess go in the pass that gives their first guesses.
        let tail_start = |trail: &Trail| {
            trail.num_rows.saturating_sub(DRAFT_LIMITS.max_tokens / DRAFT_LIMITS.max_sequences)
        };
        let whole = others.iter().map(|trail| (&**trail, trail.num_rows));
        follow(head, whole.chain(guessing.iter().map(|trail| (&**trail, tail_start(trail)))))?;
        let mut first = Pass::default();
        guessing.iter().for_each(|trail| trail.push(tail_start(trail)..trail.num_rows, 1, &mut first));
        guess(head, first, guessing, budget)?;

        for trail in trails {
            self.generations.entry(trail.id).and_modify(|it| it.take_guesses(trail.guesses));
        }
        Ok(())
    }
}

/// Writes the head's keys and values for so many of each trail's first rows.
fn follow<'a>(head: &mut dyn DraftHead, trails: impl Iterator<Item = (&'a Trail, usize)>) -> Result<()> {
    let mut run = |pass: Pass| head.guess(&pass.batch, &Hidden::OfStep(pass.sources), 0).map(drop);
    let mut pass = Pass::default();
    for (trail, num_rows) in trails {
        let mut start = 0;
        while start < num_rows {
            let end = num_rows.min(start + DRAFT_LIMITS.max_tokens - pass.batch.num_rows());
            trail.push(start..end, 0, &mut pass);
            start = end;
            if pass.batch.num_rows() == DRAFT_LIMITS.max_tokens
                || pass.sources.len() == DRAFT_LIMITS.max_sequences
            {
                run(std::mem::take(&mut pass))?;
            }
        }
    }
    if pass.sources.is_empty() { Ok(()) } else { run(pass) }
}

/// Runs `first`, which has a logit row for each of `trails`, and then guesses on from each guess.
fn guess(head: &mut dyn DraftHead, first: Pass, mut trails: Vec<&mut Trail>, budget: Budget) -> Result<()> {
    let (mut batch, mut hidden, mut depth) = (first.batch, Hidden::OfStep(first.sources), 0);
    while !trails.is_empty() {
        let answers = head.guess(&batch, &hidden, budget.num_tokens)?;
        let (mut next, mut going_on) = (Pass::default(), Vec::new());
        for (row, (trail, answer)) in trails.into_iter().zip(answers).enumerate() {
            let Some((token, probability)) = answer else { continue };
            trail.guesses.push(Guess { token, chance: trail.chance() * probability });
            let position = trail.next_position();
            if position < budget.max_context && trail.tables.iter().all(|it| position / BLOCK_SIZE < it.len())
            {
                next.batch.push(&[token], position, &trail.tables, 1);
                next.sources.push(row..row + 1);
                going_on.push(trail);
            }
        }
        (batch, hidden, depth) = (next.batch, Hidden::OfGuesses(next.sources), depth + 1);
        trails = if budget.allows(&going_on, depth) { going_on } else { Vec::new() };
    }
    Ok(())
}
