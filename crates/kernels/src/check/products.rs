//! Matrices: their products in every format, adapters' updates of them, and their rows.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Result, Tensor};

use super::{FORMATS, Trial, blocks_like, load, model::logits, random, rows_of, tolerance};
use crate::{
    Activation, BLOCK_FORMATS, Batch, BlockFormat, LowRankPart, LowRankSet, Matrix, Part, Rows, Runner,
    StagedBatch, StepLimits, Tiles, Updates, dequantize, reference,
};

/// A matrix on the GPU, and its numbers in `f32` on the CPU.
struct Pair {
    matrix: Matrix,
    dtype: DType,
    weight: Tensor,
    bias: Option<Tensor>,
    /// The error that is allowed besides the result's rounding.
    slack: f32,
}

/// A random part of a matrix, as floats or as blocks.
pub(super) struct RandomPart {
    /// Its numbers in `f32`, after any quantizing.
    pub weight: Tensor,
    format: Option<BlockFormat>,
    read_floats: Box<dyn Fn(Range<usize>) -> Result<Tensor> + Sync>,
    read_blocks: Box<dyn Fn(Range<usize>) -> Result<Vec<u8>> + Sync>,
}

impl RandomPart {
    pub fn new(seed: u64, num_rows: usize, width: usize, format: Option<BlockFormat>) -> Result<Self> {
        let floats = (random(seed, &[num_rows, width])? / 16.0)?;
        let bytes = format.map_or(Ok(Vec::new()), |format| blocks_like(format, &floats))?;
        let row_bytes = bytes.len() / num_rows;
        Ok(Self {
            weight: format.map_or(Ok(floats.clone()), |format| dequantize(format, &bytes, width))?,
            format,
            read_floats: Box::new(move |rows| rows_of(&floats, rows)),
            read_blocks: Box::new(move |rows| {
                Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].to_vec())
            }),
        })
    }

    pub fn part(&self) -> Part<'_> {
        let rows = match self.format {
            Some(format) => Rows::Blocks(format, &self.read_blocks),
            None => Rows::Floats(&self.read_floats),
        };
        Part { num_rows: self.weight.dims()[0], rows }
    }
}

impl Pair {
    /// Each part is a number of rows, as floats or as blocks.
    fn new(
        trial: &Trial,
        dtype: DType,
        width: usize,
        parts: &[(usize, Option<BlockFormat>)],
    ) -> Result<Self> {
        let random_part = |(seed, &(num_rows, format))| RandomPart::new(seed, num_rows, width, format);
        let sources = (10..).zip(parts).map(random_part).collect::<Result<Vec<_>>>()?;
        let matrix =
            Matrix::stack(trial.gpu, dtype, width, &Vec::from_iter(sources.iter().map(RandomPart::part)))?;
        let weights: Vec<_> = sources.into_iter().map(|source| source.weight).collect();
        // Blocks are rounded to the activations' format as they are multiplied.
        let slack = if parts.iter().any(|part| part.1.is_some()) { tolerance(dtype) } else { 0.0 };
        Ok(Self { matrix, dtype, weight: Tensor::cat(&weights, 0)?, bias: None, slack })
    }

    fn with_bias(self, trial: &Trial) -> Result<Self> {
        let bias = random(3, &[self.weight.dim(0)?])?;
        Ok(Self { matrix: self.matrix.with_bias(trial.gpu, &bias)?, bias: Some(bias), ..self })
    }

    fn add_bias(&self, product: Tensor) -> Result<Tensor> {
        self.bias.iter().try_fold(product, |product, bias| product.broadcast_add(bias))
    }

    /// Checks the product as activations, as logits and, if it has two halves, through each gate.
    fn check(&self, trial: &Trial, row_counts: &[usize], name: &str) -> Result<()> {
        let ((num_outputs, width), dtype) = (self.weight.dims2()?, self.dtype);
        for &num_rows in row_counts {
            let case = format!("{num_rows} rows of {dtype:?} by [{num_outputs}, {width}] {name}");
            let x = random(2, &[num_rows, width])?;
            let (expected, x) =
                (self.add_bias(reference::project(&x, &self.weight)?)?, trial.upload(&x, dtype)?);
            let (rounded, logits) = (
                self.matrix.project(&x, Updates::None)?,
                self.matrix.project_to_logits(&x, Updates::None, num_outputs)?,
            );
            trial.require((rounded.dtype(), logits.dtype()), (dtype, DType::F32), &case)?;
            trial.compare(&rounded, &expected, self.slack + tolerance(dtype), &case)?;
            trial.compare(&logits, &expected, self.slack + tolerance(DType::F32), &case)?;
            for gate in [Activation::Silu, Activation::GeluTanh] {
                if num_outputs.is_multiple_of(2) {
                    let got = self.matrix.project_gated(trial.gpu, gate, &x, Updates::None)?;
                    let case = format!("{case}, through {gate:?}");
                    trial.compare(
                        &got,
                        &reference::gated(gate, &expected)?,
                        3.0 * (self.slack + tolerance(dtype)),
                        &case,
                    )?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn floats(trial: &Trial) -> Result<()> {
    for dtype in FORMATS {
        // Our own kernel cannot read the width of 50. The last is loaded in two pieces.
        Pair::new(trial, dtype, 96, &[(64, None)])?.check(trial, &[1, 8, 13], "")?;
        Pair::new(trial, dtype, 50, &[(203, None)])?.with_bias(trial)?.check(
            trial,
            &[1, 13],
            "with a bias",
        )?;
        Pair::new(trial, dtype, 2048, &[(300, None), (301, None)])?.check(trial, &[3], "in two parts")?;
    }
    for (gemv_outputs, gemv_warps) in [(16, 4), (16, 8), (32, 4), (32, 8)] {
        let tiles = Tiles { gemv_rows: 16, gemv_outputs, gemv_warps, ..Tiles::default() };
        trial.gpu.set_tiles(tiles);
        for dtype in [DType::BF16, DType::F16] {
            // Neither side fills its last tile.
            let pair = Pair::new(trial, dtype, 1192, &[(74, None)])?.with_bias(trial)?;
            pair.check(trial, &[1, 7, 9, 16, 17], &format!("with {tiles}"))?;
        }
    }
    trial.gpu.set_tiles(Tiles::default());
    if !trial.is_small {
        Pair::new(trial, DType::BF16, 4096, &[(6144, None)])?.check(trial, &[1, 8, 32, 512], "")?;
    }
    Ok(())
}

/// Each of the three kernels, with more rows than a block takes, and then the way through cuBLAS. Neither side fills
/// its last tile.
const BLOCK_ROW_COUNTS: [usize; 5] = [1, 8, 9, 41, 257];

pub(super) fn blocks(trial: &Trial) -> Result<()> {
    use BlockFormat::{Q4K, Q6K, Q8_0};
    for format in BLOCK_FORMATS {
        let width = if format.block_size() == 32 { 288 } else { 768 };
        for dtype in FORMATS {
            let pair = Pair::new(trial, dtype, width, &[(34, Some(format))])?;
            pair.check(trial, &BLOCK_ROW_COUNTS, &format!("in {format:?}"))?;
        }
    }
    // Here a warp takes several turns.
    Pair::new(trial, DType::F16, 4608, &[(19, Some(Q4K))])?.check(trial, &[1, 17], "in Q4K")?;
    let parts = [(32, Some(Q4K)), (8, Some(Q4K)), (9, Some(Q6K)), (7, None), (8, Some(Q8_0))];
    let pair = Pair::new(trial, DType::BF16, 256, &parts)?.with_bias(trial)?;
    pair.check(trial, &[1, 9, 129], "in several formats")?;
    if !trial.is_small {
        let parts = [(1024, Some(Q4K)), (256, Some(Q6K))];
        Pair::new(trial, DType::BF16, 4096, &parts)?.check(trial, &[1, 8, 32, 128, 512], "in Q4K and Q6K")?;
        // This is dequantized in two slabs.
        Pair::new(trial, DType::BF16, 4096, &[(16_400, Some(Q8_0))])?.check(trial, &[129], "in Q8_0")?;
    }
    Ok(())
}

pub(super) fn served(trial: &Trial, dtype: DType, format: Option<BlockFormat>) -> Result<()> {
    let pair = Pair::new(trial, dtype, 1280, &[(34, format)])?.with_bias(trial)?;
    pair.check(trial, &BLOCK_ROW_COUNTS, "")?;
    check_embedding(trial, &pair.matrix, &pair.weight, tolerance(DType::F32), "a row")
}

pub(super) const LIMITS: StepLimits = StepLimits { max_tokens: 160, max_sequences: 16, max_context: 160 };

/// Each is a step, as the lengths of its sequences. Their adapters take turns with none. The first two are graphs, and
/// the last is past our own products.
pub(super) const ADAPTED_STEPS: [&[usize]; 3] =
    [&[1, 2, 1, 3], &[1, 16, 2, 9, 1, 1], &[1, 1, 40, 17, 8, 3, 70]];

fn check_low_rank(
    trial: &Trial,
    dtype: DType,
    width: usize,
    formats: &[(usize, Option<BlockFormat>)],
) -> Result<()> {
    let pair = Pair::new(trial, dtype, width, formats)?.with_bias(trial)?;
    let part = |seed: u64, first_output, num_outputs: usize, rank: usize, has_scale: bool| {
        let (a, b) =
            ((random(seed, &[rank, width])? / 16.0)?, (random(seed + 1, &[num_outputs, rank])? / 4.0)?);
        let scale = has_scale.then(|| random(seed + 2, &[num_outputs])).transpose()?;
        Result::Ok(LowRankPart { first_output, a, b, scale })
    };
    // The first leaves some outputs alone, and has ranks that no vector divides. The second takes its blocks two turns.
    let adapters = [
        vec![
            part(20, 2, 38, 3, true)?,
            part(30, 61, 40, 5, false)?,
            part(50, 101, 30, 9, true)?,
            part(60, 131, 7, 2, false)?,
        ],
        vec![part(40, 0, 150, 56, false)?],
        Vec::new(),
    ];
    let set =
        |parts: &Vec<_>| LowRankSet::new(trial.gpu, dtype, vec![Vec::new(), parts.clone()]).map(Arc::new);
    let (sets, inputs) =
        (adapters.iter().map(set).collect::<Result<Vec<_>>>()?, random(2, &[LIMITS.max_tokens, width])?);
    let table = load(trial.gpu, super::floats(DType::F32), &inputs)?;
    // The product is rounded, then its sum with the update, the scaled sum, and the sum with the bias.
    let (bound, case) = (pair.slack + 2.0 * tolerance(dtype), format!("{dtype:?} on {formats:?}"));
    let adapted = |rows, parts: &[LowRankPart]| {
        let x = rows_of(&inputs, rows)?;
        pair.add_bias(reference::adapt(&x, &reference::project(&x, &pair.weight)?, parts)?)
    };
    let got = pair
        .matrix
        .project(&trial.upload(&rows_of(&inputs, 0..11)?, dtype)?, Updates::Everywhere(&sets[0], 1))?;
    trial.compare(&got, &adapted(0..11, &adapters[0])?, bound, &case)?;

    for gate in [None, Some(Activation::Silu)] {
        let forward = &mut |batch: &StagedBatch| {
            let x = table.embed(batch, LIMITS.max_tokens)?.to_dtype(dtype)?;
            match gate {
                None => pair.matrix.project_to_logits(&x, Updates::OfRows(batch, 1), 150).map(Some),
                Some(gate) => {
                    pair.matrix.project_gated(trial.gpu, gate, &x, Updates::OfRows(batch, 1)).map(Some)
                }
            }
        };
        let mut runner = Runner::new(trial.gpu, LIMITS)?;
        runner.warm_up(forward)?;
        for lens in ADAPTED_STEPS {
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            for (index, &len) in lens.iter().enumerate() {
                let rows = batch.num_rows()..batch.num_rows() + len;
                batch.push(&Vec::from_iter(rows.start as u32..rows.end as u32), 0, &[[0; 10]], len);
                sets.get(index % 4).iter().for_each(|set| batch.adapt(set));
                expected.push(adapted(rows, adapters.get(index % 4).map_or(&[], Vec::as_slice))?);
            }
            let (got, expected) = (logits(runner.run(&batch, forward)?)?, Tensor::cat(&expected, 0)?);
            let case = format!("{case}, {lens:?} through {gate:?}");
            match gate {
                None => trial.compare(&got, &expected, bound, &case)?,
                Some(gate) => trial.compare(&got, &reference::gated(gate, &expected)?, 2.0 * bound, &case)?,
            }
        }
        trial.require(runner.num_graph_replays(), 2, &case)?;
    }
    Ok(())
}

pub(super) fn low_rank(trial: &Trial) -> Result<()> {
    check_low_rank(trial, DType::BF16, 4128, &[(150, None)])?;
    check_low_rank(trial, DType::F16, 64, &[(150, Some(BlockFormat::Q8_0))])?;
    check_low_rank(trial, DType::F16, 96, &[(70, None), (80, Some(BlockFormat::Q5_0))])?;
    check_low_rank(trial, DType::F16, 50, &[(150, None)])?;
    check_low_rank(trial, DType::F32, 50, &[(150, None)])
}

pub(super) fn served_low_rank(trial: &Trial, dtype: DType) -> Result<()> {
    check_low_rank(trial, dtype, 288, &[(150, None)])
}

/// The matrix has 21 rows or more.
fn check_embedding(trial: &Trial, matrix: &Matrix, weight: &Tensor, bound: f32, case: &str) -> Result<()> {
    let (mut batch, last) = (Batch::default(), weight.dim(0)? as u32 - 1);
    batch.push(&[5, 20, 0], 0, &[[0]], 2);
    batch.push(&[9], 0, &[[1]], 0);
    batch.push(&[3, 17, last + 3], 0, &[[2]], 2);
    let (mut eager, expected) = (batch.clone(), reference::embed(weight, &[20, 0, 17, last])?);
    eager.forbid_graph();
    let forward = &mut |batch: &StagedBatch| batch.keep_logit_rows(&matrix.embed(batch, 100)?).map(Some);
    let mut runner = Runner::new(trial.gpu, StepLimits { max_tokens: 8, max_sequences: 3, max_context: 16 })?;
    runner.warm_up(forward)?;
    [batch, eager]
        .iter()
        .try_for_each(|batch| trial.compare(&logits(runner.run(batch, forward)?)?, &expected, bound, case))
}

pub(super) fn served_embeddings(trial: &Trial, dtype: DType) -> Result<()> {
    [64, 1056, 50].into_iter().try_for_each(|width| {
        let weight = random(5, &[21, width])?;
        let matrix = load(trial.gpu, super::floats(dtype), &weight)?;
        check_embedding(trial, &matrix, &weight, 0.0, &format!("{dtype:?}, width {width}"))
    })
}

pub(super) fn embeddings(trial: &Trial) -> Result<()> {
    FORMATS.into_iter().try_for_each(|dtype| served_embeddings(trial, dtype))?;
    BLOCK_FORMATS.into_iter().try_for_each(|format| {
        let pair = Pair::new(trial, DType::BF16, 3 * format.block_size(), &[(21, Some(format))])?;
        check_embedding(trial, &pair.matrix, &pair.weight, tolerance(DType::F32), &format!("{format:?}"))
    })
}
