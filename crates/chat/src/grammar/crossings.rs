//! The tokens that end a marker and go on past it.

use std::collections::HashMap;

use crate::TokenId;
use crate::vocabulary::Vocabulary;

/// Tokens that finish a marker, by the part of the marker that is already written.
///
/// Text is free until a marker ends, but the token that ends it may go on, as `>[` does after `<tool_call`. Ruling out
/// the few that go on wrongly spares computing a grammar's mask for every token of free text.
pub(crate) struct Crossings(HashMap<String, Vec<TokenId>>);

impl Crossings {
    /// Keeps the tokens for which `keep` holds of the text from the marker's start to the token's end.
    pub fn new(
        markers: &[impl AsRef<str>],
        vocabulary: &Vocabulary,
        mut keep: impl FnMut(&[u8]) -> bool,
    ) -> Self {
        let mut ending_in: HashMap<u8, Vec<TokenId>> = HashMap::new();
        let mut crossings: HashMap<String, Vec<TokenId>> = HashMap::new();
        for marker in markers.iter().map(AsRef::as_ref) {
            let Some(&last) = marker.as_bytes().last() else { continue };
            let candidates = ending_in.entry(last).or_insert_with(|| {
                (0..vocabulary.len() as TokenId)
                    .filter(|&id| vocabulary.reply_bytes(id).contains(&last))
                    .collect()
            });
            for &id in candidates.iter() {
                let bytes = vocabulary.reply_bytes(id);
                for end in (1..=bytes.len()).filter(|&end| bytes[end - 1] == last) {
                    let (head, rest) = bytes.split_at(end);
                    let whole = marker.as_bytes();
                    if (whole.ends_with(head) || head.ends_with(whole)) && keep(&[whole, rest].concat()) {
                        let written = &marker[..marker.len().saturating_sub(end)];
                        crossings.entry(written.to_owned()).or_default().push(id);
                    }
                }
            }
        }
        Self(crossings)
    }

    /// The tokens that finish a marker after `held`.
    pub fn after<'a>(&'a self, held: &'a str) -> impl Iterator<Item = TokenId> + 'a {
        let starts = held.char_indices().map(|(at, _)| at).chain([held.len()]);
        starts.filter_map(|at| self.0.get(&held[at..])).flatten().copied()
    }
}
