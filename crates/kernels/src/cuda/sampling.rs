//! Launches `kernels/sampling.cu`: one upload of the draws and queries, and one download of their few results.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result};

use super::{
    CardArray, NONE,
    gpu::{Address, Gpu, Grid},
    memory::Purpose,
    plan::append,
    transfer::Transfer,
};
use crate::spec::{Draw, Logprobs, MAX_TOP_LOGPROBS, Query, Sampled, Scored, StepLimits};

const THREADS: usize = 1024;
/// An upload takes no further draw once it has this many words. Only penalties on very long texts reach it.
const UPLOAD_WORDS: usize = 1 << 20;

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

/// `Query` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedQuery {
    row: u32,
    token: u32,
    /// The draw that gives the token, or [`NONE`].
    draw: u32,
    num_top: u32,
    num_tokens: u32,
    /// Where its logprob goes among the results. Each alternative's id and logprob follow.
    result: u32,
}

fn num_result_words(num_top: usize) -> usize {
    1 + 2 * num_top
}

pub(super) struct Sampler {
    requests: Transfer,
    /// The last draws' tokens, which the next step may read on the card, and then the queries' answers.
    results: Transfer,
    num_draws: usize,
    queries: Vec<PackedQuery>,
}

impl Sampler {
    pub fn new(gpu: &Arc<Gpu>, limits: StepLimits) -> Result<Self> {
        let num_results = limits.max_logit_rows() * (1 + num_result_words(MAX_TOP_LOGPROBS));
        let (requests, results) = (Transfer::new(gpu, 1 << 16)?, Transfer::new(gpu, num_results)?);
        Ok(Self { requests, results, num_draws: 0, queries: Vec::new() })
    }

    pub fn tokens(&self) -> Address {
        self.results.address(0)
    }

    /// Takes the memory for any sampling from logits like these within the limits.
    pub fn reserve(&mut self, logits: &CardArray, limits: StepLimits) -> Result<()> {
        let records = limits.max_logit_rows() * (size_of::<PackedDraw>() + size_of::<PackedQuery>()) / 4;
        // The draw that fills an upload may have an adjustment of three words for every token, and a mask.
        self.requests.reserve(records + UPLOAD_WORDS + 4 * logits.width + 4)?;
        logits.gpu().load_kernels(&["sample", "logprobs"], DType::F32)?;
        logits.temporary(Purpose::Scratch, (limits.max_sequences, logits.width), DType::F32).map(drop)
    }

    /// Queues the draws and the queries, and the copy of their results to the host.
    ///
    /// # Safety
    /// They and `num_tokens` lie within `logits`, and the queries within the draws.
    pub unsafe fn sample(
        &mut self,
        logits: &CardArray,
        num_tokens: usize,
        draws: &[Draw],
        queries: &[Query],
    ) -> Result<()> {
        let (gpu, rows) = (logits.gpu(), logits.operand((logits.num_rows, logits.width), DType::F32)?);
        let (width, mut num_results) = (logits.width as u32, draws.len());
        (self.num_draws, self.queries) = (draws.len(), pack_queries(queries, &mut num_results));
        self.results.reserve(num_results)?;
        let grid = |num_blocks| Grid { blocks: (num_blocks, 1), num_threads: THREADS, shared_bytes: 0 };

        let mut num_drawn = 0;
        let packed_queries = loop {
            let (mut words, num_packed, num_edited) = pack_draws(&draws[num_drawn..], num_tokens);
            let packed_queries = append(&mut words, &self.queries);
            self.requests.reserve(words.len())?;
            self.requests.upload(&words)?;
            let edited = logits.temporary(Purpose::Scratch, (num_edited, num_tokens), DType::F32)?;
            let (words, tokens) = (self.requests.address(0), self.results.address(num_drawn));
            let (num_tokens, edited) = (num_tokens as u32, edited.address());
            // SAFETY: as the caller promises, and the kernel ignores adjustments of tokens past `num_tokens`.
            unsafe {
                gpu.launch(
                    "sample",
                    DType::F32,
                    grid(num_packed),
                    &[&rows, &width, &num_tokens, &words, &edited, &tokens],
                )
            }?;
            num_drawn += num_packed;
            if num_drawn == draws.len() {
                break self.requests.address(packed_queries.start);
            }
        };
        // SAFETY: as the caller promises, and the results have room for every answer.
        unsafe {
            gpu.launch(
                "logprobs",
                DType::F32,
                grid(queries.len()),
                &[&rows, &width, &packed_queries, &self.tokens()],
            )
        }?;
        self.results.download(num_results)
    }

    pub fn sampled(&self) -> Result<Sampled> {
        let results = self.results.wait()?;
        let tokens = results[..self.num_draws].iter().map(|&token| (token != NONE).then_some(token));
        let logprobs = self.queries.iter().map(|query| {
            let words = &results[query.result as usize..][..num_result_words(query.num_top as usize)];
            let top = words[1..].chunks(2).filter(|pair| pair[0] != NONE);
            let top = top.map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
            Logprobs { logprob: f32::from_bits(words[0]), top }
        });
        Ok(Sampled { tokens: tokens.collect(), logprobs: logprobs.collect() })
    }
}

/// Their answers go after the `num_results` there are, which grows by them.
fn pack_queries(queries: &[Query], num_results: &mut usize) -> Vec<PackedQuery> {
    let packed = queries.iter().map(|query| {
        let (token, draw) = match query.scored {
            Scored::Token(token) => (token, NONE),
            Scored::Drawn(index) => (NONE, index as u32),
        };
        let [row, num_top, num_tokens, result] =
            [query.row, query.num_top, query.num_tokens, *num_results].map(|it| it as u32);
        *num_results += num_result_words(query.num_top);
        PackedQuery { row, token, draw, num_top, num_tokens, result }
    });
    packed.collect()
}

/// Packs the first draws, as many as one upload takes. Also gives their number, and how many of them edit their row.
fn pack_draws(draws: &[Draw], num_tokens: usize) -> (Vec<u32>, usize, usize) {
    let header_len = draws.len() * size_of::<PackedDraw>() / size_of::<u32>();
    let (mut words, mut headers, mut num_edited) = (vec![0; header_len], Vec::new(), 0);
    for draw in draws {
        if words.len() >= header_len + UPLOAD_WORDS {
            break;
        }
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
    let header_words: &[u32] = bytemuck::cast_slice(&headers);
    words[..header_words.len()].copy_from_slice(header_words);
    (words, headers.len(), num_edited)
}
