//! The vocabulary as llguidance sees it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::TokenId;
use crate::vocabulary::Vocabulary;

struct Environment {
    trie: TokTrie,
    vocabulary: Arc<Vocabulary>,
}

pub(super) fn factory(vocabulary: &Arc<Vocabulary>) -> Result<ParserFactory, String> {
    let stop_tokens = vocabulary.stop_tokens();
    let &eos = stop_tokens.first().ok_or("the model names no end-of-sequence token")?;
    let word = |id| match vocabulary.reply_bytes(id) {
        [] if vocabulary.is_special(id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], vocabulary.bytes(id)].concat(),
        bytes => bytes.to_vec(),
    };
    let size = vocabulary.len() as u32;
    let words: Vec<_> = (0..size).map(word).collect();
    let trie = TokTrie::from(&TokRxInfo::new(size, eos), &words).with_eos_tokens(stop_tokens);
    let environment: TokEnv = Arc::new(Environment { trie, vocabulary: vocabulary.clone() });

    ParserFactory::new_simple(&environment).map_err(|error| error.to_string())
}

impl TokenizerEnv for Environment {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Splits text that the grammar forces as the model is used to seeing it split.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            // The tokenizer may normalize the text, or find a special token in an `enum` value.
            let spells_text = |ids: &Vec<TokenId>| {
                ids.iter().flat_map(|&id| self.vocabulary.reply_bytes(id)).eq(text.as_bytes())
            };
            let usual = self.vocabulary.encode_continuation(text).ok().filter(spells_text);
            usual.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }

    /// Keeps llguidance from looking for forced text, which it would follow for any length. `Matcher` does that.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}
