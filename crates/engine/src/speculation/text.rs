//! Tokens, indexed so that earlier places where a text's ending occurs are found in constant time.

use crate::TokenId;

/// The lengths of the runs that are indexed, longest first.
const ORDERS: [usize; 3] = [4, 2, 1];
/// How many places in a chain are tried, newest first.
const MAX_TRIES: usize = 24;
/// A longer match predicts no better.
const MAX_MATCHED: usize = 16;

/// An earlier place where a text's ending occurs.
pub struct Match<'a> {
    pub num_matched: usize,
    /// What came next there. It is not empty.
    pub sequel: &'a [TokenId],
}

/// Hash chains, as in LZ77. A place is the count of tokens before it, so 0 ends a chain.
pub struct Text {
    tokens: Vec<TokenId>,
    /// For each order, the newest place that follows a run with a given hash.
    newest: Vec<[u32; ORDERS.len()]>,
    /// For each place and order, the place before it in its chain.
    older: Vec<[u32; ORDERS.len()]>,
}

impl Text {
    /// It stays correct past `capacity` tokens, but finds fewer of the older matches.
    pub fn with_capacity(capacity: usize) -> Self {
        let newest = vec![[0; ORDERS.len()]; capacity.next_power_of_two()];
        Self { tokens: Vec::new(), newest, older: Vec::new() }
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    pub fn extend(&mut self, tokens: &[TokenId]) {
        for &token in tokens {
            let mut older = [0; ORDERS.len()];
            for (index, order) in ORDERS.into_iter().enumerate() {
                if let Some(bucket) = self.bucket(&self.tokens, order) {
                    older[index] =
                        std::mem::replace(&mut self.newest[bucket][index], self.tokens.len() as u32);
                }
            }
            self.older.push(older);
            self.tokens.push(token);
        }
    }

    /// Recent places that follow the end of `text`, by the longest indexed run that has any. Newest first.
    pub fn matches(&self, text: &[TokenId]) -> Vec<Match<'_>> {
        let by_order = ORDERS.into_iter().enumerate().map(|(index, order)| {
            let first = self.bucket(text, order).map_or(0, |bucket| self.newest[bucket][index]);
            let places =
                std::iter::successors(Some(first), |&place| Some(self.older.get(place as usize)?[index]));
            let matches = places.take_while(|&place| place > 0).take(MAX_TRIES).map(|place| {
                let (before, sequel) = self.tokens.split_at(place as usize);
                let pairs = before.iter().rev().zip(text.iter().rev()).take(MAX_MATCHED);
                Match { num_matched: pairs.take_while(|(a, b)| a == b).count(), sequel }
            });
            matches.filter(|found| found.num_matched >= order).collect::<Vec<_>>()
        });
        by_order.into_iter().find(|matches| !matches.is_empty()).unwrap_or_default()
    }

    /// The chain for the last `order` tokens of `text`, if it has that many.
    fn bucket(&self, text: &[TokenId], order: usize) -> Option<usize> {
        let run = &text[text.len().checked_sub(order)?..];
        let hash = run.iter().fold(0_u64, |hash, &token| {
            (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        Some((hash >> 32) as usize & (self.newest.len() - 1))
    }
}
