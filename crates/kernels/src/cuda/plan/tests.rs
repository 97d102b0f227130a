use proptest::{prelude::*, test_runner::RngSeed};

use super::attention::MAX_DECODE_ROWS;
use super::*;
use crate::spec::NO_BLOCK;

const MAX_CONTEXT: usize = 40_000;

fn records<T: Pod>(words: &[u32], section: Section) -> &[T] {
    bytemuck::cast_slice(&words[section.start..][..section.len * size_of::<T>() / 4])
}

/// A sequence's position and length, which of a few prompts it starts with, and the blocks that it takes from that.
type Sequence = (usize, usize, u32, usize);

fn batch_of(sequences: &[Sequence], max_rows: usize) -> Sequences {
    let mut batch = Sequences::default();
    for (&(position, len, prompt, num_shared), own) in sequences.iter().zip(100..) {
        let owner = |at: usize| if at < num_shared.min(position / BLOCK_SIZE) { prompt } else { own };
        let blocks = Vec::from_iter((0..MAX_CONTEXT / BLOCK_SIZE).map(|at| owner(at) << 12 | at as u32));
        if batch.num_rows() + len <= max_rows {
            batch.push(&vec![7; len], position, &[&blocks], 1);
        }
    }
    batch
}

fn sequences(len: impl Strategy<Value = usize>) -> impl Strategy<Value = Vec<Sequence>> {
    let position = prop_oneof![0..300_usize, 0..39_000_usize];
    prop::collection::vec((position, len, 0..12_u32, prop_oneof![Just(500), 0..2500_usize]), 1..=48)
}

/// Each page that a row sees is read for it by exactly one piece, and each piece has a partial result of its own.
fn assert_covered(batch: &Sequences, words: &[u32], layout: &Layout) {
    let (rows, tables) = (records::<Row>(words, layout.rows), records::<u32>(words, layout.tables));
    let mut pieces = vec![Vec::new(); rows.len()];
    for tile in records::<Tile>(words, layout.tiles) {
        let members =
            &records::<u32>(words, layout.members)[tile.members as usize..][..tile.num_rows as usize];
        assert!(
            members.is_sorted_by_key(|&row| rows[row as usize].position) && members.len() <= layout.tile_len
        );
        let pages =
            Vec::from_iter(tile.start as usize / BLOCK_SIZE..(tile.end as usize).div_ceil(BLOCK_SIZE));
        members.iter().for_each(|&row| pieces[row as usize].push((tile.partial, tile.table, pages.clone())));
    }
    for split in records::<Split>(words, layout.splits).iter().filter(|split| split.num_rows > 0) {
        let pages = (split.first_page..split.context_len.div_ceil(BLOCK_SIZE as u32))
            .filter(|page| (page - split.first_page) / 4 % split.count == split.index);
        let pages = Vec::from_iter(pages.map(|page| page as usize));
        for row in split.row..split.row + split.num_rows {
            pieces[row as usize].push((split.partial, split.table, pages.clone()));
        }
    }
    let mut num_partials = 0;
    for (index, span) in batch.spans.iter().flat_map(|span| span.rows.clone().map(move |row| (row, span))) {
        let (row, own) = (rows[index], &mut pieces[index]);
        let num_seen = row.position as usize / BLOCK_SIZE + 1;
        let read = own
            .iter()
            .flat_map(|(_, table, pages)| pages.iter().map(|&page| (page, tables[*table as usize + page])));
        let mut read: Vec<_> = read.filter(|&(page, _)| page < num_seen).collect();
        read.sort();
        assert_eq!(read, Vec::from_iter(span.tables[0][..num_seen].iter().copied().enumerate()));
        own.sort();
        assert!(own.iter().map(|piece| piece.0).eq(0..row.num_partials));
        let is_merged = records::<u32>(words, layout.merges).contains(&(index as u32));
        assert_eq!(
            (is_merged, row.first_partial),
            if own.len() > 1 { (true, num_partials) } else { (false, NONE) }
        );
        num_partials += if is_merged { row.num_partials } else { 0 };
    }
    assert!(pieces[batch.num_rows()..].iter().all(|padding| padding.len() == 1));
}

fn pack(planner: &Planner, batch: &Sequences, bucket: Option<usize>, max_tokens: usize) -> Layout {
    let form = Form { bucket, is_adapted: true, shares_prefixes: true };
    let host = HostBatch { sequences: batch, adapted_rows: Vec::new(), adapted_logit_rows: Vec::new() };
    let (words, layout) = planner.pack(&host, &shared_prefixes(batch), form).unwrap();
    let limits = StepLimits { max_tokens, max_sequences: batch.spans.len(), max_context: MAX_CONTEXT };
    assert!(words.len() <= planner.capacity(limits, 1));
    assert_covered(batch, &words, &layout);
    layout
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn a_bucket_has_room_for_every_piece_and_one_layout(
        sequences in sequences(prop_oneof![Just(1), 1..=MAX_DECODE_ROWS]),
        num_multiprocessors in 1..150_usize,
        bucket in prop::sample::select(vec![16, 48, 128]),
    ) {
        let planner = Planner::new(num_multiprocessors, Tiles::default());
        let fixed = |sequences: &[Sequence]| {
            let at = pack(&planner, &batch_of(sequences, bucket), Some(bucket), bucket);
            let sections = [at.tokens, at.rows, at.logit_rows, at.tiles, at.members, at.splits, at.merges];
            (sections, at.runs, at.tables.start, at.max_partials)
        };
        prop_assert_eq!(fixed(&sequences), fixed(&[(0, 1, 0, 0)]));
    }

    #[test]
    fn prefills_beside_streams_are_covered(
        sequences in sequences(prop_oneof![Just(1), 1..200_usize]),
        num_multiprocessors in 1..150_usize,
    ) {
        let batch = batch_of(&sequences, 300);
        pack(&Planner::new(num_multiprocessors, Tiles::default()), &batch, None, batch.num_rows());
    }
}

#[test]
fn agents_read_their_shared_prompt_once_whoever_shares_less() {
    let mut agents = vec![(8100, 1, 0, 500); 32];
    agents.push((400, 1, 0, 20));
    let layout = pack(&Planner::new(128, Tiles::default()), &batch_of(&agents, 48), Some(48), 48);
    assert_eq!(layout.num_pages_read, 500 + 32 * 7 + 26);
}

#[test]
fn a_short_prefill_after_a_long_context_fills_the_card_and_a_plain_one_is_not_cut() {
    let planner = Planner::new(128, Tiles::default());
    // Seven units of rows, each against nine pieces of the keys, are 504 blocks.
    assert_eq!(pack(&planner, &batch_of(&[(16_000, 100, 0, 0)], 100), None, 100).tiles.len, 2 * 9);
    for len in [512, 2048] {
        assert_eq!(pack(&planner, &batch_of(&[(0, len, 0, 0)], len), None, len).merges.len, 0);
    }
}

#[test]
fn streams_share_the_blocks_that_their_windows_have_left_in_common_and_no_others() {
    let mut batch = Sequences::default();
    for (prompt, num_freed) in [(1, 100), (1, 120), (2, 110)] {
        let mut blocks = Vec::from_iter((0..400).map(|at| prompt << 12 | at));
        blocks[..num_freed].fill(NO_BLOCK);
        batch.push(&[7], 399 * BLOCK_SIZE, &[blocks], 1);
    }
    assert_eq!(shared_prefixes(&batch), [Prefix { spans: vec![0, 1], num_pages: 399 }]);
}
