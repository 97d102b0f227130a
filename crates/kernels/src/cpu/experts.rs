//! Chooses each row's experts, brings the rows of each expert together, and adds up the experts' results.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::{
    Cpu, Shared, output,
    pointwise::TASK_ROWS,
    simd::{self, Kernel, Simd},
    with_slice,
};
use crate::spec::Routing;

/// A pair is a row and one of its experts. The pairs are in the order of their experts, and then of their rows.
pub struct Choices {
    num_chosen: usize,
    /// By pair.
    rows: Vec<usize>,
    /// Each expert that was chosen, with its pairs.
    groups: Vec<(usize, Range<usize>)>,
    /// By row and then by choice.
    chosen: Vec<Chosen>,
    /// By row, if there is a shared expert.
    shared_logits: Vec<f32>,
}

struct Chosen {
    expert: usize,
    weight: f32,
    pair: usize,
}

/// One row's experts, the best first. `ranking` is scratch.
fn choose(routing: Routing, logits: &[f32], ranking: &mut Vec<usize>) -> impl Iterator<Item = Chosen> {
    let best_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    ranking.clear();
    ranking.extend(0..logits.len());
    ranking.select_nth_unstable_by(routing.num_chosen - 1, best_first);
    ranking[..routing.num_chosen].sort_unstable_by(best_first);

    let highest = logits[ranking[0]];
    let share = move |expert: &usize| (logits[*expert] - highest).exp();
    let (all, chosen) = (&ranking[..], &ranking[..routing.num_chosen]);
    let total: f32 = if routing.is_normalised { chosen } else { all }.iter().map(share).sum();
    chosen.iter().map(move |expert| Chosen { expert: *expert, weight: share(expert) / total, pair: 0 })
}

impl Choices {
    /// `routing` has been [checked](Routing::check), `logits` is `[rows, logits]`, and `scales` is `[experts]`.
    pub fn new(routing: Routing, logits: &Tensor, scales: Option<&Tensor>) -> Result<Self> {
        let (mut chosen, mut shared_logits, mut ranking) = (Vec::new(), Vec::new(), Vec::new());
        with_slice(logits, |logits| {
            for logits in logits.chunks(routing.num_logits()) {
                let (of_routed, of_shared) = logits.split_at(routing.num_experts);
                chosen.extend(choose(routing, of_routed, &mut ranking));
                shared_logits.extend(of_shared);
            }
            Ok(())
        })?;

        if let Some(scales) = scales.map(Tensor::to_vec1::<f32>).transpose()? {
            chosen.iter_mut().for_each(|it| it.weight *= scales[it.expert]);
        }

        let mut counts = vec![0; routing.num_experts];
        chosen.iter().for_each(|it| counts[it.expert] += 1);
        let (mut groups, mut next_pairs, mut num_pairs) = (Vec::new(), Vec::new(), 0);
        for (expert, count) in counts.into_iter().enumerate() {
            groups.extend((count > 0).then_some((expert, num_pairs..num_pairs + count)));
            next_pairs.push(num_pairs);
            num_pairs += count;
        }
        let mut rows = vec![0; num_pairs];
        for (index, it) in chosen.iter_mut().enumerate() {
            it.pair = next_pairs[it.expert];
            next_pairs[it.expert] += 1;
            rows[it.pair] = index / routing.num_chosen;
        }
        Ok(Self { num_chosen: routing.num_chosen, rows, groups, chosen, shared_logits })
    }

    pub fn num_rows(&self) -> usize {
        self.chosen.len() / self.num_chosen
    }

    pub fn groups(&self) -> &[(usize, Range<usize>)] {
        &self.groups
    }

    /// Those of one expert's `pairs` that belong to `rows`.
    pub fn pairs_of_rows(&self, pairs: Range<usize>, rows: Range<usize>) -> Range<usize> {
        let first_from = |row| pairs.start + self.rows[pairs.clone()].partition_point(|&own| own < row);
        first_from(rows.start)..first_from(rows.end)
    }

    /// `[rows, width]` → `[pairs, width]`.
    pub fn gather(&self, cpu: &Cpu, x: &Tensor) -> Result<Tensor> {
        let (width, task_pairs) = (x.dim(1)?, TASK_ROWS * self.num_chosen);
        let num_pairs = self.rows.len();
        // SAFETY: the tasks divide the pairs.
        with_slice(x, |x| unsafe {
            output(num_pairs, width, |pairs| {
                cpu.pool.for_each(num_pairs.div_ceil(task_pairs), &|task| {
                    for pair in task * task_pairs..num_pairs.min((task + 1) * task_pairs) {
                        pairs
                            .slice(pair * width, width)
                            .copy_from_slice(&x[self.rows[pair] * width..][..width]);
                    }
                })
            })
        })
    }

    /// `[pairs, width]` → `[rows, width]`, each the weighted sum of its pairs and of its row in `shared`.
    pub fn combine(&self, cpu: &Cpu, results: &Tensor, shared: Option<&Tensor>) -> Result<Tensor> {
        let (num_pairs, width) = results.dims2()?;
        if num_pairs != self.rows.len() {
            bail!("{} pairs got {num_pairs} results", self.rows.len());
        }
        let combine = |shared: &[f32]| {
            // SAFETY: the tasks cover the rows.
            with_slice(results, |results| unsafe {
                output(self.num_rows(), width, |sums| {
                    cpu.run(
                        self.num_rows().div_ceil(TASK_ROWS),
                        &Combine { choices: self, results, shared, width, sums },
                    );
                })
            })
        };
        shared.map_or_else(|| combine(&[]), |shared| with_slice(shared, combine))
    }
}

struct Combine<'a> {
    choices: &'a Choices,
    results: &'a [f32],
    shared: &'a [f32],
    width: usize,
    sums: Shared<f32>,
}

impl Kernel for Combine<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, task: usize) {
        let Self { choices, results, width, .. } = *self;
        let rows = choices.chosen.chunks(choices.num_chosen).enumerate();
        for (row, chosen) in rows.skip(task * TASK_ROWS).take(TASK_ROWS) {
            // SAFETY: this task alone writes its rows.
            let sums = unsafe { self.sums.slice(row * width, width) };
            sums.fill(0.0);
            if let Some(&logit) = choices.shared_logits.get(row) {
                let weight = simd::sigmoid::<S>(logit);
                sums.iter_mut()
                    .zip(&self.shared[row * width..])
                    .for_each(|(sum, result)| *sum = weight * result);
            }
            for Chosen { weight, pair, .. } in chosen {
                for (sum, result) in sums.iter_mut().zip(&results[pair * width..]) {
                    *sum = simd::mul_add::<S>(*weight, *result, *sum);
                }
            }
        }
    }
}
