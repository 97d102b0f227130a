//! Matrices: their products in every format, adapters' updates of them, and their rows.

use candle_core::{DType, Result, Tensor, quantized::GgmlDType};

use super::{FORMATS, Trial, load, random, rows_of, tolerance};
use crate::{
    Activation, BLOCK_FORMATS, Batch, LowRank, LowRankPart, Matrix, Part, Rows, Runner, StepLimits, Tiles,
    dequantize, quantize, reference,
};

/// candle's quantized products round the activations to 8 bits.
const BLOCK_TOLERANCE: f32 = 0.02;

/// A matrix on the GPU, and its numbers in `f32` on the CPU.
struct Pair {
    matrix: Matrix,
    dtype: DType,
    weight: Tensor,
    bias: Option<Tensor>,
    /// The error that is allowed besides the result's rounding.
    slack: f32,
}

impl Pair {
    /// Each part is a number of rows, as floats or as blocks.
    fn new(trial: &Trial, dtype: DType, width: usize, parts: &[(usize, Option<GgmlDType>)]) -> Result<Self> {
        let (mut weights, mut readers) = (Vec::new(), Vec::new());
        for (seed, &(num_rows, format)) in (10..).zip(parts) {
            let weight = (random(seed, &[num_rows, width])? / 16.0)?;
            let bytes = format.map_or(Ok(Vec::new()), |format| quantize(format, &weight))?;
            weights.push(format.map_or(Ok(weight.clone()), |format| dequantize(format, &bytes, width))?);
            let row_bytes = bytes.len() / num_rows;
            readers.push((
                move |rows| rows_of(&weight, rows),
                move |rows: std::ops::Range<usize>| {
                    Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].to_vec())
                },
            ));
        }
        let stacked = parts.iter().zip(&readers).map(|(&(num_rows, format), (floats, blocks))| Part {
            num_rows,
            rows: format.map_or(Rows::Floats(floats), |format| Rows::Blocks(format, blocks)),
        });
        let matrix = Matrix::stack(trial.gpu, dtype, width, &stacked.collect::<Vec<_>>())?;
        let slack = if parts.iter().any(|part| part.1.is_some()) { BLOCK_TOLERANCE } else { 0.0 };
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
            let (rounded, logits) = (self.matrix.project(&x)?, self.matrix.project_to_f32(&x)?);
            trial.require((rounded.dtype(), logits.dtype()), (dtype, DType::F32), &case)?;
            trial.compare(&rounded, &expected, self.slack + tolerance(dtype), &case)?;
            trial.compare(&logits, &expected, self.slack + tolerance(DType::F32), &case)?;
            for gate in [Activation::Silu, Activation::GeluTanh] {
                if num_outputs.is_multiple_of(2) && self.slack == 0.0 {
                    let got = self.matrix.project_gated(trial.gpu, gate, &x, &[])?;
                    let case = format!("{case}, through {gate:?}");
                    trial.compare(
                        &got,
                        &reference::gated(gate, &expected)?,
                        3.0 * tolerance(dtype),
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

/// candle has one kernel for up to 8 rows and another for more. It reads past a width that 256 does not divide, and
/// past an odd number of rows.
pub(super) fn blocks(trial: &Trial) -> Result<()> {
    use GgmlDType::{Q4K, Q6K, Q8_0};
    for (format, dtype) in BLOCK_FORMATS.into_iter().zip(FORMATS.into_iter().cycle()) {
        let width = if format.block_size() == 32 { 288 } else { 768 };
        Pair::new(trial, dtype, width, &[(33, Some(format))])?.check(
            trial,
            &[1, 2, 8, 9],
            &format!("in {format:?}"),
        )?;
    }
    Pair::new(trial, DType::F16, 576, &[(130, Some(Q8_0))])?.check(trial, &[4, 33], "in Q8_0")?;
    let parts = [(32, Some(Q4K)), (8, Some(Q4K)), (9, Some(Q6K)), (7, None), (8, Some(Q8_0))];
    Pair::new(trial, DType::BF16, 256, &parts)?.with_bias(trial)?.check(
        trial,
        &[1, 9],
        "in several formats",
    )?;
    if !trial.is_small {
        let parts = [(1024, Some(Q4K)), (256, Some(Q6K))];
        Pair::new(trial, DType::BF16, 4096, &parts)?.check(trial, &[1, 8, 32, 512], "in Q4K and Q6K")?;
    }
    Ok(())
}

pub(super) fn low_rank(trial: &Trial) -> Result<()> {
    for (dtype, width, format) in [
        (DType::BF16, 1056, None),
        (DType::F16, 64, Some(GgmlDType::Q8_0)),
        (DType::F16, 96, None),
        (DType::F32, 50, None),
    ] {
        let pair = Pair::new(trial, dtype, width, &[(150, format)])?.with_bias(trial)?;
        let part = |seed: u64, first_output, num_outputs: usize, rank: usize, has_scale: bool| {
            let (a, b) =
                ((random(seed, &[rank, width])? / 16.0)?, (random(seed + 1, &[num_outputs, rank])? / 4.0)?);
            let scale = has_scale.then(|| random(seed + 2, &[num_outputs])).transpose()?;
            Result::Ok(LowRankPart { first_output, a, b, scale })
        };
        // The first leaves some outputs alone, and has ranks that no vector divides.
        let adapters =
            [vec![part(20, 0, 40, 3, true)?, part(30, 61, 89, 5, false)?], vec![part(40, 0, 150, 16, true)?]];
        let loaded =
            [LowRank::new(trial.gpu, dtype, &adapters[0])?, LowRank::new(trial.gpu, dtype, &adapters[1])?];
        // Rows without an adapter, ranges for cuBLAS, and more single rows than one launch takes.
        let ranges = [1..2, 2..3, 4..24, 24..41, 41..57, 57..73, 73..89, 90..106, 106..106];

        let x = random(2, &[108, width])?;
        let expected = reference::project(&x, &pair.weight)?;
        for (rows, parts) in ranges.iter().zip(adapters.iter().cycle()).filter(|(rows, _)| !rows.is_empty()) {
            let adapted =
                reference::adapt(&rows_of(&x, rows.clone())?, &rows_of(&expected, rows.clone())?, parts)?;
            expected.slice_set(&adapted.contiguous()?, 0, rows.start)?;
        }
        let (expected, x) = (pair.add_bias(expected)?, trial.upload(&x, dtype)?);
        let updates: Vec<_> = ranges.into_iter().zip(loaded.iter().cycle()).collect();
        // The product is rounded, then its sum with the update, the scaled sum, and the sum with the bias.
        let (bound, case) = (pair.slack + 2.0 * tolerance(dtype), format!("{dtype:?} on {format:?}"));
        trial.compare(&pair.matrix.project_adapted(&x, &updates)?, &expected, bound, &case)?;
        trial.compare(&pair.matrix.project_adapted_to_f32(&x, &updates)?, &expected, bound, &case)?;
    }
    Ok(())
}

pub(super) fn embeddings(trial: &Trial) -> Result<()> {
    let (mut batch, wanted) = (Batch::default(), [20, 0, 17, 17]);
    batch.push(&[5, 20, 0], 0, &[0], 2);
    batch.push(&[9], 0, &[1], 0);
    batch.push(&[3, 17, 17], 0, &[2], 2);
    let check = |matrix: &Matrix, weight: &Tensor, bound: f32, case: String| {
        let expected = reference::embed(weight, &wanted)?;
        trial.compare(&matrix.embed_tokens(&wanted)?, &expected, bound, &case)?;
        let mut runner =
            Runner::new(trial.gpu, StepLimits { max_tokens: 8, max_sequences: 3, max_context: 16 })?;
        // Eagerly in a bucket, as a graph, and eagerly with the batch's own rows.
        let mut eager = batch.clone();
        eager.forbid_graph();
        [&batch, &batch, &eager].into_iter().try_for_each(|batch| {
            let got =
                runner.run(batch, &mut |batch| batch.keep_logit_rows(&matrix.embed(batch)?).map(Some))?;
            trial.compare(&super::model::logits(got)?, &expected, bound, &case)
        })
    };
    for dtype in FORMATS {
        for width in [64, 1056, 50] {
            let weight = random(5, &[21, width])?;
            check(
                &load(trial.gpu, super::floats(dtype), &weight)?,
                &weight,
                0.0,
                format!("{dtype:?}, width {width}"),
            )?;
        }
    }
    BLOCK_FORMATS.into_iter().try_for_each(|format| {
        let pair = Pair::new(trial, DType::BF16, 3 * format.block_size(), &[(21, Some(format))])?;
        check(&pair.matrix, &pair.weight, tolerance(DType::F32), format!("{format:?}"))
    })
}
