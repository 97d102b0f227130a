//! What each layer keeps of a sequence, and how all of that shares one pool of blocks.
//!
//! Layers of one kind form *cache groups* of equal size, and a sequence has a block table for each. A block holds 16
//! tokens of one group's layers, so any free block serves any group: what a window lets go, a longer context can take.
//!
//! A recurrent layer has no blocks. A sequence has one slot for the states of all such layers.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{BLOCK_SIZE, Caches, KvStore, StateChange, StateStore};

/// Each adds a table to every sequence, which a GPU is sent at every step.
pub const MAX_CACHE_GROUPS: usize = 8;

/// The size of the groups is chosen for a context of this many windows.
const TYPICAL_WINDOWS: usize = 8;

/// What a layer must keep of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheKind {
    /// Every token's keys and values.
    Full,
    /// Those that a token sees: this many of the last, itself included.
    Window(usize),
}

impl CacheKind {
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Full => None,
            Self::Window(window) => Some(window),
        }
    }

    /// The first block that the token at `position` reads.
    pub fn first_block(self, position: usize) -> usize {
        self.window().map_or(0, |window| (position + 1).saturating_sub(window) / BLOCK_SIZE)
    }

    /// The blocks that a sequence of `len` tokens holds once it has computed `num_computed` of them, in steps of up to
    /// `max_step_tokens`. A window keeps as many throughout a prompt, so reading one takes no more than it started with.
    pub fn held_blocks(self, num_computed: usize, len: usize, max_step_tokens: usize) -> Range<usize> {
        let first = self.first_block(num_computed);
        first..len.div_ceil(BLOCK_SIZE).min(first + self.most_blocks(len, max_step_tokens))
    }

    /// The most that a sequence of `len` tokens holds at any time.
    pub fn most_blocks(self, len: usize, max_step_tokens: usize) -> usize {
        // Neither end of a step's reach need lie on a block's border.
        let reach =
            self.window().map_or(len, |window| len.min(window.saturating_add(max_step_tokens + BLOCK_SIZE)));
        reach.div_ceil(BLOCK_SIZE)
    }
}

/// Where one layer's keys and values lie, or its state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CachePlace {
    pub group: usize,
    /// Among the [`KvCache`]'s stores, or among the layers of its states.
    pub store: usize,
}

#[derive(Clone, Debug)]
pub struct CacheLayout {
    /// Full ones first.
    groups: Vec<CacheKind>,
    layers_per_group: usize,
    num_recurrent_layers: usize,
    /// Of each layer.
    places: Vec<CachePlace>,
}

impl CacheLayout {
    /// A recurrent layer has no kind. At least one layer has, and there are no more than [`MAX_CACHE_GROUPS`] kinds.
    pub(crate) fn new(layers: &[Option<CacheKind>]) -> Self {
        let mut by_kind: Vec<_> =
            layers.iter().zip(0..).filter_map(|(kind, layer)| Some(((*kind)?, layer))).collect();
        by_kind.sort();
        let groups_of = |size| by_kind.chunk_by(|a, b| a.0 == b.0).flat_map(move |same| same.chunks(size));
        // A group that its layers do not fill still takes whole blocks.
        let memory = |&size: &usize| {
            let windows = |group: &[(CacheKind, usize)]| {
                if group[0].0 == CacheKind::Full { TYPICAL_WINDOWS } else { 1 }
            };
            size * groups_of(size).map(windows).sum::<usize>()
        };
        let sizes = (1..=by_kind.len()).rev().filter(|&size| groups_of(size).count() <= MAX_CACHE_GROUPS);
        let layers_per_group = sizes.min_by_key(memory).expect("a group for each kind is few enough");

        let mut places = vec![CachePlace { group: 0, store: 0 }; layers.len()];
        for (group, members) in groups_of(layers_per_group).enumerate() {
            for (store, &(_, layer)) in members.iter().enumerate() {
                places[layer] = CachePlace { group, store };
            }
        }
        let recurrent = (0..layers.len()).filter(|&layer| layers[layer].is_none());
        recurrent.enumerate().for_each(|(index, layer)| places[layer].store = index);
        Self {
            num_recurrent_layers: layers.len() - by_kind.len(),
            groups: groups_of(layers_per_group).map(|group| group[0].0).collect(),
            layers_per_group,
            places,
        }
    }

    pub fn groups(&self) -> &[CacheKind] {
        &self.groups
    }

    pub fn num_recurrent_layers(&self) -> usize {
        self.num_recurrent_layers
    }

    pub fn caches(&self) -> Caches {
        Caches { num_groups: self.groups.len(), has_state: self.num_recurrent_layers > 0 }
    }

    /// The blocks that a sequence needs to grow to `context` tokens.
    pub fn blocks_for(&self, context: usize, max_step_tokens: usize) -> usize {
        self.groups.iter().map(|kind| kind.most_blocks(context, max_step_tokens)).sum()
    }

    /// The longest context up to `most` that fits in `num_blocks`.
    pub(crate) fn longest_context(&self, num_blocks: usize, max_step_tokens: usize, most: usize) -> usize {
        let (mut fitting, mut too_long) = (0, most + 1);
        while too_long - fitting > 1 {
            let middle = fitting.midpoint(too_long);
            match self.blocks_for(middle, max_step_tokens) <= num_blocks {
                true => fitting = middle,
                false => too_long = middle,
            }
        }
        fitting
    }

    pub(crate) fn layers_per_group(&self) -> usize {
        self.layers_per_group
    }

    pub(crate) fn place(&self, layer: usize) -> CachePlace {
        self.places[layer]
    }
}

/// What one [`Decoder`](crate::Decoder) keeps of its sequences.
pub struct KvCache {
    /// One for each layer of a group.
    pub(crate) stores: Vec<KvStore>,
    states: Option<StateStore>,
}

impl KvCache {
    pub(crate) fn new(stores: Vec<KvStore>, states: Option<StateStore>) -> Self {
        Self { stores, states }
    }

    /// Overwrites blocks with zeros.
    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        self.stores.iter_mut().try_for_each(|store| store.wipe(blocks))
    }

    pub fn change_state(&mut self, change: StateChange) -> Result<()> {
        self.states()?.change(change)
    }

    pub(crate) fn states(&mut self) -> Result<&mut StateStore> {
        self.states.as_mut().ok_or_else(|| candle_core::Error::msg("the model has no recurrent layers"))
    }
}
