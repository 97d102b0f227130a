//! Mixtures of experts, against running every expert on every row.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{
    FORMATS, Trial, floats, load,
    model::logits,
    products::{ADAPTED_STEPS, LIMITS, RandomPart},
    random, rows_of, tolerance,
};
use crate::{
    Activation, Array, BLOCK_FORMATS, Batch, BlockFormat, ExpertParts, Experts, LowRankPart, LowRankSet,
    Mixture, Routing, Runner, StagedBatch, Updates, reference,
};

/// An adapter's parts for each matrix: every expert's `gate | up`, and then every `down`.
type Changes = Vec<Vec<LowRankPart>>;

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    routing: Routing,
    hidden_size: usize,
    width: usize,
    /// Of gate, up and down.
    formats: [Option<BlockFormat>; 3],
    /// Whether it has biases, scales and the activation of gpt-oss.
    has_extras: bool,
}

impl Case {
    fn activation(self) -> Activation {
        if self.has_extras { Activation::ClampedSwiglu } else { Activation::Silu }
    }

    /// The biases of `gate | up` and of `down`, and the scales, each by expert.
    fn extras(self) -> Result<[Tensor; 3]> {
        let of = |seed, width| random(seed, &[self.routing.num_experts, width]);
        Ok([(of(5, 2 * self.width)? * 4.0)?, of(6, self.hidden_size)?, of(7, 1)?])
    }
}

/// Experts on the device, and their gate, up and down on the CPU.
struct Twins {
    case: Case,
    experts: Experts,
    weights: Vec<[RandomPart; 3]>,
}

impl Twins {
    fn new(trial: &Trial, case: Case) -> Result<Self> {
        let Case { dtype, routing, hidden_size, width, formats: [gate, up, down], .. } = case;
        let mut weights = Vec::new();
        for seed in (10..).step_by(3).take(routing.num_experts) {
            weights.push([
                RandomPart::new(seed, width, hidden_size, gate)?,
                RandomPart::new(seed + 1, width, hidden_size, up)?,
                RandomPart::new(seed + 2, hidden_size, width, down)?,
            ]);
        }
        let parts = weights.iter().map(|[gate, up, down]| ExpertParts {
            gate_up: vec![gate.part(), up.part()],
            down: vec![down.part()],
        });
        let mixture = Mixture { routing, width, activation: case.activation() };
        let experts = Experts::load(trial.gpu, dtype, mixture, hidden_size, &parts.collect::<Vec<_>>())?;
        let [gate_up, down, scales] = case.extras()?;
        let experts = if case.has_extras {
            experts.with_biases(&gate_up, &down)?.with_scales(&scales)?
        } else {
            experts
        };
        Ok(Self { case, experts, weights })
    }

    /// No two of a row are equal. Every row prefers the last expert, which so gets more tiles than the others.
    fn router_logits(&self, num_rows: usize) -> Result<Tensor> {
        let (Routing { num_experts, has_shared, .. }, mut generator) =
            (self.case.routing, StdRng::seed_from_u64(4));
        let mut all = Vec::new();
        for _ in 0..num_rows {
            let mut row =
                Vec::from_iter((0..num_experts).map(|rank| 3.0 * rank as f32 / num_experts as f32 - 2.5));
            row[..num_experts - 1].shuffle(&mut generator);
            all.extend(row);
            all.extend(has_shared.then(|| generator.random_range(-16..16) as f32 / 8.0));
        }
        Tensor::from_vec(all, (num_rows, ()), &Device::Cpu)
    }

    /// A shared expert gives its input back.
    fn forward(&self, x: &Array, logits: &Array, updates: Updates) -> Result<Array> {
        self.experts.forward(x, logits, self.case.routing.has_shared.then_some(x), updates)
    }

    fn expected(&self, x: &Tensor, logits: &Tensor, changes: Option<&Changes>) -> Result<Tensor> {
        let routing @ Routing { num_experts, has_shared, .. } = self.case.routing;
        let shares = reference::route(routing, &logits.narrow(1, 0, num_experts)?.contiguous()?)?;
        let mut sum = match has_shared {
            true => {
                x.broadcast_mul(&candle_nn::ops::sigmoid(&logits.narrow(1, num_experts, 1)?.contiguous()?)?)?
            }
            false => x.zeros_like()?,
        };
        let project = |x: &Tensor, weight: &Tensor, number: usize| {
            reference::adapt(x, &reference::project(x, weight)?, changes.map_or(&[], |all| &all[number]))
        };
        let extras = self.case.has_extras.then(|| self.case.extras()).transpose()?;
        for (expert, [gate, up, down]) in self.weights.iter().enumerate() {
            let extra = |index: usize, otherwise: f32| match &extras {
                Some(extras) => extras[index].get(expert),
                None => Tensor::new(otherwise, &Device::Cpu),
            };
            let gate_up = project(x, &Tensor::cat(&[&gate.weight, &up.weight], 0)?, expert)?;
            let inner = reference::gated(self.case.activation(), &gate_up.broadcast_add(&extra(0, 0.0)?)?)?;
            let result = project(&inner, &down.weight, self.weights.len() + expert)?;
            let result = result.broadcast_add(&extra(1, 0.0)?)?.broadcast_mul(&extra(2, 1.0)?)?;
            sum = (sum + result.broadcast_mul(&shares.narrow(1, expert, 1)?)?)?;
        }
        Ok(sum)
    }

    /// Each of the two products and the sum is rounded, and so are blocks as they are multiplied: on a GPU the weights to
    /// the activations' format, and on a CPU the activations to bytes.
    fn bound(&self, trial: &Trial) -> f32 {
        match self.case.formats.iter().any(Option::is_some) {
            true if !trial.gpu.is_gpu() => 3.0 * tolerance(DType::BF16),
            true => 3.0 * tolerance(self.case.dtype),
            false => 2.0 * tolerance(self.case.dtype),
        }
    }

    fn activation_dtype(&self, trial: &Trial) -> DType {
        trial.gpu.activation_dtype(floats(self.case.dtype))
    }

    fn check(&self, trial: &Trial, row_counts: &[usize]) -> Result<()> {
        row_counts.iter().try_for_each(|&num_rows| {
            let (x, logits) = (random(2, &[num_rows, self.case.hidden_size])?, self.router_logits(num_rows)?);
            let uploaded = trial.upload(&x, self.activation_dtype(trial))?;
            let got = self.forward(&uploaded, &trial.upload(&logits, DType::F32)?, Updates::None)?;
            let case = format!("{num_rows} rows of {:?}", self.case);
            trial.compare(&got, &self.expected(&x, &logits, None)?, self.bound(trial), &case)
        })
    }

    /// It leaves out every third matrix, and has a part of its own for `up` in every other expert.
    fn random_changes(&self, seed: u64, rank: usize) -> Result<Changes> {
        let Case { routing: Routing { num_experts, .. }, hidden_size, width, .. } = self.case;
        let changes = (0..2 * num_experts).map(|number| {
            let part = |first_output: usize, num_outputs: usize, num_inputs: usize| {
                let seed = seed + 1000 * number as u64 + first_output as u64;
                let a = (random(seed, &[rank, num_inputs])? / 16.0)?;
                let b = (random(seed + 1, &[num_outputs, rank])? / 4.0)?;
                let scale = (first_output > 0).then(|| random(seed + 2, &[num_outputs])).transpose()?;
                Ok(LowRankPart { first_output, a, b, scale })
            };
            let parts = match number {
                _ if number % 3 == 1 => vec![],
                _ if number >= num_experts => vec![part(0, hidden_size, width)],
                _ if number % 2 == 0 => vec![part(0, width, hidden_size), part(width, width, hidden_size)],
                _ => vec![part(0, 2 * width, hidden_size)],
            };
            parts.into_iter().collect()
        });
        changes.collect()
    }

    /// Whole steps, some of them graphs, whose sequences take turns with two adapters and none.
    fn check_steps(&self, trial: &Trial) -> Result<()> {
        let changes = [self.random_changes(20, 3)?, self.random_changes(30, 16)?];
        let set = |own: &Changes| LowRankSet::new(trial.gpu, self.case.dtype, own.clone()).map(Arc::new);
        let sets = [set(&changes[0])?, set(&changes[1])?];
        let inputs = random(2, &[LIMITS.max_tokens, self.case.hidden_size])?;
        let router_logits = self.router_logits(LIMITS.max_tokens)?;
        let [input_table, logit_table] =
            [&inputs, &router_logits].map(|it| load(trial.gpu, floats(DType::F32), it));
        let (input_table, logit_table) = (input_table?, logit_table?);
        let forward = &mut |batch: &StagedBatch| {
            let x = input_table.embed(batch, LIMITS.max_tokens)?.to_dtype(self.activation_dtype(trial))?;
            let logits = logit_table.embed(batch, LIMITS.max_tokens)?;
            self.forward(&x, &logits, Updates::OfRows(batch, 0)).map(Some)
        };
        let mut runner = Runner::new(trial.gpu, LIMITS)?;
        runner.warm_up(forward)?;
        for (lens, has_adapters) in
            ADAPTED_STEPS.map(|lens| (lens, true)).into_iter().chain([(&[1, 4][..], false)])
        {
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            for (index, &len) in lens.iter().enumerate() {
                let (rows, adapter) =
                    (batch.num_rows()..batch.num_rows() + len, if has_adapters { index % 3 } else { 2 });
                batch.push(&Vec::from_iter(rows.start as u32..rows.end as u32), 0, &[[0; 10]], len);
                sets.get(adapter).iter().for_each(|set| batch.adapt(set));
                let (x, logits) = (rows_of(&inputs, rows.clone())?, rows_of(&router_logits, rows)?);
                expected.push(self.expected(&x, &logits, changes.get(adapter))?);
            }
            let (got, case) = (logits(runner.run(&batch, forward)?)?, format!("{lens:?} of {:?}", self.case));
            // The products are rounded once more, before the updates.
            trial.compare(&got, &Tensor::cat(&expected, 0)?, 2.0 * self.bound(trial), &case)?;
        }
        trial.require(
            runner.num_graph_replays(),
            if trial.gpu.is_gpu() { 3 } else { 0 },
            "graphs with experts",
        )
    }
}

const FEW: Routing = Routing { num_experts: 5, num_chosen: 2, is_normalised: true, has_shared: true };
/// With [`FEW`], each size of tile.
const ROW_COUNTS: [usize; 3] = [1, 11, 37];

fn of_floats(dtype: DType, routing: Routing) -> Case {
    Case { dtype, routing, hidden_size: 72, width: 24, formats: [None; 3], has_extras: false }
}

fn of_blocks(dtype: DType, format: BlockFormat) -> Case {
    let formats = [Some(format), Some(format), Some(BlockFormat::Q8_0)];
    Case { dtype, routing: FEW, hidden_size: 256, width: 32, formats, has_extras: false }
}

pub(super) fn mixtures(trial: &Trial) -> Result<()> {
    use BlockFormat::{Q4_1, Q4K, Q6K, Q8_0};
    let check = |case, row_counts: &[usize]| Twins::new(trial, case)?.check(trial, row_counts);
    // A CPU holds floats in one format and multiplies in another, which its own tests cover.
    for dtype in FORMATS.into_iter().filter(|&dtype| trial.gpu.is_gpu() || dtype == DType::F32) {
        // More experts than a warp has lanes.
        check(
            of_floats(
                dtype,
                Routing { num_experts: 70, num_chosen: 9, is_normalised: false, has_shared: false },
            ),
            &[1, 5],
        )?;
        // No vector divides these widths.
        check(Case { hidden_size: 50, width: 22, has_extras: true, ..of_floats(dtype, FEW) }, &[1, 11])?;
        check(Case { has_extras: true, ..of_floats(dtype, FEW) }, &ROW_COUNTS)?;
        let twins = Twins::new(trial, of_floats(dtype, FEW))?;
        twins.check(trial, &ROW_COUNTS)?;
        twins.check_steps(trial)?;
    }
    check(
        of_floats(
            DType::F32,
            Routing { num_experts: 32, num_chosen: 32, is_normalised: true, has_shared: false },
        ),
        &[2],
    )?;
    check(
        of_floats(
            DType::F32,
            Routing { num_experts: 1024, num_chosen: 1, is_normalised: false, has_shared: false },
        ),
        &[2],
    )?;
    for format in BLOCK_FORMATS {
        FORMATS.into_iter().try_for_each(|dtype| check(of_blocks(dtype, format), &[2, 21]))?;
    }
    let mixed =
        Case { formats: [Some(Q4K), Some(Q6K), Some(Q4_1)], has_extras: true, ..of_blocks(DType::F16, Q4K) };
    check(mixed, &ROW_COUNTS)?;
    Twins::new(trial, Case { hidden_size: 64, ..of_blocks(DType::F16, Q8_0) })?.check_steps(trial)?;
    if !trial.is_small {
        let routing = Routing { num_experts: 32, num_chosen: 8, is_normalised: true, has_shared: false };
        let large = Case {
            dtype: DType::BF16,
            routing,
            hidden_size: 2048,
            width: 768,
            formats: [None; 3],
            has_extras: false,
        };
        check(large, &[1, 32, 512])?;
        check(Case { formats: [Some(Q4K), Some(Q4K), Some(Q6K)], ..large }, &[1, 32, 512])?;
    }
    Ok(())
}

pub(super) fn served(trial: &Trial, dtype: DType, routing: Routing, formats: &[BlockFormat]) -> Result<()> {
    Twins::new(trial, Case { has_extras: true, ..of_floats(dtype, routing) })?.check(trial, &[1, 3])?;
    let twins = Twins::new(trial, of_floats(dtype, FEW))?;
    twins.check(trial, &ROW_COUNTS)?;
    twins.check_steps(trial)?;
    formats.iter().try_for_each(|&format| Twins::new(trial, of_blocks(dtype, format))?.check(trial, &[2, 21]))
}
