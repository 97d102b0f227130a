//! Guesses that need no draft head: what followed the same tokens earlier will probably follow again.
//!
//! A guess never changes an output, since it only counts if it is the token that is drawn. Each guess is scored
//! against that token whether or not a step checked it, so backing off and recovering cost no rows.

mod history;
mod text;

use std::collections::VecDeque;

pub use self::history::History;
use self::{
    history::END,
    text::{Match, Text},
};
use crate::{TokenId, block_hash::BlockHash};

const MAX_GUESSES: usize = 15;

/// A less likely guess is not worth a row even on an idle device.
pub const MIN_CHANCE: f32 = 0.2;

/// How often a guess is expected to be right before a choice has shown otherwise: by whether the matches agree on
/// it, and by the tokens matched (1, 2, 3, 4 to 7, more).
const PRIOR_RATES: [[f32; 5]; 2] = [[0.15, 0.25, 0.35, 0.45, 0.55], [0.22, 0.4, 0.55, 0.75, 0.9]];

/// The weight of the latest guess in its rate.
const LEARNING_RATE: f32 = 0.15;

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: TokenId,
    /// That it and all the guesses before it are right.
    pub chance: f32,
}

/// Guesses for one choice.
pub struct Drafter {
    root: BlockHash,
    /// The prompt and the output.
    text: Text,
    num_prompt_tokens: usize,
    rates: [[f32; 5]; 2],
    /// The guesses that no token has yet settled, each with its place in `rates`.
    open: VecDeque<(Guess, (usize, usize))>,
    /// The length of the text that they were made for.
    guessed_at: usize,
}

impl Drafter {
    pub fn new(root: BlockHash, prompt: &[TokenId]) -> Self {
        let mut text = Text::with_capacity(prompt.len() + 1024);
        text.extend(prompt);
        let num_prompt_tokens = prompt.len();
        Self { root, text, num_prompt_tokens, rates: PRIOR_RATES, open: VecDeque::new(), guessed_at: 0 }
    }

    /// What may come next. The last may be below [`MIN_CHANCE`], and so may the first two.
    pub fn guesses(&mut self, history: &History) -> impl Iterator<Item = Guess> + use<'_> {
        if self.guessed_at != self.text.tokens().len() {
            self.guess(history);
        }
        self.open.iter().map(|open| open.0)
    }

    fn guess(&mut self, history: &History) {
        let tokens = self.text.tokens();
        self.guessed_at = tokens.len();
        self.open.clear();
        let texts = [Some(&self.text), history.of(self.root)];
        let mut matches: Vec<_> = texts.into_iter().flatten().flat_map(|text| text.matches(tokens)).collect();
        let mut chance = 1.0;
        while self.open.len() < MAX_GUESSES && (chance >= MIN_CHANCE || self.open.len() < 2) {
            matches.retain(|found| found.sequel.first().is_some_and(|&token| token != END));
            let Some((token, is_agreed)) = vote(&matches) else { break };
            matches.retain(|found| found.sequel[0] == token);
            let length = match matches.iter().map(|found| found.num_matched).max().unwrap_or(1) {
                short @ ..=3 => short - 1,
                4..=7 => 3,
                _ => 4,
            };
            chance *= self.rates[usize::from(is_agreed)][length];
            self.open.push_back((Guess { token, chance }, (usize::from(is_agreed), length)));
            for found in &mut matches {
                (found.num_matched, found.sequel) = (found.num_matched + 1, &found.sequel[1..]);
            }
        }
    }

    /// Records the output's next token. A forced one says nothing about how good the guesses are.
    pub fn push(&mut self, token: TokenId, was_forced: bool) {
        self.text.extend(&[token]);
        let Some((guess, (agreement, length))) = self.open.pop_front() else { return };
        if !was_forced {
            let rate = &mut self.rates[agreement][length];
            *rate += LEARNING_RATE * (f32::from(guess.token == token) - *rate);
        }
        if guess.token != token {
            self.open.clear();
        }
    }

    /// Offers the finished output to the scope's later requests.
    pub fn add_to(&self, history: &mut History) {
        history.add(self.root, self.text.tokens(), self.num_prompt_tokens);
    }
}

/// The next token that has most support, long matches counting for more, and whether the matches mostly agree on it.
fn vote(matches: &[Match]) -> Option<(TokenId, bool)> {
    let mut votes = Vec::<(TokenId, usize)>::new();
    for found in matches {
        let (token, weight) = (found.sequel[0], found.num_matched.pow(2));
        match votes.iter_mut().find(|vote| vote.0 == token) {
            Some(vote) => vote.1 += weight,
            None => votes.push((token, weight)),
        }
    }
    // Of equals `max_by_key` takes the last, which reversed is the newest.
    let &(token, support) = votes.iter().rev().max_by_key(|vote| vote.1)?;
    Some((token, 4 * support >= 3 * votes.iter().map(|vote| vote.1).sum::<usize>()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(drafter: &mut Drafter, history: &History) -> Vec<TokenId> {
        drafter.guesses(history).take_while(|it| it.chance >= MIN_CHANCE).map(|it| it.token).collect()
    }

    #[test]
    fn the_longest_match_beats_newer_ones() {
        let prompt = [1, 2, 3, 4, 5, 50, 51, 9, 4, 5, 60, 8, 4, 5, 60, 1, 2, 3, 4, 5];
        let mut drafter = Drafter::new(BlockHash::root(&[]), &prompt);
        assert_eq!(draft(&mut drafter, &History::default())[..3], [50, 51, 9]);
    }

    #[test]
    fn earlier_outputs_serve_only_their_own_root_and_end_where_they_ended() {
        let (mut history, root) = (History::default(), BlockHash::root(b"a"));
        for output in [[70, 71, 72], [70, 71, 72]] {
            let mut earlier = Drafter::new(root, &[9, 1, 2, 3, 4]);
            output.into_iter().for_each(|token| earlier.push(token, false));
            earlier.add_to(&mut history);
        }
        let next = |root| draft(&mut Drafter::new(root, &[8, 1, 2, 3, 4]), &history);
        assert_eq!(next(root), [70, 71, 72]);
        assert!(next(BlockHash::root(b"b")).is_empty() && next(root.adapted([1; 32])).is_empty());
    }

    #[test]
    fn it_backs_off_on_noise_and_recovers_when_the_output_copies() {
        // Few distinct tokens, so that short matches abound and mean nothing.
        let mut state = 1_u64;
        let mut noise = std::iter::repeat_with(|| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 59) as TokenId
        });
        let (prompt, history): (Vec<_>, _) = (noise.by_ref().take(512).collect(), History::default());
        let mut drafter = Drafter::new(BlockHash::root(&[]), &prompt);
        let mut num_drafted = 0;
        for token in noise.take(400) {
            num_drafted += draft(&mut drafter, &history).len();
            drafter.push(token, false);
        }
        assert!(num_drafted < 40, "{num_drafted} rows are wasted on 400 tokens");
        for &token in &prompt[100..110] {
            draft(&mut drafter, &history);
            drafter.push(token, false);
        }
        assert_eq!(draft(&mut drafter, &history)[..8], prompt[110..118]);
    }
}
