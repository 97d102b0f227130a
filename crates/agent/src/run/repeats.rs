//! What counts as repeating: a loop, which ends a run, and a second side effect, which is never made.

use super::step::Call;
use super::{Progress, Run};

/// This many turns in a row that bring nothing new are a loop. Fewer may be a wait for a status to change.
const MAX_STALE_TURNS: usize = 3;

impl Run {
    /// Whether the last turns only made earlier calls again, and got their results again. A cycle does that too.
    pub(super) fn is_looping(&self) -> bool {
        let is_stale = |turn: usize| {
            let (calls, earlier) = (&self.exchanges[turn].calls, &self.exchanges[..turn]);
            let is_known = |call: &Progress| {
                earlier.iter().flat_map(|exchange| &exchange.calls).any(|it| call.repeats(it))
            };
            !calls.is_empty() && calls.iter().all(is_known)
        };
        let turns = self.exchanges.len();
        turns > MAX_STALE_TURNS && (turns - MAX_STALE_TURNS..turns).all(is_stale)
    }

    /// Whether `call` has side effects, and the run has accepted the same one before. A standing approval would
    /// otherwise let a confused model pay twice.
    pub(super) fn repeats_side_effect(&self, call: &Call, siblings: &[Call]) -> bool {
        let mut earlier = self.calls().map(|earlier| &earlier.call).chain(siblings);
        self.settings.has_side_effects(&call.tool)
            && earlier.any(|earlier| earlier.rejected.is_none() && earlier.is_same(call))
    }
}

impl Progress {
    fn repeats(&self, earlier: &Self) -> bool {
        let has_same_result =
            (&self.result, &self.call.rejected) == (&earlier.result, &earlier.call.rejected);
        self.call.is_same(&earlier.call) && (self.call.repeated || has_same_result)
    }
}

impl Call {
    fn is_same(&self, other: &Self) -> bool {
        (&self.tool, &self.arguments.value) == (&other.tool, &other.arguments.value)
    }
}
