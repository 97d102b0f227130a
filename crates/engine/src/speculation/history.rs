//! The latest outputs of each scope, under each adapter. They live in memory only.

use super::text::Text;
use crate::{TokenId, block_hash::BlockHash};

const MAX_TOKENS: usize = 1 << 14;
/// With [`MAX_TOKENS`], this bounds the memory at about 30 MB.
const MAX_ROOTS: usize = 64;
/// The end of a prompt is kept with its output, so that a reply's first tokens can be guessed.
const NUM_PROMPT_TOKENS: usize = 4;

/// Follows each output. It is no token, so no match and no draft crosses it.
pub const END: TokenId = TokenId::MAX;

#[derive(Default)]
pub struct History {
    /// The longest unused first.
    texts: Vec<(BlockHash, Text)>,
}

impl History {
    pub(super) fn of(&self, root: BlockHash) -> Option<&Text> {
        self.texts.iter().rev().find(|entry| entry.0 == root).map(|entry| &entry.1)
    }

    pub(super) fn add(&mut self, root: BlockHash, tokens: &[TokenId], num_prompt_tokens: usize) {
        let output = last(&tokens[num_prompt_tokens.saturating_sub(NUM_PROMPT_TOKENS)..], MAX_TOKENS / 4);
        let mut text = match self.texts.iter().position(|entry| entry.0 == root) {
            Some(index) => self.texts.remove(index).1,
            None => Text::with_capacity(MAX_TOKENS),
        };
        if text.tokens().len() + output.len() >= MAX_TOKENS {
            let full = std::mem::replace(&mut text, Text::with_capacity(MAX_TOKENS));
            text.extend(last(full.tokens(), MAX_TOKENS / 2));
        }
        text.extend(output);
        text.extend(&[END]);
        if self.texts.len() == MAX_ROOTS {
            self.texts.remove(0);
        }
        self.texts.push((root, text));
    }
}

fn last(tokens: &[TokenId], most: usize) -> &[TokenId] {
    &tokens[tokens.len().saturating_sub(most)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_latest_within_its_bounds() {
        let (mut history, root) = (History::default(), |index: usize| BlockHash::root(&index.to_le_bytes()));
        (0..=MAX_ROOTS).for_each(|index| history.add(root(index), &[1, 2, 3], 1));
        assert!(history.of(root(0)).is_none() && history.of(root(1)).is_some());

        for start in (0..100_000).step_by(5_000) {
            history.add(root(1), &(start..start + 5_000).collect::<Vec<_>>(), 0);
            assert!(history.of(root(1)).unwrap().tokens().len() <= MAX_TOKENS);
        }
        let text = history.of(root(1)).unwrap();
        assert_eq!(text.matches(&[99_997])[0].sequel, [99_998, 99_999, END]);
        assert!(text.matches(&[1, 2]).is_empty());
    }
}
