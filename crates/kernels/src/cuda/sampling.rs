//! Launches `kernels/sampling.cu`: one upload of all the draws, and one token id back for each.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor};

use super::{
    NONE,
    gpu::{Gpu, Grid, address, operand},
    plan::append,
    transfer::Transfer,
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

/// Its buffers only grow, so that a step allocates nothing.
pub(super) struct Sampler {
    draws: Transfer,
    /// Rows of logits with their masks and adjustments applied.
    edited: Tensor,
    /// What the last draws gave. The next step may read them on the card.
    pub tokens: Transfer,
}

impl Sampler {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let (draws, tokens) = (Transfer::new(gpu, 1 << 16)?, Transfer::new(gpu, 256)?);
        Ok(Self { draws, edited: gpu.uninitialised(1, DType::F32)?, tokens })
    }

    /// Queues the draws, and the copy of their tokens to the host.
    ///
    /// # Safety
    /// The draws' rows and `num_tokens` lie within `logits`.
    pub unsafe fn draw(
        &mut self,
        gpu: &Gpu,
        logits: &Tensor,
        num_tokens: usize,
        draws: &[Draw],
    ) -> Result<()> {
        let (num_rows, stride) = logits.dims2()?;
        let logits = operand(logits, &[num_rows, stride], DType::F32)?;
        let (words, num_edited) = pack(draws, num_tokens);
        self.draws.reserve(gpu, words.len())?;
        self.tokens.reserve(gpu, draws.len())?;
        if self.edited.elem_count() < num_edited * num_tokens {
            self.edited = gpu.uninitialised(num_edited.next_power_of_two() * num_tokens, DType::F32)?;
        }
        self.draws.upload(gpu, &words)?;
        let (words, edited, tokens) =
            (address(&self.draws.device)?, address(&self.edited)?, address(&self.tokens.device)?);
        let grid = Grid { blocks: (draws.len(), 1), num_threads: THREADS, shared_bytes: 0 };
        let (stride, num_tokens) = (stride as u32, num_tokens as u32);
        // SAFETY: as the caller promises, and the kernel ignores adjustments of tokens past `num_tokens`.
        unsafe {
            gpu.launch("sample", DType::F32, grid, &[&logits, &stride, &num_tokens, &words, &edited, &tokens])
        }?;
        self.tokens.download(gpu, draws.len())
    }

    pub fn drawn(&self, gpu: &Gpu, num_draws: usize) -> Result<Vec<Option<u32>>> {
        Ok(self.tokens.wait(gpu)?[..num_draws]
            .iter()
            .map(|&token| (token != NONE).then_some(token))
            .collect())
    }
}

/// Also gives the number of draws that edit their row.
fn pack(draws: &[Draw], num_tokens: usize) -> (Vec<u32>, usize) {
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
    (words, num_edited)
}
