//! Mixtures of experts on the card, with the kernels of `kernels/experts.cu` and `kernels/experts.cuh`.
//!
//! The host never learns which experts were chosen, so a graph can hold it all. One kernel chooses them and sorts the
//! pairs of a row and an expert into tiles. The products then have a grid for the most tiles that there can be.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result};
use cudarc::driver::DeviceRepr;

use super::{
    CardArray, Gpu, Updates,
    array::View,
    factors::Adaptable,
    gpu::{Address, Grid, WARP},
    low_rank::{self, RowUpdates},
    memory::Purpose,
    pointwise::{self, spread},
    product::{BlockShape, Epilogue, Outputs},
    weights::Weight,
};
use crate::spec::{Activation, Mixture, Routing, Segment};

/// The first is for steps in which an expert gets few rows on average.
const BLOCK_SHAPES: [BlockShape; 2] =
    [BlockShape { matrix_rows: 16, input_rows: 8 }, BlockShape { matrix_rows: 32, input_rows: 32 }];
/// A block's warps divide the inputs, and an expert has few. Each warp gets at least this many.
const WARP_INPUTS: usize = 256;
/// Of the kernels that use no tensor cores.
const PLAIN_WARPS: usize = 8;
const MAX_CHOOSING_WARPS: usize = 32;

/// `Choices` in the kernels. Pair `row * num_chosen + i` is a row and its `i`th best expert.
#[derive(Clone, Copy)]
#[repr(C)]
struct Choices {
    /// These two are by pair.
    experts: Address,
    weights: Address,
    /// The pairs, with those of one expert together.
    order: Address,
    /// Runs of `order`, each of one expert. Those that are left over are empty.
    tiles: Address,
    /// `[rows, num_logits]`
    logits: Address,
    /// By expert, or 0.
    scales: Address,
    num_logits: u32,
    num_rows: u32,
    num_experts: u32,
    num_chosen: u32,
    is_normalised: u32,
    tile_rows: u32,
    num_tiles: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for Choices {}

/// [`Choices`] that have been queued, with their memory.
struct Routed {
    choices: Choices,
    block: BlockShape,
    _memory: CardArray,
}

impl Routed {
    fn new(routing: Routing, logits: &CardArray, scales: Option<&CardArray>) -> Result<Self> {
        /// An expert, a weight, a place in the order, and at worst a tile of three words.
        const PAIR_WORDS: usize = 6;
        let Routing { num_experts, num_chosen, is_normalised, .. } = routing;
        let (num_rows, num_pairs) = (logits.num_rows, logits.num_rows * num_chosen);
        let block = BLOCK_SHAPES[usize::from(num_pairs > num_experts * BLOCK_SHAPES[0].input_rows)];
        // Each expert may leave all but one row of its last tile empty.
        let most_empty_rows = num_experts.min(num_pairs) * (block.input_rows - 1);
        let memory = logits.temporary(Purpose::Choices, (PAIR_WORDS, num_pairs), DType::U32)?;
        let part = |index: usize| memory.address() + (index * num_pairs * size_of::<u32>()) as u64;
        let choices = Choices {
            experts: part(0),
            weights: part(1),
            order: part(2),
            tiles: part(3),
            logits: logits.operand((num_rows, routing.num_logits()), DType::F32)?,
            scales: scales.map_or(Ok(0), |scales| scales.operand((1, num_experts), DType::F32))?,
            num_logits: routing.num_logits() as u32,
            num_rows: num_rows as u32,
            num_experts: num_experts as u32,
            num_chosen: num_chosen as u32,
            is_normalised: is_normalised.into(),
            tile_rows: block.input_rows as u32,
            num_tiles: ((num_pairs + most_empty_rows) / block.input_rows) as u32,
        };
        let num_threads = num_rows.clamp(1, MAX_CHOOSING_WARPS) * WARP;
        let grid = Grid { blocks: (1, 1), num_threads, shared_bytes: 0 };
        // SAFETY: the shape was checked, and the routing is within the kernel's limits.
        unsafe { logits.gpu().launch("choose_experts", DType::F32, grid, &[&choices]) }?;
        Ok(Self { choices, block, _memory: memory })
    }

    fn num_pairs(&self) -> usize {
        (self.choices.num_rows * self.choices.num_chosen) as usize
    }

    /// An array with a row for each pair. The workspace must see it as one with a row for each of the step's.
    fn new_pairs(&self, beside: &CardArray, width: usize) -> Result<CardArray> {
        let (num_rows, num_chosen) = (self.choices.num_rows as usize, self.choices.num_chosen as usize);
        beside.sibling(num_rows, num_chosen * width, beside.dtype)?.reshaped(self.num_pairs(), width)
    }

    /// `[pairs, width]` → `[rows, width]`, each the weighted sum of its pairs and of its row in `shared`. The logits
    /// are still there.
    fn combine(&self, results: &CardArray, shared: Option<&CardArray>) -> Result<CardArray> {
        let CardArray { width, dtype, .. } = *results;
        let from = results.operand((self.num_pairs(), width), dtype)?;
        let sums = results.sibling(self.choices.num_rows as usize, width, dtype)?;
        let shared = shared.map_or(Ok(0), |shared| shared.operand((sums.num_rows, width), dtype))?;
        let (grid, to, width) = (spread(sums.num_rows, width), sums.address(), width as u32);
        // SAFETY: the shapes were checked.
        unsafe {
            sums.gpu().launch("combine_experts", dtype, grid, &[&self.choices, &from, &shared, &to, &width])
        }?;
        Ok(sums)
    }
}

/// `PairInputs` in the kernels.
#[repr(C)]
struct PairInputs {
    choices: Choices,
    rows: Address,
    width: u32,
    /// How many pairs share a row: all of a step's row, or only one.
    pairs_per_row: u32,
    /// Of one expert's whole matrix, and so between two experts' biases.
    num_outputs: u32,
}

// SAFETY: plain numbers, laid out as in C.
unsafe impl DeviceRepr for PairInputs {}

/// What is added to the products with one matrix of every expert: adapters' updates, and `[experts, outputs]` biases.
pub(crate) type Additions<'a> = (Updates<'a>, Option<&'a CardArray>);

/// One matrix of every expert.
struct ExpertMatrices {
    /// Of one expert's.
    shape: (usize, usize),
    /// Each has those outputs of every expert, one expert below the other.
    weights: Vec<(Range<usize>, Weight)>,
}

impl ExpertMatrices {
    /// The experts' segments are alike.
    fn load(gpu: &Arc<Gpu>, dtype: DType, experts: &[Vec<Segment>]) -> Result<Self> {
        let (mut weights, mut num_outputs) = (Vec::new(), 0);
        for (index, segment) in experts[0].iter().enumerate() {
            let weight = Weight::load(gpu, dtype, &Vec::from_iter(experts.iter().map(|own| own[index])))?;
            gpu.load_kernels(&[&kernel_family(&weight)], dtype)?;
            weights.push((num_outputs..num_outputs + segment.num_rows(), weight));
            num_outputs += segment.num_rows();
        }
        Ok(Self { shape: (num_outputs, experts[0][0].num_columns), weights })
    }

    /// Gives a row for each pair. `x` has one for each pair too, or for each of the step's.
    fn project(
        &self,
        routed: &Routed,
        x: &CardArray,
        (updates, biases): Additions,
        gate: Option<Activation>,
    ) -> Result<CardArray> {
        let Choices { num_rows, num_experts, num_chosen, .. } = routed.choices;
        let pairs_per_row = if x.num_rows == routed.num_pairs() { 1 } else { num_chosen };
        let rows = x.operand((routed.num_pairs() / pairs_per_row as usize, self.shape.1), x.dtype)?;
        let inputs = PairInputs {
            choices: routed.choices,
            rows,
            width: x.width as u32,
            pairs_per_row,
            num_outputs: self.shape.0 as u32,
        };
        let adaptable = |number| Adaptable {
            number,
            num_matrices: num_experts as usize,
            shape: self.shape,
            dtype: x.dtype,
        };
        let updates = low_rank::locate(updates, num_rows as usize, adaptable)?;
        let bias =
            biases.map_or(Ok(0), |all| all.operand((num_experts as usize, self.shape.0), DType::F32))?;
        let product = Product { gpu: x.gpu(), block: routed.block, inputs, bias, dtype: x.dtype };
        let output = routed.new_pairs(x, if gate.is_some() { self.shape.0 / 2 } else { self.shape.0 })?;

        // A gate needs both halves of the product, complete, in one kernel.
        if let ([(_, weight)], None) = (&self.weights[..], &updates)
            && product.suits_tensor_cores()
        {
            product.multiply(weight, 0, gate, output.view())?;
            return Ok(output);
        }
        let ungated = if gate.is_some() { routed.new_pairs(x, self.shape.0)? } else { output.clone() };
        for (outputs, weight) in &self.weights {
            product.multiply(weight, outputs.start, None, ungated.view().columns(outputs.clone())?)?;
        }
        if let Some(located) = updates {
            // SAFETY: `locate` has checked every adapter against these matrices.
            unsafe { product.adapt(located.updates, ungated.view()) }?;
        }
        if let Some(gate) = gate {
            pointwise::gate_into(gate, &ungated, output.view())?;
        }
        Ok(output)
    }
}

/// What the names of the kernels that multiply by it start with.
fn kernel_family(weight: &Weight) -> String {
    match weight {
        Weight::Floats(_) => "expert_floats".to_owned(),
        Weight::Blocks(blocks) => format!("expert_blocks_{}", blocks.family),
    }
}

/// The pairs' inputs, on their way through their experts' matrices.
struct Product<'a> {
    gpu: &'a Gpu,
    block: BlockShape,
    inputs: PairInputs,
    bias: Address,
    dtype: DType,
}

impl Product<'_> {
    fn suits_tensor_cores(&self) -> bool {
        self.dtype != DType::F32 && self.inputs.width.is_multiple_of(8)
    }

    /// Only the tensor cores' kernels have a gate. `to` has a row for each pair.
    fn multiply(
        &self,
        weight: &Weight,
        first_output: usize,
        gate: Option<Activation>,
        to: View,
    ) -> Result<()> {
        let (Choices { num_experts, num_tiles, .. }, width) =
            (self.inputs.choices, self.inputs.width as usize);
        let (num_experts, matrix_rows) =
            (num_experts as usize, to.width * if gate.is_some() { 2 } else { 1 });
        let (variant, grid) = if self.suits_tensor_cores() {
            let num_warps = width.div_ceil(WARP_INPUTS).min(self.gpu.tiles().gemv_warps);
            let tiled_rows = num_tiles as usize * self.block.input_rows;
            (self.block.name(), self.block.grid(tiled_rows, matrix_rows, num_warps))
        } else {
            let blocks = (to.num_rows, matrix_rows.div_ceil(PLAIN_WARPS));
            ("plain".to_owned(), Grid { blocks, num_threads: PLAIN_WARPS * WARP, shared_bytes: 0 })
        };
        let name = format!("{}_{variant}", kernel_family(weight));
        let (outputs, shape) = (
            Outputs::at(to, first_output, Epilogue { gate, bias: self.bias, updates: None }),
            (num_experts * matrix_rows, width),
        );
        // At most: rows that share an expert read it once.
        self.gpu.activity().weight_bytes +=
            (weight.num_bytes() / num_experts * num_experts.min(to.num_rows)) as u64;
        // SAFETY: the shapes were checked, and the choices name only these experts and these pairs.
        unsafe {
            match weight {
                Weight::Floats(floats) => {
                    let from = floats.operand(shape, self.dtype)?;
                    self.gpu.launch(&name, self.dtype, grid, &[&from, &self.inputs, &outputs])
                }
                Weight::Blocks(blocks) => self.gpu.launch(
                    &name,
                    self.dtype,
                    grid,
                    &[&blocks.operand(shape)?, &self.inputs, &outputs],
                ),
            }
        }
    }

    /// Changes `products`, which hold `W x` for each pair, as the adapter of its row does.
    ///
    /// # Safety
    /// The updates are for the step's rows, and fit every expert's matrix.
    unsafe fn adapt(&self, updates: RowUpdates, products: View) -> Result<()> {
        let outputs = Outputs::at(products, 0, Epilogue { updates: Some(updates), ..Epilogue::default() });
        let grid = Grid { blocks: (products.num_rows, 1), num_threads: PLAIN_WARPS * WARP, shared_bytes: 0 };
        // SAFETY: as the caller promises.
        unsafe { self.gpu.launch("adapt_experts", self.dtype, grid, &[&self.inputs, &outputs]) }
    }
}

pub(crate) struct DeviceExperts {
    mixture: Mixture,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
}

impl DeviceExperts {
    /// The routing has been [checked](Routing::check). Each expert has its segments, which are like the others'.
    pub fn load(
        gpu: &Arc<Gpu>,
        dtype: DType,
        mixture: Mixture,
        gate_up: &[Vec<Segment>],
        down: &[Vec<Segment>],
    ) -> Result<Self> {
        let load = |experts| ExpertMatrices::load(gpu, dtype, experts);
        Ok(Self { mixture, gate_up: load(gate_up)?, down: load(down)? })
    }

    pub fn forward(
        &self,
        x: &CardArray,
        logits: &CardArray,
        scales: Option<&CardArray>,
        shared: Option<&CardArray>,
        [to_gate_up, to_down]: [Additions; 2],
    ) -> Result<CardArray> {
        let routed = Routed::new(self.mixture.routing, logits, scales)?;
        let inner = self.gate_up.project(&routed, x, to_gate_up, Some(self.mixture.activation))?;
        routed.combine(&self.down.project(&routed, &inner, to_down, None)?, shared)
    }
}
