//! Every kernel again in plain candle operations: slow, on the CPU, for any shape.

use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor};

use crate::spec::{
    Activation, Attention, BLOCK_SIZE, CLAMPED_LIMIT, CLAMPED_SLOPE, CONVOLUTION_WIDTH, DeltaHeads, Draw,
    GateKind, Gates, Heads, LENGTH_EPS, LowRankPart, Norm, Projections, Rotation, Routing, Sequences,
    TAIL_LEN, Unary, uniform,
};

/// `[rows, inputs]` times the transpose of `[outputs, inputs]`.
pub fn project(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.matmul(&weight.t()?)
}

/// Changes `y`, the product of `x` with a matrix, as an adapter does. All have one dtype and device.
pub fn adapt(x: &Tensor, y: &Tensor, parts: &[LowRankPart]) -> Result<Tensor> {
    parts.iter().try_fold(y.clone(), |y, part| {
        let outputs = part.first_output..part.first_output + part.b.dim(0)?;
        let sum = (y.narrow(1, outputs.start, outputs.len())? + project(&project(x, &part.a)?, &part.b)?)?;
        let sum = part.scale.iter().try_fold(sum, |sum, scale| sum.broadcast_mul(scale))?;
        y.slice_assign(&[0..y.dim(0)?, outputs], &sum)
    })
}

pub fn embed(weight: &Tensor, tokens: &[u32]) -> Result<Tensor> {
    weight.index_select(&Tensor::new(tokens, weight.device())?, 0)?.to_dtype(DType::F32)
}

/// Normalises the last dimension of the `f32` tensor `x`.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    let root_mean_square = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    x.broadcast_div(&root_mean_square)?.broadcast_mul(weight)
}

pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    rms_norm(&x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?, weight, eps)?.broadcast_add(bias)
}

pub fn map(function: Unary, x: &Tensor) -> Result<Tensor> {
    match function {
        Unary::Gelu => x.gelu_erf(),
        Unary::GeluTanh => x.gelu(),
        Unary::Clamp(least, most) => x.clamp(least, most),
    }
}

pub fn gated(activation: Activation, gate_up: &Tensor) -> Result<Tensor> {
    let halves = gate_up.to_dtype(DType::F32)?.chunk(2, 1)?;
    activate(activation, &halves[0], &halves[1])?.to_dtype(gate_up.dtype())
}

fn activate(activation: Activation, gates: &Tensor, ups: &Tensor) -> Result<Tensor> {
    match activation {
        Activation::Silu => gates.silu()? * ups,
        Activation::GeluTanh => gates.gelu()? * ups,
        Activation::ClampedSwiglu => {
            let (gates, ups) = (gates.minimum(CLAMPED_LIMIT)?, ups.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT)?);
            candle_nn::ops::sigmoid(&(&gates * f64::from(CLAMPED_SLOPE))?)? * gates * (ups + 1.0)?
        }
    }
}

/// Multiplies each element of `x` by its gate in `source`. Both are `f32`.
pub fn apply_gates(x: &Tensor, source: &Tensor, gates: Gates) -> Result<Tensor> {
    let runs = (0..x.dim(1)? / gates.run_len)
        .map(|run| source.narrow(1, gates.first_column + run * gates.stride, gates.run_len));
    let own = Tensor::cat(&runs.collect::<Result<Vec<_>>>()?, 1)?;
    match gates.kind {
        GateKind::Sigmoid => x * candle_nn::ops::sigmoid(&own)?,
        GateKind::Activated(activation) => activate(activation, &own, x),
        GateKind::Reversed(activation) => activate(activation, x, &own),
    }
}

/// The gated delta rule over all of one sequence, token by token, without its norm and its gate. All are `f32`, and
/// laid out as [`DeltaRule::new`](crate::DeltaRule::new) takes them.
pub fn delta_rule(
    heads: DeltaHeads,
    inputs: &Tensor,
    convolution: &Tensor,
    rates: &Tensor,
    biases: &Tensor,
) -> Result<Tensor> {
    let DeltaHeads { num_key, num_value, key_dim, value_dim, .. } = heads;
    let (len, num_channels, device) = (inputs.dim(0)?, heads.num_channels(), inputs.device());
    let padded = inputs.narrow(1, heads.output_width(), num_channels)?.pad_with_zeros(0, TAIL_LEN, 0)?;
    let taps = (0..CONVOLUTION_WIDTH).map(|tap| padded.narrow(0, tap, len));
    let mixed =
        Tensor::stack(&taps.collect::<Result<Vec<_>>>()?, 2)?.broadcast_mul(convolution)?.sum(2)?.silu()?;

    let key_head = |head| if heads.is_tiled { head % num_key } else { head / heads.group_size() } as u32;
    let key_heads = Tensor::from_iter((0..num_value).map(key_head), device)?;
    // [tokens, value heads, 1, key size]
    let unit = |first_column: usize| {
        let x = mixed.narrow(1, first_column, num_key * key_dim)?.reshape((len, num_key, 1, key_dim))?;
        let length = (x.sqr()?.sum_keepdim(3)? + f64::from(LENGTH_EPS))?.sqrt()?;
        x.broadcast_div(&length)?.index_select(&key_heads, 1)
    };
    let (queries, keys) = ((unit(0)? / (key_dim as f64).sqrt())?, unit(num_key * key_dim)?);
    let values = mixed
        .narrow(1, 2 * num_key * key_dim, heads.output_width())?
        .reshape((len, num_value, 1, value_dim))?;
    let scalars = inputs.narrow(1, heads.output_width() + num_channels, 2 * num_value)?.chunk(2, 1)?;
    let strengths = candle_nn::ops::sigmoid(&scalars[0].contiguous()?)?.reshape((len, num_value, 1, 1))?;
    let softplus = (scalars[1].broadcast_add(biases)?.exp()? + 1.0)?.log()?;
    let decays = softplus.broadcast_mul(rates)?.exp()?.reshape((len, num_value, 1, 1))?;

    let (mut state, mut outputs) =
        (Tensor::zeros((num_value, key_dim, value_dim), DType::F32, device)?, Vec::new());
    for token in 0..len {
        let (key, decayed) = (keys.get(token)?, state.broadcast_mul(&decays.get(token)?)?);
        let delta = (values.get(token)? - key.matmul(&decayed)?)?.broadcast_mul(&strengths.get(token)?)?;
        state = (decayed + key.t()?.broadcast_mul(&delta)?)?;
        outputs.push(queries.get(token)?.matmul(&state)?.flatten_all()?);
    }
    Tensor::stack(&outputs, 0)
}

/// The weight of every expert for every row, `[rows, experts]` as `logits` is. It is 0 for those that are not chosen.
pub fn route(routing: Routing, logits: &Tensor) -> Result<Tensor> {
    let shares = candle_nn::ops::softmax(logits, 1)?;
    let chosen = logits.arg_sort_last_dim(false)?.narrow(1, 0, routing.num_chosen)?.contiguous()?;
    let weights = shares.zeros_like()?.scatter(&chosen, &shares.gather(&chosen, 1)?, 1)?;
    if routing.is_normalised { weights.broadcast_div(&weights.sum_keepdim(1)?) } else { Ok(weights) }
}

/// A KV cache as two `[slots, kv heads, dim]` tensors.
pub(crate) struct KvSlots {
    heads: Heads,
    keys: Tensor,
    values: Tensor,
}

impl KvSlots {
    pub fn new(dtype: DType, heads: Heads, num_blocks: usize) -> Result<Self> {
        let zeros = || Tensor::zeros((num_blocks * BLOCK_SIZE, heads.num_kv, heads.dim), dtype, &Device::Cpu);
        Ok(Self { heads, keys: zeros()?, values: zeros()? })
    }

    pub fn wipe(&mut self, block: u32) -> Result<()> {
        let zeros = self.keys.narrow(0, 0, BLOCK_SIZE)?.zeros_like()?;
        [&self.keys, &self.values]
            .iter()
            .try_for_each(|cache| cache.slice_set(&zeros, 0, block as usize * BLOCK_SIZE))
    }

    /// Gives the rotated queries, `f32` `[rows, query heads, dim]`.
    pub fn rotate_and_write(
        &mut self,
        qkv: &Tensor,
        rotation: Rotation<Tensor>,
        attention: Attention,
        batch: &Sequences,
    ) -> Result<Tensor> {
        let Heads { num_query, num_kv, dim } = self.heads;
        let heads = |heads: Range<usize>, norm: Option<&Norm<Tensor>>| {
            let heads = heads.map(|head| qkv.narrow(1, attention.first_column(head), dim));
            let heads = Tensor::stack(&heads.collect::<Result<Vec<_>>>()?, 1)?.to_dtype(DType::F32)?;
            norm.map_or(Ok(heads.clone()), |norm| rms_norm(&heads, norm.weight, norm.eps))
        };
        let axes = rotation.axes.map_or(Ok(vec![0_u32; rotation.table.dim(1)? / 2]), Tensor::to_vec1)?;
        let along = |row: &[u32; 3]| Vec::from_iter(axes.iter().chain(&axes).map(|&axis| row[axis as usize]));
        let coordinates = Tensor::new(Vec::from_iter(batch.coordinates.iter().map(along)), &Device::Cpu)?;
        let angles = rotation.table.gather(&coordinates, 0)?.unsqueeze(1)?.chunk(2, 2)?;
        let rotate = |x: &Tensor| {
            let (cos, sin, (num_rows, num_heads, _)) = (&angles[0], &angles[1], x.dims3()?);
            let [firsts, seconds] = [0, rotation.distance].map(|start| x.narrow(2, start, cos.dim(2)?));
            let (firsts, seconds, place) =
                (firsts?, seconds?, |start| [0..num_rows, 0..num_heads, start..start + cos.dims()[2]]);
            x.slice_assign(&place(0), &(firsts.broadcast_mul(cos)? - seconds.broadcast_mul(sin)?)?)?
                .slice_assign(
                    &place(rotation.distance),
                    &(seconds.broadcast_mul(cos)? + firsts.broadcast_mul(sin)?)?,
                )
        };
        let queries = heads(0..num_query, rotation.norms[0].as_ref())?;
        if attention.projections == Projections::Q {
            return rotate(&queries);
        }
        let (first_value, ones) = (num_query + num_kv, Tensor::ones(dim, DType::F32, &Device::Cpu)?);
        let keys = heads(num_query..first_value, rotation.norms[1].as_ref())?;
        let values = heads(
            first_value..first_value + num_kv,
            attention.value_eps.map(|eps| Norm { weight: &ones, eps }).as_ref(),
        )?;
        for (cache, new) in [(&self.keys, rotate(&keys)?), (&self.values, values)] {
            let new = new.contiguous()?.to_dtype(cache.dtype())?;
            for (row, slot) in batch.slots(attention.cache_group).enumerate() {
                cache.slice_set(&new.narrow(0, row, 1)?, 0, slot)?;
            }
        }
        rotate(&queries)
    }

    /// Gives `f32` `[rows, query heads * dim]`.
    pub fn attend(
        &self,
        queries: &Tensor,
        sinks: Option<&Tensor>,
        attention: Attention,
        batch: &Sequences,
    ) -> Result<Tensor> {
        let Heads { num_query, num_kv, dim } = self.heads;
        let device = queries.device();
        let kv_head_of: Vec<u32> = (0..num_query).map(|head| (head / (num_query / num_kv)) as u32).collect();
        let kv_head_of = Tensor::new(kv_head_of, device)?;
        let mut outputs = Vec::new();
        for span in &batch.spans {
            let (num_rows, seen) =
                (span.rows.len(), attention.first_key(span.positions().start)..span.context_len);
            let slots = seen.clone().map(|at| span.slot(attention.cache_group, at) as u32);
            let slots = Tensor::from_iter(slots, device)?;
            // [query heads, context, dim]
            let gather = |cache: &Tensor| {
                let heads = cache.index_select(&slots, 0)?.index_select(&kv_head_of, 1)?;
                heads.to_dtype(DType::F32)?.transpose(0, 1)?.contiguous()
            };
            let own = queries.narrow(0, span.rows.start, num_rows)?.transpose(0, 1)?.contiguous()?;
            let scores = (own.matmul(&gather(&self.keys)?.t()?)? * f64::from(attention.scale))?;
            let mask = span.rows.clone().flat_map(|row| {
                let visible = batch.visible(row, attention);
                seen.clone().map(move |at| if visible.contains(&at) { 0.0 } else { f32::NEG_INFINITY })
            });
            let mask = Tensor::from_iter(mask, device)?.reshape((num_rows, seen.len()))?;
            let scores = scores.broadcast_add(&mask)?;
            let sinks = sinks
                .map(|sinks| sinks.reshape((num_query, 1, 1))?.broadcast_as((num_query, num_rows, 1)))
                .transpose()?;
            let scores = Tensor::cat(&Vec::from_iter([scores].into_iter().chain(sinks)), 2)?.contiguous()?;
            let weights =
                candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(2, 0, seen.len())?.contiguous()?;
            let output = weights.matmul(&gather(&self.values)?)?;
            outputs.push(output.transpose(0, 1)?.reshape((num_rows, num_query * dim))?);
        }
        Tensor::cat(&outputs, 0)
    }
}

/// One draw, by sorting the whole row.
pub fn sample(logits: &[f32], draw: &Draw) -> Option<u32> {
    let mut logits = logits.to_vec();
    for change in &draw.adjustments {
        if let Some(logit) = logits.get_mut(change.token as usize) {
            *logit =
                if *logit > 0.0 { *logit / change.penalty } else { *logit * change.penalty } + change.bias;
        }
    }
    let allowed = |id: u32| {
        draw.mask
            .as_ref()
            .is_none_or(|mask| mask.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1))
    };
    let mut kept: Vec<(u32, f32)> =
        (0..).zip(logits).filter(|&(id, logit)| allowed(id) && logit > f32::NEG_INFINITY).collect();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (likeliest, highest) = *kept.first()?;
    if draw.temperature == 0.0 {
        return Some(likeliest);
    }
    let weight = |logit: f32| (f64::from(logit - highest) / f64::from(draw.temperature)).exp();
    if let Some(&(_, floor)) = draw.top_k.checked_sub(1).and_then(|last| kept.get(last)) {
        kept.retain(|token| token.1 >= floor);
    }
    let mut missing = f64::from(draw.top_p) * kept.iter().map(|token| weight(token.1)).sum::<f64>();
    let last = kept.iter().find(|token| {
        missing -= weight(token.1);
        missing <= 0.0
    });
    let floor = last.map_or(f32::NEG_INFINITY, |token| token.1);
    kept.retain(|token| token.1 >= floor && weight(token.1) >= f64::from(draw.min_p));
    let time = |&(id, logit): &(u32, f32)| -(-f64::from(uniform(draw.key, id))).ln_1p() / weight(logit);
    kept.iter().min_by(|a, b| time(a).total_cmp(&time(b))).map(|token| token.0)
}
