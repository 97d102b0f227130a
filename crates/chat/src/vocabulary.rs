//! The tokenizer: text to tokens, and each token's bytes.

use std::path::Path;

use llguidance::toktrie::TokTrie;
use serde_json::Value;
use tokenizers::{AddedToken, Model, OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

use crate::files::{ModelFiles, read_text};
use crate::{LoadError, TokenId};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Text,
    /// Never part of a reply's text.
    Special,
    /// Special in a prompt, but read as its text in a reply, where it opens or closes reasoning or a call.
    Markup,
}

pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    bytes: Vec<Vec<u8>>,
    kinds: Vec<Kind>,
    stop_tokens: Vec<TokenId>,
    /// Whether encoding puts a space before the text, as SentencePiece does.
    adds_space: bool,
}

impl Vocabulary {
    pub fn load(path: &Path, files: &ModelFiles) -> Result<Self, LoadError> {
        let missing = "no such file; transformers writes it with `tokenizer.save_pretrained(FOLDER)`";
        let text = read_text(path)?.ok_or_else(|| LoadError::file(path, missing))?;
        Self::parse(&text, files).map_err(|error| LoadError::file(path, error))
    }

    fn parse(text: &str, files: &ModelFiles) -> tokenizers::Result<Self> {
        let mut bytes = llguidance::token_bytes_from_tokenizer_json(&serde_json::from_str::<Value>(text)?)?;
        let mut tokenizer: Tokenizer = text.parse()?;
        // A tokenizer saved after fine-tuning often keeps the training run's length.
        tokenizer.with_truncation(None)?.with_padding(None);

        let mut kinds = vec![Kind::Text; bytes.len()];
        for (bytes, kind) in bytes.iter_mut().zip(&mut kinds) {
            if bytes.len() > 1 && bytes[0] == TokTrie::SPECIAL_TOKEN_MARKER {
                bytes.remove(0);
                *kind = Kind::Special;
            }
        }
        for text in &files.special_tokens {
            let Some(id) = tokenizer.token_to_id(text) else { continue };
            if let Some(kind) = kinds.get_mut(id as usize) {
                *kind = Kind::Special;
            }
            if !tokenizer.get_added_vocabulary().get_vocab().contains_key(text) {
                tokenizer.add_special_tokens([AddedToken::from(text.clone(), true)])?;
            }
        }

        let eos_token =
            files.named_tokens.get("eos_token").and_then(|text| tokenizer.token_to_id(text.as_str()?));
        let mut vocabulary = Self { tokenizer, bytes, kinds, stop_tokens: Vec::new(), adds_space: false };
        for &id in files.eos_ids.iter().chain(&eos_token) {
            vocabulary.add_stop_token(id);
        }
        let letter = vocabulary.encode("a", false)?;
        vocabulary.adds_space = letter.first().is_some_and(|&id| vocabulary.bytes(id).starts_with(b" "));
        Ok(vocabulary)
    }

    pub fn add_stop_token(&mut self, id: TokenId) {
        if (id as usize) < self.len() && !self.stop_tokens.contains(&id) {
            self.stop_tokens.push(id);
            self.kinds[id as usize] = Kind::Special;
        }
    }

    /// Lets a reply hold, as their text, the special tokens that `markup` is written with.
    pub fn add_markup(&mut self, markup: &str) {
        for (id, kind) in self.kinds.iter_mut().enumerate().filter(|(_, kind)| **kind == Kind::Special) {
            let is_used = str::from_utf8(&self.bytes[id]).is_ok_and(|text| markup.contains(text));
            if is_used && !self.stop_tokens.contains(&(id as TokenId)) {
                *kind = Kind::Markup;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn stop_tokens(&self) -> &[TokenId] {
        &self.stop_tokens
    }

    pub fn adds_space(&self) -> bool {
        self.adds_space
    }

    pub fn bytes(&self, id: TokenId) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], Vec::as_slice)
    }

    pub fn is_special(&self, id: TokenId) -> bool {
        self.kinds.get(id as usize).is_some_and(|&kind| kind != Kind::Text)
    }

    /// What a token adds to a chat reply.
    pub fn reply_bytes(&self, id: TokenId) -> &[u8] {
        if self.kinds.get(id as usize) == Some(&Kind::Special) { &[] } else { self.bytes(id) }
    }

    /// The tokens that are matched whole, before the text is split into words. Not all are special.
    pub fn added_tokens(&self) -> impl Iterator<Item = (&str, TokenId)> {
        self.tokenizer.get_added_vocabulary().get_vocab().iter().map(|(text, &id)| (text.as_str(), id))
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<TokenId>> {
        let encoding = self.tokenizer.encode_fast(text, add_special_tokens)?;
        let mut ids = encoding.get_ids().to_vec();
        if encoding.get_special_tokens_mask().starts_with(&[1, 0]) && ids[0] == ids[1] {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// Like `encode` without added tokens, but maps each character with `restore` once the special tokens are found.
    pub fn encode_restoring(
        &self,
        text: &str,
        restore: impl Fn(char) -> char,
    ) -> tokenizers::Result<Vec<TokenId>> {
        let tokenizer = &self.tokenizer;
        let mut pieces =
            tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        pieces.normalize(|piece| {
            if piece.get().chars().any(|c| restore(c) != c) {
                piece.map(&restore);
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        tokenizer.get_model().tokenize_in_pretokenized(&mut pieces, None)?;
        let splits = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(splits
            .into_iter()
            .flat_map(|(_, _, tokens)| tokens.iter().flatten())
            .map(|token| token.id)
            .collect())
    }

    pub fn decode(&self, ids: &[TokenId]) -> tokenizers::Result<String> {
        self.tokenizer.decode(ids, false)
    }
}
