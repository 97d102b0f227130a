//! Launches `kernels/sampling.cu`: one upload of all the draws, and one token id back for each.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor, bail};

use super::{
    NONE,
    gpu::{Gpu, Grid, address, operand},
    plan::append,
};
use crate::Draw;

const THREADS: usize = 1024;

/// `Draw` in the kernel. `adjustments` and `mask` are offsets in the upload, in words.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedDraw {
    row: u32,
    /// Where the row is copied to be edited, or [`NONE`] if it is read as it is.
    scratch_row: u32,
    adjustments: u32,
    num_adjustments: u32,
    /// [`NONE`] allows every token.
    mask: u32,
    mask_len: u32,
    key_low: u32,
    key_high: u32,
    top_k: u32,
    /// `log2(e) / temperature`. Infinity takes the highest logit.
    sharpness: f32,
    top_p: f32,
    min_p: f32,
}

pub(crate) fn sample(
    gpu: &Gpu,
    logits: &Tensor,
    num_tokens: usize,
    draws: &[Draw],
) -> Result<Vec<Option<u32>>> {
    let (num_rows, stride) = logits.dims2()?;
    if num_tokens > stride || draws.iter().any(|draw| draw.row >= num_rows) {
        bail!("a draw lies outside the {num_rows} x {stride} logits");
    }
    if draws.is_empty() || num_tokens == 0 {
        return Ok(vec![None; draws.len()]);
    }

    let header_len = draws.len() * size_of::<PackedDraw>() / size_of::<u32>();
    let (mut words, mut headers, mut num_edited) = (vec![0; header_len], Vec::new(), 0);
    for draw in draws {
        let adjustments = words.len() as u32;
        words.extend(
            draw.adjustments.iter().flat_map(|it| [it.token, it.penalty.to_bits(), it.bias.to_bits()]),
        );
        let mask = draw.mask.as_deref().map(|mask| append(&mut words, mask));
        let is_edited = mask.is_some() || !draw.adjustments.is_empty();
        let is_greedy = draw.temperature == 0.0;
        headers.push(PackedDraw {
            row: draw.row as u32,
            scratch_row: if is_edited { num_edited as u32 } else { NONE },
            adjustments,
            num_adjustments: draw.adjustments.len() as u32,
            mask: mask.map_or(NONE, |mask| mask.start as u32),
            mask_len: mask.map_or(0, |mask| mask.len as u32),
            key_low: draw.key as u32,
            key_high: (draw.key >> 32) as u32,
            top_k: if draw.top_k < num_tokens { draw.top_k as u32 } else { 0 },
            sharpness: if is_greedy {
                f32::INFINITY
            } else {
                (std::f32::consts::LOG2_E / draw.temperature).min(f32::MAX)
            },
            top_p: draw.top_p,
            min_p: draw.min_p,
        });
        num_edited += usize::from(is_edited);
    }
    words[..header_len].copy_from_slice(bytemuck::cast_slice(&headers));

    let logits = operand(logits, &[num_rows, stride], DType::F32)?;
    let packed = gpu.uninitialised(words.len(), DType::U32)?;
    gpu.upload(&words, &packed, 0)?;
    let edited =
        (num_edited > 0).then(|| gpu.uninitialised((num_edited, num_tokens), DType::F32)).transpose()?;
    let scratch = edited.as_ref().map_or(Ok(0), address)?;
    let tokens = gpu.uninitialised(draws.len(), DType::U32)?;
    let grid = Grid { blocks: (draws.len(), 1), num_threads: THREADS, shared_bytes: 0 };
    let (stride, num_tokens, kernel) = (stride as u32, num_tokens as u32, gpu.kernel("sample", DType::F32)?);
    // SAFETY: the rows and the width were checked, and the kernel ignores adjustments of tokens past it.
    unsafe {
        kernel
            .launch(grid, &[&logits, &stride, &num_tokens, &address(&packed)?, &scratch, &address(&tokens)?])
    }?;
    Ok(tokens.to_vec1::<u32>()?.into_iter().map(|token| (token != NONE).then_some(token)).collect())
}
