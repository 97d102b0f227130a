//! One step: schedule, execute, update.
//!
//! Tokens are drawn in rounds. A sequence whose token is the one that its draft foresaw draws again from the next row,
//! so every draw knows all the tokens before it, exactly as if each had a step of its own.
//!
//! When steps overlap, a step's tokens are read only after the next step has been launched, which takes them from
//! the device. Stop checks, events and masks are then computed while the device works.

use std::{collections::HashMap, ops::Range, time::Duration};

use candle_core::Result;
use pavio_kernels::{Array, Batch, MAX_TOP_LOGPROBS, Query, Sampled, Scored};

use super::{Trail, Worker};
use crate::{Member, TokenId, generation::Generation, image, scheduler::SequenceId, speculation::MIN_CHANCE};

/// The most tokens that a sequence gains between two steps, so that a long forced text stalls no one.
const MAX_NEW_TOKENS: usize = 32;

/// About what overlapping saves of a step's time. Steps do not overlap while drafts promise more.
const OVERLAP_GAIN: f32 = 0.05;

/// After a step in which every sequence's mask was late, the next would only take the processor from those masks.
const PAUSE_FOR_MASKS: Duration = Duration::from_millis(10);

/// A sequence's rows of a step's logits that predict new tokens.
pub struct Prediction {
    id: SequenceId,
    /// The position of the first new token, and the row that predicts it.
    position: usize,
    first_row: usize,
    draft: Vec<TokenId>,
    /// The new tokens so far.
    tokens: Vec<TokenId>,
    /// Which query of the last draws has its logprobs.
    query: Option<usize>,
}

impl Prediction {
    /// The row that predicts the next token. There is none once the tokens have left the draft.
    fn next_row(&self) -> Option<usize> {
        self.draft.starts_with(&self.tokens).then_some(self.first_row + self.tokens.len())
    }
}

/// Rows that predict tokens of a prompt.
struct PromptRows {
    id: SequenceId,
    first_row: usize,
    predicted: Range<usize>,
}

/// A sequence's part of a step's rows.
struct Rows {
    id: SequenceId,
    rows: Range<usize>,
    logit_rows: Range<usize>,
}

#[derive(Default)]
struct Step {
    batch: Batch,
    members: Vec<Rows>,
    prompt_rows: Vec<PromptRows>,
    predictions: Vec<Prediction>,
}

impl Worker {
    pub(super) fn step(&mut self) -> Result<()> {
        let Some(Step { batch, members, prompt_rows, mut predictions }) = self.schedule()? else {
            return self.read_unread();
        };
        self.publish();
        self.update_caches()?;
        let logits = self.execute(&batch, members)?;
        self.read_unread()?;
        let Some(logits) = logits else { return Ok(()) };

        self.score_prompts(&logits, prompt_rows)?;
        // The tokens that were just read may have ended a sequence, or forced it past this step's row.
        predictions
            .retain(|it| self.generations.get(&it.id).is_some_and(|own| own.position() == it.position));
        let overlaps = self.should_overlap(&predictions);
        while self.draw(&logits, &mut predictions)? {
            if overlaps {
                predictions.iter().for_each(|prediction| self.scheduler.anticipate(prediction.id));
                self.unread = predictions;
                break;
            }
            predictions = self.read(predictions)?;
        }
        Ok(())
    }

    fn execute(&mut self, batch: &Batch, members: Vec<Rows>) -> Result<Option<Array>> {
        if self.model.draft_head().is_some() {
            self.trails =
                members.iter().map(|it| Trail::of(self.scheduler.sequence(it.id), it.rows.start)).collect();
        }
        let member = |Rows { id, rows, logit_rows }| {
            let (sequence, request) = (self.scheduler.sequence(id), self.generations[&id].request());
            Member {
                adapter: request.adapter.as_deref(),
                rows,
                logit_rows,
                tokens: &sequence.tokens,
                num_prompt_tokens: request.prompt.len(),
                draft: &sequence.draft,
                end: sequence.positions.end + sequence.draft.len(),
            }
        };
        let members: Vec<_> = members.into_iter().map(member).collect();
        self.runner.run(batch, &mut |batch| self.model.forward(batch, &members))
    }

    fn score_prompts(&mut self, logits: &Array, prompts: Vec<PromptRows>) -> Result<()> {
        let (mut ids, mut queries) = (Vec::new(), Vec::new());
        for PromptRows { id, first_row, predicted } in prompts {
            let generation = &self.generations[&id];
            for (row, &token) in (first_row..).zip(&generation.request().prompt[predicted]) {
                ids.push(id);
                queries.push(query(generation, row, Scored::Token(token)));
            }
        }
        if !queries.is_empty() {
            self.runner.sample(logits, 0, &[], &queries)?;
            for (id, logprobs) in ids.into_iter().zip(self.runner.sampled()?.logprobs) {
                generation(&mut self.generations, id).push_prompt_logprobs(logprobs);
            }
        }
        Ok(())
    }

    fn schedule(&mut self) -> Result<Option<Step>> {
        let mut sequences = self.scheduler.schedule(|id| {
            let mut guesses = generation(&mut self.generations, id).guesses(&self.history);
            guesses.retain(|guess| guess.chance >= MIN_CHANCE);
            guesses
        });
        if sequences.is_empty() {
            return Ok(None);
        }
        // One product then serves all of an adapter's rows.
        sequences.sort_by_cached_key(|sequence| self.generations[&sequence.id].request().adapter_hash());
        self.stats.num_steps += 1;
        let draws: HashMap<_, _> = self.unread.iter().enumerate().map(|(index, it)| (it.id, index)).collect();
        let (mut step, mut num_rows) = (Step::default(), 0);
        for sequence in sequences {
            let (id, Range { start, end }) = (sequence.id, sequence.positions.clone());
            let generation = generation(&mut self.generations, id);
            if generation.scheduled(start) && generation.is_first_choice() {
                self.stats.num_prompt_tokens += generation.request().prompt.len() as u64;
                self.stats.num_cached_tokens += start as u64;
            }
            self.stats.num_draft_tokens += sequence.draft.len() as u64;

            let (first_row, num_logits) = (step.batch.num_logit_rows(), sequence.num_logits());
            if sequence.has_stand_in {
                step.batch.push_drawn(draws[&id], start, sequence.blocks.by_group());
            } else {
                let tokens = [&sequence.tokens[start..end], &sequence.draft].concat();
                step.batch.push(&tokens, start, sequence.blocks.by_group(), num_logits);
            }
            image::join(&sequence.images, start..end, &mut step.batch)?;
            if let Some(state) = sequence.state_step() {
                step.batch.give_state(state);
            }
            let rows = num_rows..num_rows + (end - start) + sequence.draft.len();
            num_rows = rows.end;
            step.members.push(Rows { id, rows, logit_rows: first_row..first_row + num_logits });
            if let Some(adapter) = &generation.request().adapter {
                adapter.join(&mut step.batch);
            }
            let num_known = num_logits - sequence.draft.len() - usize::from(sequence.reaches_end());
            if num_known > 0 {
                step.prompt_rows.push(PromptRows {
                    id,
                    first_row,
                    predicted: start + 1..start + 1 + num_known,
                });
            }
            if sequence.reaches_end() {
                let (first_row, draft) = (first_row + num_known, sequence.draft.clone());
                step.predictions.push(Prediction {
                    id,
                    position: end,
                    first_row,
                    draft,
                    tokens: Vec::new(),
                    query: None,
                });
            }
        }
        Ok(Some(step))
    }

    /// The next step replaces the logits, so nothing may need them after the first round. It can hold no draft
    /// either, and would be wasted on a sequence that is sure to end.
    fn should_overlap(&mut self, predictions: &[Prediction]) -> bool {
        if !self.pace.overlaps {
            return false;
        }
        let (mut is_possible, mut num_promised) = (true, 0.0);
        for prediction in predictions {
            let generation = generation(&mut self.generations, prediction.id);
            is_possible &= prediction.draft.is_empty() && generation.room() > 1;
            // The first guess is at the token that is about to be drawn.
            num_promised += generation.guesses(&self.history).iter().skip(1).map(|it| it.chance).sum::<f32>();
        }
        is_possible && num_promised < OVERLAP_GAIN * predictions.len() as f32
    }

    /// Queues a draw for each prediction whose constraint does not fail, and says whether there is any.
    fn draw(&mut self, logits: &Array, predictions: &mut Vec<Prediction>) -> Result<bool> {
        // A GPU is still computing the logits while the constraints compute their first masks here.
        let sizes = predictions.iter().map(|it| self.generations[&it.id].request().num_tokens);
        let (num_tokens, mut draws) = (sizes.max().unwrap_or(0), Vec::new());
        let mut num_repeated = 0;
        predictions.retain(|prediction| {
            let generation = generation(&mut self.generations, prediction.id);
            if !generation.is_ready() {
                self.settle(prediction);
                if prediction.tokens.is_empty() {
                    self.scheduler.repeat_last_token(prediction.id);
                    num_repeated += 1;
                }
                return false;
            }
            let row = prediction.next_row().expect("it is on its draft");
            let Some(draw) = generation.next_draw(row, num_tokens) else {
                self.settle(prediction);
                self.end(prediction.id);
                return false;
            };
            draws.push(draw);
            true
        });
        let mut queries = Vec::new();
        for (index, (prediction, draw)) in predictions.iter_mut().zip(&draws).enumerate() {
            let generation = &self.generations[&prediction.id];
            prediction.query = generation.request().logprobs.map(|_| queries.len());
            queries.extend(prediction.query.map(|_| query(generation, draw.row, Scored::Drawn(index))));
        }
        if !draws.is_empty() {
            self.runner.sample(logits, num_tokens, &draws, &queries)?;
        } else if num_repeated > 0 && num_repeated == self.scheduler.running().len() {
            std::thread::sleep(PAUSE_FOR_MASKS);
        }
        Ok(!draws.is_empty())
    }

    fn read_unread(&mut self) -> Result<()> {
        let unread = std::mem::take(&mut self.unread);
        if !unread.is_empty() {
            self.read(unread)?;
        }
        Ok(())
    }

    /// Waits for the queued draws and accepts their tokens. It gives back the predictions that have another row to
    /// draw from.
    fn read(&mut self, predictions: Vec<Prediction>) -> Result<Vec<Prediction>> {
        let (mut open, Sampled { tokens, logprobs }) = (Vec::new(), self.runner.sampled()?);
        for (mut prediction, token) in predictions.into_iter().zip(tokens) {
            // Its caller may have left since an overlapped draw.
            let Some(generation) = self.generations.get_mut(&prediction.id) else { continue };
            let token = token.filter(|_| generation.room() > 0);
            let logprobs = prediction.query.map(|index| logprobs[index].clone());
            let mut goes_on = generation.accept(token, logprobs);
            prediction.tokens.extend(token);
            while goes_on
                && prediction.tokens.len() < MAX_NEW_TOKENS
                && let Some(token) = generation.free_token()
            {
                goes_on = generation.accept(Some(token), None);
                prediction.tokens.push(token);
                self.stats.num_forced_tokens += 1;
            }
            if goes_on && prediction.next_row().is_some() {
                open.push(prediction);
            } else {
                self.settle(&prediction);
                if !goes_on {
                    self.end(prediction.id);
                }
            }
        }
        Ok(open)
    }

    fn settle(&mut self, Prediction { id, draft, tokens, .. }: &Prediction) {
        self.stats.num_generated_tokens += tokens.len() as u64;
        let num_foreseen = draft.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.stats.num_accepted_draft_tokens += num_foreseen as u64;
        if let Some(trail) = self.trails.iter_mut().find(|trail| trail.id == *id) {
            trail.extend(tokens, num_foreseen);
        }
        if !tokens.is_empty() {
            self.scheduler.extend(*id, tokens);
        }
    }
}

fn query(generation: &Generation, row: usize, scored: Scored) -> Query {
    let request = generation.request();
    Query {
        row,
        scored,
        num_top: request.logprobs.unwrap_or(0).min(MAX_TOP_LOGPROBS),
        num_tokens: request.num_tokens,
    }
}

fn generation(generations: &mut HashMap<SequenceId, Generation>, id: SequenceId) -> &mut Generation {
    generations.get_mut(&id).expect("a sequence and its generation come and go together")
}
