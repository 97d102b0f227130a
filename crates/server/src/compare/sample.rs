//! How much a comparison's requests prove. A request that is asked again proves nothing more, and the turns of one
//! conversation tend to go the same way.

use std::collections::{BTreeMap, HashMap, HashSet};

use pavio_ledger::Timestamp;

use super::interval::{Interval, mean};

pub type Digest = [u8; 32];

/// Turns are linked by single messages, because a client may trim the history or rewrite the system prompt.
pub struct Turn {
    /// The same for requests that ask the same.
    pub digest: Digest,
    /// Of its last message, and of those that its two latest answers followed. The third links the turns of a client
    /// that adds retrieved text to the last question alone.
    pub questions: Vec<Digest>,
    /// Its time, its line in a file and its number of messages. A later turn has the greater.
    pub order: (Timestamp, Option<usize>, usize),
}

/// The conversation of each request, by the digest of its first turn.
pub struct Conversations(HashMap<Digest, Digest>);

impl Conversations {
    /// Only one request continues another, so conversations that open with the same greeting stay apart.
    pub fn of<'a>(turns: impl Iterator<Item = &'a Turn>) -> Self {
        let mut turns = Vec::from_iter(turns);
        turns.sort_by_key(|turn| (turn.order, turn.digest));
        let (mut conversations, mut having_asked) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for turn in turns {
            conversations.entry(turn.digest).or_insert_with(|| {
                let mut earlier = turn.questions.iter().skip(1).enumerate();
                let continued = earlier.find_map(|asked| having_asked.get_mut(&asked)?.pop());
                let conversation = continued.unwrap_or(turn.digest);
                for asked in turn.questions.iter().enumerate() {
                    having_asked.entry(asked).or_default().push(conversation);
                }
                conversation
            });
        }
        Self(conversations)
    }

    /// The mean of the requests' scores. Its interval also holds that of the distinct requests, so that one which is
    /// asked often cannot hide how the others go.
    pub fn interval(&self, scored: &[(Digest, f64)]) -> Option<Interval> {
        let (requests, scores): (Vec<_>, Vec<_>) = scored.iter().copied().unzip();
        let mut by_request = BTreeMap::<_, Vec<_>>::new();
        for (digest, score) in scored {
            by_request.entry(digest).or_default().push(*score);
        }
        let distinct = Vec::from_iter(by_request.values().filter_map(|scores| mean(scores)));
        let size = self.effective_size(&requests);
        let (all, distinct) = (Interval::of_scores(&scores, size)?, Interval::of_scores(&distinct, size)?);
        Some(Interval { low: all.low.min(distinct.low), high: all.high.max(distinct.high), ..all })
    }

    /// The number of independent requests that these are worth, if all of one conversation go the same way. That is
    /// Kish's effective sample size, with each conversation weighted by its distinct requests.
    fn effective_size(&self, requests: &[Digest]) -> usize {
        let (requests, mut weights) = (HashSet::<_>::from_iter(requests), HashMap::<_, usize>::new());
        for &digest in &requests {
            *weights.entry(self.0[digest]).or_default() += 1;
        }
        let squares: usize = weights.values().map(|weight| weight * weight).sum();
        requests.len().pow(2).checked_div(squares).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each request is its questions, a letter each.
    fn size(requests: &str) -> usize {
        let digest = |text: &[u8]| std::array::from_fn(|index| text.get(index).copied().unwrap_or(0));
        let turn = |(line, asked): (usize, &[u8])| Turn {
            digest: digest(asked),
            questions: asked.rchunks(1).take(3).map(digest).collect(),
            order: (Timestamp::UNIX_EPOCH, Some(line), asked.len()),
        };
        let turns = Vec::from_iter(requests.split(' ').map(str::as_bytes).enumerate().map(turn));
        Conversations::of(turns.iter().rev())
            .effective_size(&Vec::from_iter(turns.iter().map(|it| it.digest)))
    }

    #[test]
    fn a_conversation_counts_once_even_when_its_history_is_trimmed() {
        assert_eq!(size("a b c"), 3);
        assert_eq!(size("a x ab xy abc xyz"), 2);
        assert_eq!(size("a ab bc cd de"), 1);
    }

    #[test]
    fn it_counts_once_though_each_question_is_shortened_in_later_turns() {
        // 6² / (1 + 5²), as nothing ties the first to the second.
        assert_eq!(size("A aB abC abcD abcdE abcdeF"), 1);
    }

    #[test]
    fn one_that_has_most_of_the_requests_decides() {
        // 8² / (6² + 1 + 1)
        assert_eq!(size("a ab abc abcd abcde abcdef x y"), 1);
    }

    #[test]
    fn a_duplicate_neither_adds_nor_takes_away() {
        assert_eq!(size("a a a a a a b c"), 3);
    }

    #[test]
    fn requests_that_share_their_examples_stay_apart() {
        assert_eq!(size("xyza xyzb xyzc xyzd"), 4);
    }

    #[test]
    fn conversations_that_open_alike_stay_apart() {
        // 6² / (2² + 4)
        assert_eq!(size("a ab a ac a ad a ae a af"), 4);
    }
}
