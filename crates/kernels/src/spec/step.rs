//! One step's tokens, of many sequences, and where their keys and values lie.

use std::ops::Range;

use candle_core::{Result, bail};

use super::{Attention, MAX_UNSETTLED, StateStep};

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

/// In a block table, the place of a block that has left the window.
pub const NO_BLOCK: u32 = u32::MAX;

/// A token's place along each axis that [RoPE](crate::Rope::with_axes) may follow, such as time, height and width.
pub type Coordinates = [u32; 3];

/// The most that one step may hold.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_context: usize,
}

impl StepLimits {
    /// Drafts and a prompt's logprobs need more rows of logits than there are sequences.
    pub fn max_logit_rows(self) -> usize {
        2 * self.max_sequences
    }
}

/// What each sequence of a step brings.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    /// A block table for each of these.
    pub num_groups: usize,
    pub has_state: bool,
}

/// A GPU's buffers for logits are this much larger than they need be, so that an adapter can add tokens in place.
pub fn with_room_for_added_tokens(len: usize) -> usize {
    len + len / 16
}

/// One sequence's part of a step.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    /// Its rows in the step. They are the last tokens of its context.
    pub rows: Range<usize>,
    /// Its tokens in the cache once this step has written its own.
    pub context_len: usize,
    /// A block table for each cache group. Each covers `context_len`.
    pub tables: Vec<Vec<u32>>,
    pub state: Option<StateStep>,
    /// Whether some of its rows may see later ones.
    pub sees_ahead: bool,
}

impl Span {
    /// Those of its rows.
    pub fn positions(&self) -> Range<usize> {
        self.context_len - self.rows.len()..self.context_len
    }

    /// The length of each table.
    pub fn num_blocks(&self) -> usize {
        self.context_len.div_ceil(BLOCK_SIZE)
    }

    /// Where the key and the value of a position lie: `block * BLOCK_SIZE + offset`.
    pub fn slot(&self, cache_group: usize, position: usize) -> usize {
        self.tables[cache_group][position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE
    }
}

/// Sequences' tokens, laid end to end. The fields agree by construction, which the kernels rely on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sequences {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// What RoPE turns each row by. In text all three are its position, and none is past its context.
    pub coordinates: Vec<Coordinates>,
    /// The position after the last key that each row sees, in a layer that [sees ahead](Attention::sees_ahead). They never
    /// fall within a span, or pass its context.
    pub reaches: Vec<u32>,
    /// All have the same number of tables.
    pub spans: Vec<Span>,
    /// The rows whose logits are wanted, ascending. There may be none.
    pub logit_rows: Vec<u32>,
    /// Pairs of a row and the draw that gives its token. Until that is filled in, the token is 0.
    pub drawn: Vec<[u32; 2]>,
    pub forbids_graph: bool,
}

impl Sequences {
    /// As [`Batch::push`](crate::Batch::push).
    pub fn push(&mut self, tokens: &[u32], position: usize, tables: &[impl AsRef<[u32]>], num_logits: usize) {
        assert!(!tokens.is_empty() && num_logits <= tokens.len());
        assert!(
            !tables.is_empty() && self.spans.iter().take(1).all(|span| span.tables.len() == tables.len())
        );
        let context_len = position + tokens.len();
        let used = |table: &[u32]| table[..context_len.div_ceil(BLOCK_SIZE)].to_vec();
        let tables: Vec<_> = tables.iter().map(|table| used(table.as_ref())).collect();
        assert!(tables.iter().all(|table| !table[position / BLOCK_SIZE..].contains(&NO_BLOCK)));

        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend(position as u32..context_len as u32);
        self.coordinates.extend((position as u32..context_len as u32).map(|position| [position; 3]));
        self.reaches.extend(position as u32 + 1..=context_len as u32);
        self.logit_rows.extend((rows.end - num_logits) as u32..rows.end as u32);
        self.spans.push(Span { rows, context_len, tables, state: None, sees_ahead: false });
    }

    /// As [`Batch::place`](crate::Batch::place).
    pub fn place(&mut self, coordinates: impl Fn(usize) -> Coordinates) {
        let span = self.spans.last().expect("a sequence comes before its coordinates");
        for (row, position) in span.rows.clone().zip(span.positions()) {
            self.coordinates[row] = coordinates(position);
            assert!(self.coordinates[row].iter().all(|&along| (along as usize) < span.context_len));
        }
    }

    /// As [`Batch::see_together`](crate::Batch::see_together).
    pub fn see_together(&mut self, positions: Range<usize>) {
        let rows = self.last_rows_at(positions.clone());
        self.reaches[rows].iter_mut().for_each(|reach| *reach = (positions.end as u32).max(*reach));
        self.spans.last_mut().expect("it has rows").sees_ahead = true;
    }

    /// The rows of the last sequence that has these positions.
    pub fn last_rows_at(&self, positions: Range<usize>) -> Range<usize> {
        let span = self.spans.last().expect("a sequence comes first");
        assert!(span.positions().start <= positions.start && positions.end <= span.context_len);
        let first_row = span.rows.start + positions.start - span.positions().start;
        first_row..first_row + positions.len()
    }

    /// The positions whose keys a row sees in such a layer.
    pub fn visible(&self, row: usize, attention: Attention) -> Range<usize> {
        let position = self.positions[row] as usize;
        attention.first_key(position)..if attention.sees_ahead {
            self.reaches[row] as usize
        } else {
            position + 1
        }
    }

    /// As [`Batch::give_state`](crate::Batch::give_state).
    pub fn give_state(&mut self, state: StateStep) {
        let (span, earlier) = self.spans.split_last_mut().expect("a sequence comes before its state");
        let (StateStep { slot, num_settled, settles }, Range { start, end }) = (state, span.positions());
        assert!(
            num_settled.is_multiple_of(BLOCK_SIZE)
                && settles.is_multiple_of(BLOCK_SIZE)
                && num_settled <= settles
        );
        assert!((num_settled..=num_settled + MAX_UNSETTLED).contains(&start));
        assert!((settles..=settles + MAX_UNSETTLED).contains(&end));
        assert!(earlier.iter().filter_map(|other| other.state).all(|other| other.slot != slot));
        span.state = Some(state);
    }

    /// Each span with its state, if every one has a slot below `num_slots`.
    pub fn states(&self, num_slots: usize) -> Result<Vec<(&Span, StateStep)>> {
        let mut states = Vec::new();
        for span in &self.spans {
            match span.state {
                Some(state) if (state.slot as usize) < num_slots => states.push((span, state)),
                _ => bail!("each sequence needs a state in one of the {num_slots} slots"),
            }
        }
        Ok(states)
    }

    pub fn num_rows(&self) -> usize {
        self.tokens.len()
    }

    /// The [slot](Span::slot) of each row.
    pub fn slots(&self, cache_group: usize) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(move |span| span.positions().map(move |at| span.slot(cache_group, at)))
    }

    pub fn check_tokens(&self, num_tokens: usize) -> Result<()> {
        match self.tokens.iter().find(|&&token| token as usize >= num_tokens) {
            Some(token) => bail!("token {token} lies outside the vocabulary of {num_tokens}"),
            None => Ok(()),
        }
    }

    /// Whether every block that such a layer reads or writes exists.
    pub fn check_cache(&self, attention: Attention, num_positions: usize, num_blocks: usize) -> Result<()> {
        for span in &self.spans {
            let first_block = attention.first_key(span.positions().start) / BLOCK_SIZE;
            let exist = |table: &Vec<u32>| table[first_block..].iter().all(|&id| (id as usize) < num_blocks);
            if span.context_len > num_positions || !span.tables.get(attention.cache_group).is_some_and(exist)
            {
                bail!("a sequence lies outside the {num_positions} positions or the {num_blocks} blocks");
            }
        }
        Ok(())
    }
}
