//! The tokenizer: text to tokens, and each token's bytes.

use llguidance::toktrie::TokTrie;
use serde_json::Value;
use tokenizers::{AddedToken, Model, OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

use crate::TokenId;
use crate::files::ModelFiles;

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
    /// The stop token that the template writes after a reply.
    turn_end: Option<TokenId>,
    /// The token that follows a reply in a prompt.
    turn_boundary: Option<TokenId>,
    /// Whether encoding puts a space before the text, as SentencePiece does.
    adds_space: bool,
}

impl Vocabulary {
    /// From the contents of a `tokenizer.json`.
    pub fn new(json: Value, files: &ModelFiles) -> tokenizers::Result<Self> {
        let mut bytes = llguidance::token_bytes_from_tokenizer_json(&json)?;
        for bytes in
            bytes.iter_mut().filter(|bytes| bytes.len() > 1 && bytes[0] == TokTrie::SPECIAL_TOKEN_MARKER)
        {
            bytes.remove(0);
        }
        let text = json.to_string();
        drop(json);
        let mut tokenizer: Tokenizer = text.parse()?;
        // A tokenizer saved after fine-tuning often keeps the training run's length.
        tokenizer.with_truncation(None)?.with_padding(None);
        // The model's cache would keep users' words in each thread, where no erasure reaches them.
        let mut model = tokenizer.get_model().clone();
        model.resize_cache(0);
        tokenizer.with_model(model);
        Self::with_files(tokenizer, bytes, files)
    }

    /// The same tokenizer under an adapter's files.
    pub fn adapted(&self, files: &ModelFiles) -> tokenizers::Result<Self> {
        Self::with_files(self.tokenizer.clone(), self.bytes.clone(), files)
    }

    fn with_files(
        mut tokenizer: Tokenizer,
        mut bytes: Vec<Vec<u8>>,
        files: &ModelFiles,
    ) -> tokenizers::Result<Self> {
        let listed = files.added_tokens.range(bytes.len() as TokenId..).zip(bytes.len() as TokenId..);
        let appended =
            listed.take_while(|((id, _), next_id)| *id == next_id).map(|((_, token), _)| token.clone());
        tokenizer.add_tokens(appended)?;
        let is_missing = |text: &&String| {
            tokenizer.token_to_id(text).is_some()
                && !tokenizer.get_added_vocabulary().get_vocab().contains_key(*text)
        };
        let special: Vec<_> =
            files.special_tokens.iter().filter(is_missing).map(|text| AddedToken::from(text, true)).collect();
        tokenizer.add_special_tokens(special)?;

        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        bytes.resize(added.keys().map(|&id| id as usize + 1).fold(bytes.len(), usize::max), Vec::new());
        let mut kinds = vec![Kind::Text; bytes.len()];
        // Gemma's runs of spaces are added tokens, and are spelt like its other pieces.
        let spells_spaces = serde_json::to_string(&tokenizer.get_decoder())?.contains('▁');
        for (&id, AddedToken { content, special, .. }) in added {
            let is_special = *special || files.special_tokens.contains(content);
            kinds[id as usize] = if is_special { Kind::Special } else { Kind::Text };
            bytes[id as usize] =
                if spells_spaces && !is_special { content.replace('▁', " ") } else { content.clone() }.into();
        }

        let mut vocabulary = Self {
            tokenizer,
            bytes,
            kinds,
            stop_tokens: Vec::new(),
            turn_end: None,
            turn_boundary: None,
            adds_space: false,
        };
        let eos_token = files.named_tokens.get("eos_token").and_then(|text| vocabulary.id(text.as_str()?));
        for id in files.eos_ids.iter().map(|&(id, _)| id).chain(eos_token) {
            vocabulary.add_stop_token(id);
        }
        let letter = vocabulary.encode("a", false)?;
        vocabulary.adds_space = letter.first().is_some_and(|&id| vocabulary.bytes(id).starts_with(b" "));
        Ok(vocabulary)
    }

    /// Describes each token that `files` list under another id than the tokenizer gives it.
    pub fn misplaced(&self, files: &ModelFiles) -> impl Iterator<Item = String> {
        let is_placed = |id: TokenId, text: &str| {
            self.id(text) == Some(id) || self.bytes(id) == text.replace('▁', " ").as_bytes()
        };
        files.added_tokens.iter().filter(move |(id, token)| !is_placed(**id, &token.content)).map(|(id, token)| {
            format!(
                "the configuration lists `{}` as token {id}, but the tokenizer does not; save both again with \
                 tokenizer.save_pretrained(FOLDER)",
                token.content
            )
        })
    }

    /// An ordinary token that means other text in `other`, or that `other` lacks. Added tokens may be renamed.
    pub fn first_difference(&self, other: &Self) -> Option<TokenId> {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let other_added = other.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        (0..self.len() as TokenId).find(|id| {
            let is_ordinary =
                !self.bytes(*id).is_empty() && !added.contains_key(id) && !other_added.contains_key(id);
            is_ordinary && self.bytes(*id) != other.bytes(*id)
        })
    }

    /// Whether the two read and write all text alike.
    pub fn is_same(&self, other: &Self) -> bool {
        let has_stops_of = |a: &Self, b: &Self| b.stop_tokens.iter().all(|id| a.stop_tokens.contains(id));
        self.kinds == other.kinds
            && has_stops_of(self, other)
            && has_stops_of(other, self)
            && self
                .tokenizer
                .to_string(false)
                .is_ok_and(|text| other.tokenizer.to_string(false).is_ok_and(|t| t == text))
    }

    pub fn set_turn_end(&mut self, id: TokenId) {
        self.add_stop_token(id);
        self.turn_end = Some(id);
    }

    pub fn set_turn_boundary(&mut self, id: TokenId) {
        self.turn_boundary = Some(id);
    }

    /// The likeliest of the stop tokens.
    pub fn turn_end(&self) -> Option<TokenId> {
        self.turn_end.or(self.stop_tokens.first().copied())
    }

    /// The text of the token that ends a turn, if cutting a prompt just before it changes no token.
    pub fn turn_boundary(&self) -> Option<&str> {
        let token =
            self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&self.turn_boundary?)?;
        let depends_on_context = token.lstrip
            || token.single_word
            || (token.normalized && self.tokenizer.get_normalizer().is_some());
        let is_inside_another =
            self.added_tokens().filter(|(text, _)| text.contains(&token.content)).count() > 1;
        (!depends_on_context && !is_inside_another).then_some(&token.content)
    }

    pub fn make_special(&mut self, id: TokenId) {
        self.kinds[id as usize] = Kind::Special;
    }

    pub fn id(&self, text: &str) -> Option<TokenId> {
        self.tokenizer.token_to_id(text)
    }

    pub fn add_stop_token(&mut self, id: TokenId) {
        if (id as usize) < self.len() && !self.stop_tokens.contains(&id) {
            self.stop_tokens.push(id);
            self.make_special(id);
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

    /// Encodes text that continues other text, and so gets no space before it.
    pub fn encode_continuation(&self, text: &str) -> tokenizers::Result<Vec<TokenId>> {
        if !self.adds_space {
            return self.encode(text, false);
        }
        // No merge joins a control character to what follows it.
        const LEAD: &str = "\u{2}";
        let mut ids = self.encode(&[LEAD, text].concat(), false)?;
        let lead = ids.iter().position(|&id| self.bytes(id).ends_with(LEAD.as_bytes()));
        ids.drain(..lead.map_or(0, |at| at + 1));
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
