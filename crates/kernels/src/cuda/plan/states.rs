//! What the gated delta rule is told of each sequence.

use bytemuck::{Pod, Zeroable};

use crate::{cuda::NONE, spec::Sequences};

/// With the slot [`NONE`] it is a row of padding, whose output is zeros. Without positions it is unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StateSpan {
    first_row: u32,
    start: u32,
    end: u32,
    slot: u32,
    num_settled: u32,
    settles: u32,
}

/// There are none if the sequences have no states, and with a bucket one for each of its rows.
pub(super) fn state_spans(batch: &Sequences, bucket: Option<usize>) -> Vec<StateSpan> {
    let own = batch.spans.iter().filter_map(|span| {
        let state = span.state?;
        Some(StateSpan {
            first_row: span.rows.start as u32,
            start: span.positions().start as u32,
            end: span.context_len as u32,
            slot: state.slot,
            num_settled: state.num_settled as u32,
            settles: state.settles as u32,
        })
    });
    let mut spans: Vec<_> = own.collect();
    if let Some(bucket) = bucket.filter(|_| !spans.is_empty()) {
        let unused = StateSpan { slot: NONE, ..StateSpan::zeroed() };
        spans.extend((batch.num_rows()..bucket).map(|row| StateSpan {
            first_row: row as u32,
            end: 1,
            ..unused
        }));
        spans.resize(bucket, unused);
    }
    spans
}
