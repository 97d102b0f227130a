//! Background sequences, which take what the others leave.
//!
//! They give up their seats and blocks to any other, and stand still while another's prompt is read. What a new request
//! can still wait for is the step that is under way, so their share of a step is small.

use super::Scheduler;

/// Their rows in a step, as a multiple of the cheap ones. At two, a step is within an eighth of its best rate.
const ROWS_PER_CHEAP_ROW: usize = 2;

/// The most background rows in a step, besides drafts and forced tokens.
pub fn max_rows(cheap_rows: usize) -> usize {
    ROWS_PER_CHEAP_ROW * cheap_rows
}

impl Scheduler {
    /// Whether a caller is waiting for a first token.
    pub(super) fn is_background_paused(&self) -> bool {
        let is_waiting =
            self.waiting.values().filter_map(|line| line.values().next()).any(|first| !first.is_background);
        is_waiting || self.running.iter().any(|sequence| !sequence.is_background && sequence.is_reading())
    }

    pub(super) fn has_room_in_background(&self) -> bool {
        let num_running = self.running.iter().filter(|sequence| sequence.is_background).count();
        num_running < self.max_background_rows && !self.is_background_paused()
    }

    /// The rows that the background's streams and readers have left of this step.
    pub(super) fn num_free_background_rows(&self) -> usize {
        let scheduled = self.running.iter().filter(|sequence| sequence.is_background);
        self.max_background_rows.saturating_sub(scheduled.map(|sequence| sequence.positions.len()).sum())
    }

    /// Preempts the youngest, and says whether there was any.
    pub(super) fn preempt_background(&mut self) -> bool {
        let running = self.running.iter().filter(|sequence| sequence.is_background);
        running.map(|sequence| sequence.id).max().map(|youngest| self.preempt(youngest)).is_some()
    }
}
