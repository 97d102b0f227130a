//! How much a comparison's requests prove. A request that is asked again proves nothing more, and the turns of one
//! conversation tend to go the same way.

use std::collections::{BTreeSet, HashMap};

pub type Digest = [u8; 32];

/// Identifies a request by what it asks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub digest: Digest,
    /// That of the request before it in its conversation.
    pub previous: Option<Digest>,
}

/// The conversation of each request, by the digest of its first turn.
pub struct Conversations(HashMap<Digest, Digest>);

impl Conversations {
    /// Where several requests continue the same one, as after a common greeting, each other one starts its own.
    pub fn of(turns: impl Iterator<Item = Turn>) -> Self {
        let turns = BTreeSet::from_iter(turns);
        let mut starts = BTreeSet::from_iter(turns.iter().map(|turn| turn.digest));
        let links = turns.iter().filter_map(|turn| Some((turn.previous?, turn.digest)));
        let next: HashMap<_, _> = links.filter(|(previous, _)| starts.contains(previous)).collect();
        for continuation in next.values() {
            starts.remove(continuation);
        }
        let members = |start: Digest| {
            std::iter::successors(Some(start), |digest| next.get(digest).copied()).map(move |it| (it, start))
        };
        Self(starts.into_iter().flat_map(members).collect())
    }

    /// The number of independent requests that these are worth, if a conversation's turns all go the same way. That is
    /// Kish's effective sample size, with each conversation weighted by its distinct turns.
    pub fn effective_size(&self, requests: &BTreeSet<Digest>) -> usize {
        let mut lengths = HashMap::<_, usize>::new();
        for digest in requests {
            *lengths.entry(self.0[digest]).or_default() += 1;
        }
        let squares: usize = lengths.values().map(|length| length * length).sum();
        requests.len().pow(2).checked_div(squares).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each turn is a number, and that of the turn before it or 0.
    fn size(turns: &[(u8, u8)]) -> usize {
        let turn =
            |&(own, previous)| Turn { digest: [own; 32], previous: (previous > 0).then_some([previous; 32]) };
        let requests = turns.iter().map(|it| turn(it).digest).collect();
        Conversations::of(turns.iter().map(turn)).effective_size(&requests)
    }

    #[test]
    fn a_conversation_counts_once_and_a_long_one_outweighs_short_ones() {
        assert_eq!(size(&[(1, 0), (2, 0), (3, 0), (3, 0)]), 3);
        assert_eq!(size(&[(3, 2), (1, 0), (2, 1), (4, 0), (5, 4), (6, 5)]), 2);
        // 8² / (6² + 1 + 1)
        assert_eq!(size(&[(1, 0), (2, 1), (3, 2), (4, 3), (5, 4), (6, 5), (7, 0), (8, 0)]), 1);
    }

    #[test]
    fn conversations_that_open_alike_stay_apart() {
        // 6² / (2² + 4)
        assert_eq!(size(&[(1, 0), (2, 1), (3, 1), (4, 1), (5, 1), (6, 1)]), 4);
        assert_eq!(size(&[(2, 1), (3, 1), (4, 1)]), 3);
    }
}
