//! What each layer keeps of a sequence, and how all of that shares one pool of blocks.
//!
//! Layers of one kind form *cache groups* of equal size, and a sequence has a block table for each. A block holds 16
//! tokens of one group's layers, so any free block serves any group: what a window lets go, a longer context can take.
//!
//! A recurrent layer has no blocks. A sequence has one slot for the states of all such layers.

use std::ops::Range;

use candle_core::Result;
use pavio_kernels::{
    Array, BLOCK_SIZE, BlockMove, Caches, Heads, KvStore, Precision, StateChange, StateStore,
};

/// Each adds a table to every sequence, which a GPU is sent at every step.
pub const MAX_CACHE_GROUPS: usize = 12;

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

/// What a layer keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LayerCache {
    Blocks(CacheKind, Heads),
    /// The blocks of the last layer that has such.
    Shared(CacheKind, Heads),
    State,
}

/// Where one layer's keys and values lie, or its state.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CachePlace {
    pub group: usize,
    /// Among the [`KvCache`]'s stores, or among the layers of its states.
    pub store: usize,
    /// Of each block in that store.
    pub part: usize,
}

#[derive(Clone, Debug)]
pub struct CacheLayout {
    /// Full ones first.
    groups: Vec<CacheKind>,
    /// The heads of the layers that have blocks, each once.
    shapes: Vec<Heads>,
    /// A group has a layer in each store, or several small ones.
    num_stores: usize,
    num_recurrent_layers: usize,
    /// Of each layer.
    places: Vec<CachePlace>,
}

impl CacheLayout {
    /// The error says what is wrong with the model.
    pub(crate) fn new(layers: &[LayerCache]) -> std::result::Result<Self, &'static str> {
        // The layers that keep the same, full ones first.
        let mut classes = Vec::<(CacheKind, Heads, Vec<usize>)>::new();
        for (layer, cache) in layers.iter().enumerate() {
            let LayerCache::Blocks(kind, heads) = *cache else { continue };
            match classes.iter_mut().find(|class| (class.0, class.1) == (kind, heads)) {
                Some((.., members)) => members.push(layer),
                None => classes.push((kind, heads, vec![layer])),
            }
        }
        if !(1..=MAX_CACHE_GROUPS).contains(&classes.len()) {
            return Err("has no layer of attention, or too many kinds of them");
        }
        classes.sort_by_key(|class| class.0);
        let mut shapes = Vec::from_iter(classes.iter().map(|class| class.1));
        shapes.dedup();
        let groups_of = |num_stores: usize| {
            let split = |(kind, heads, members): &(CacheKind, Heads, Vec<usize>)| {
                let num_parts = heads.num_parts(&shapes);
                Vec::from_iter(
                    members.chunks(num_stores * num_parts).map(|group| (*kind, num_parts, group.to_vec())),
                )
            };
            Vec::from_iter(classes.iter().flat_map(split))
        };
        // A group that its layers do not fill still takes whole blocks.
        let memory = |&num_stores: &usize| {
            let windows = groups_of(num_stores)
                .into_iter()
                .map(|(kind, ..)| if kind == CacheKind::Full { TYPICAL_WINDOWS } else { 1 });
            num_stores * windows.sum::<usize>()
        };
        let sizes = (1..=layers.len()).rev().filter(|&size| groups_of(size).len() <= MAX_CACHE_GROUPS);
        let num_stores = sizes.min_by_key(memory).expect("a group for each class is few enough");

        let (groups, mut places, mut num_recurrent_layers) =
            (groups_of(num_stores), vec![CachePlace::default(); layers.len()], 0);
        for (group, (_, num_parts, members)) in groups.iter().enumerate() {
            for (index, &layer) in members.iter().enumerate() {
                places[layer] = CachePlace { group, store: index / num_parts, part: index % num_parts };
            }
        }
        for (layer, cache) in layers.iter().enumerate() {
            match *cache {
                LayerCache::Blocks(..) => {}
                LayerCache::Shared(kind, heads) => {
                    let owner =
                        layers[..layer].iter().rposition(|&other| other == LayerCache::Blocks(kind, heads));
                    places[layer] = places[owner
                        .ok_or("has a layer that shares keys and values which no layer before it has")?];
                }
                LayerCache::State => {
                    places[layer].store = num_recurrent_layers;
                    num_recurrent_layers += 1;
                }
            }
        }
        Ok(Self {
            groups: groups.iter().map(|group| group.0).collect(),
            shapes,
            num_stores,
            num_recurrent_layers,
            places,
        })
    }

    pub fn shapes(&self) -> &[Heads] {
        &self.shapes
    }

    /// In all stores together.
    pub fn block_bytes(&self, precision: Precision) -> u64 {
        self.num_stores as u64 * Heads::shared_block_bytes(&self.shapes, precision)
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

    pub(crate) fn num_stores(&self) -> usize {
        self.num_stores
    }

    pub(crate) fn place(&self, layer: usize) -> CachePlace {
        self.places[layer]
    }
}

/// What one [`Decoder`](crate::Decoder) keeps of its sequences.
pub struct KvCache {
    pub(crate) stores: Vec<KvStore>,
    states: Option<StateStore>,
    hidden_states: Option<HiddenStates>,
}

/// The activations that a draft head carries from one pass to the next. Their addresses never change.
pub(crate) struct HiddenStates {
    /// Of every row of the decoder's last step.
    pub of_step: Array,
    /// Of the logit rows of the head's last pass.
    pub of_guesses: Array,
    /// Those of either that the head's next pass reads.
    pub given: Array,
}

impl KvCache {
    pub(crate) fn new(
        stores: Vec<KvStore>,
        states: Option<StateStore>,
        hidden_states: Option<HiddenStates>,
    ) -> Self {
        Self { stores, states, hidden_states }
    }

    pub(crate) fn hidden_states(&self) -> Result<&HiddenStates> {
        self.hidden_states.as_ref().ok_or_else(|| candle_core::Error::msg("the model has no draft head"))
    }

    /// Overwrites blocks with zeros.
    pub fn wipe(&mut self, blocks: &[u32]) -> Result<()> {
        // They may be of the same tokens, and no later step reads them.
        if let Some(HiddenStates { of_step, of_guesses, given }) =
            self.hidden_states.as_ref().filter(|_| !blocks.is_empty())
        {
            [of_step, of_guesses, given].into_iter().try_for_each(|states| states.scale(0.0))?;
        }
        self.stores.iter_mut().try_for_each(|store| store.wipe(blocks))
    }

    pub fn reserve_host_blocks(&mut self, num_blocks: usize) -> Result<()> {
        self.stores.iter_mut().try_for_each(|store| store.reserve_host_blocks(num_blocks))
    }

    pub fn move_blocks(&mut self, moves: &[BlockMove]) -> Result<()> {
        self.stores.iter_mut().try_for_each(|store| store.move_blocks(moves))
    }

    pub fn change_state(&mut self, change: StateChange) -> Result<()> {
        self.states()?.change(change)
    }

    pub(crate) fn states(&mut self) -> Result<&mut StateStore> {
        self.states.as_mut().ok_or_else(|| candle_core::Error::msg("the model has no recurrent layers"))
    }
}
