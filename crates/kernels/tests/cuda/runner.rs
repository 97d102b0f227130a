use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use pavio_kernels::{
    Activation, Activity, Array, Attention, Backend, Batch, Draw, Heads, KvStore, LowRankPart, LowRankSet,
    Matrix, Precision, QkNorm, Query, RmsNorm, Rope, Runner, Scored, StagedBatch, Updates, gated,
};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{FORMATS, LIMITS, Q8_0, assert_close, card, floats, load, on, random, rope, tolerance, values};

const VOCABULARY: usize = 101;
const WIDTH: usize = 64;
const HEADS: Heads = Heads { num_query: 2, num_kv: 1, dim: 64 };
const NUM_BLOCKS: usize = 160;

/// A decoder of one layer, which uses every operation.
struct Model {
    backend: Backend,
    embedding: Matrix,
    norm: RmsNorm,
    qkv: Matrix,
    rope: Rope,
    cache: KvStore,
    num_passes: usize,
}

impl Model {
    /// With a runner that has warmed up.
    fn start(backend: &Backend, precision: Precision) -> (Self, Runner) {
        let mut model = Self {
            backend: backend.clone(),
            embedding: load(backend, precision, &random(1, &[VOCABULARY, WIDTH])),
            norm: RmsNorm::new(backend, precision, &random(2, &[WIDTH]), 1e-6).unwrap(),
            qkv: load(backend, precision, &(random(3, &[HEADS.qkv_width(), WIDTH]) / 8.0).unwrap()),
            rope: rope(backend, HEADS.dim),
            cache: KvStore::new(backend, precision, HEADS, NUM_BLOCKS).unwrap(),
            num_passes: 0,
        };
        let mut runner = Runner::new(backend, LIMITS).unwrap();
        runner.warm_up(&mut |batch| model.forward(batch)).unwrap();
        (Self { num_passes: 0, ..model }, runner)
    }

    fn forward(&mut self, batch: &StagedBatch) -> Result<Option<Array>> {
        self.num_passes += 1;
        let mut hidden = self.embedding.embed(batch, VOCABULARY)?;
        let qkv =
            self.qkv.project(&self.norm.add_and_apply(&mut hidden, None)?, Updates::OfRows(batch, 0))?;
        let attended = self.cache.write_and_attend(
            &qkv,
            &self.rope,
            QkNorm::default(),
            None,
            Attention::full(HEADS),
            batch,
        )?;
        if !batch.wants_logits() {
            return Ok(None);
        }
        let delta = gated(&self.backend, Activation::Silu, &batch.keep_logit_rows(&attended)?)?;
        let normed = self.norm.add_and_apply(&mut batch.keep_logit_rows(&hidden)?, Some(&delta))?;
        self.embedding.project_to_logits(&normed, Updates::None, VOCABULARY).map(Some)
    }

    fn run(&mut self, runner: &mut Runner, batch: &Batch) -> Result<Array> {
        Ok(runner.run(batch, &mut |batch| self.forward(batch))?.unwrap())
    }

    fn refusal(&mut self, runner: &mut Runner, batch: &Batch) -> String {
        self.run(runner, batch).err().unwrap().to_string()
    }
}

fn adapter(backend: &Backend, dtype: DType, rank: usize, num_inputs: usize) -> Result<Arc<LowRankSet>> {
    let (a, b) = ((random(4, &[rank, num_inputs]) / 8.0)?, (random(5, &[HEADS.qkv_width(), rank]) / 8.0)?);
    LowRankSet::new(backend, dtype, vec![vec![LowRankPart { first_output: 0, a, b, scale: None }]])
        .map(Arc::new)
}

/// A token for each of the first sequences. Sequence `i` owns block `i`.
fn decode(num_sequences: u32, position: u32) -> Batch {
    let mut batch = Batch::default();
    for sequence in 0..num_sequences {
        batch.push(&[(7 * sequence + 31 * position + 1) % 101], position as usize, &[[sequence]], 1);
    }
    batch
}

#[test]
fn a_step_can_follow_draws_from_a_larger_vocabulary() {
    let card = card();
    let next_logits = |width: usize| {
        let (mut model, mut runner) = Model::start(&card, floats(FORMATS[0]));
        let logits = model.run(&mut runner, &decode(1, 0)).unwrap().download().unwrap();
        let wider = Tensor::cat(&[&logits, &(&logits - 100.0).unwrap()], 1).unwrap();
        runner.sample(&on(&card, DType::F32, &wider), width, &[Draw::greedy(0)], &[]).unwrap();
        let mut batch = Batch::default();
        batch.push_drawn(0, 1, &[[0]]);
        values(&model.run(&mut runner, &batch).unwrap())
    };
    assert_eq!(next_logits(2 * VOCABULARY), next_logits(VOCABULARY));
}

#[test]
fn an_overlapped_step_with_adapters_and_logprobs_is_one_graph_and_copies_only_its_results_back() {
    let card = card();
    let ((mut model, mut runner), draws) =
        (Model::start(&card, floats(FORMATS[0])), [0, 1, 2].map(Draw::greedy));
    let logits = model.run(&mut runner, &decode(3, 0)).unwrap();
    runner.sample(&logits, VOCABULARY, &draws, &[]).unwrap();
    let mut batch = Batch::default();
    for sequence in 0..3 {
        batch.push_drawn(sequence, 1, &[[sequence as u32]]);
        batch.adapt(&adapter(&card, FORMATS[0], 4 << sequence, WIDTH).unwrap());
    }
    card.take_activity();

    let logits = model.run(&mut runner, &batch).unwrap();
    runner.sampled().unwrap();
    let query = Query { row: 1, scored: Scored::Drawn(1), num_top: 5, num_tokens: VOCABULARY };
    runner.sample(&logits, VOCABULARY, &draws, &[query]).unwrap();
    let activity = card.take_activity();
    let expected = Activity {
        kernel_launches: 3,
        graph_launches: 1,
        graph_kernels: 12,
        downloaded_bytes: 4 * (3 + 1 + 2 * 5),
        allocations: 0,
        cache_bytes: 3 * HEADS.block_bytes(floats(FORMATS[0])),
        ..activity
    };
    assert_eq!((activity, model.num_passes), (expected, 0));
    // A real card may not have reached an upload's forerunner yet.
    assert!((1..=3).contains(&activity.syncs) && activity.uploaded_bytes < 4096, "{activity:?}");
}

#[test]
fn no_step_within_the_limits_allocates_after_the_warm_up() {
    let card = card();
    for precision in [floats(DType::F16), Q8_0] {
        let ((mut model, mut runner), mut rng) = (Model::start(&card, precision), StdRng::seed_from_u64(5));
        let adapters = [1, 200].map(|rank| adapter(&card, precision.dtype, rank, WIDTH).unwrap());
        card.take_activity();
        for _ in 0..24 {
            let (mut batch, longest) =
                (Batch::default(), [1, 1, 2, 16, 60, LIMITS.max_tokens][rng.random_range(0..6)]);
            for _ in 0..[1, 3, 20, LIMITS.max_sequences][rng.random_range(0..4)] {
                let (len, position) = (rng.random_range(1..=longest), [0, 40, 600][rng.random_range(0..3)]);
                if batch.num_rows() + len <= LIMITS.max_tokens {
                    batch.push(&vec![1; len], position, &[Vec::from_iter(0..60)], len.min(2));
                    adapters.get(rng.random_range(0..5)).iter().for_each(|set| batch.adapt(set));
                }
            }
            let logits = model.run(&mut runner, &batch).unwrap();
            let rows = 0..batch.num_logit_rows();
            let masked = |row| Draw { mask: Some(vec![6]), ..Draw::greedy(row) };
            let draws: Vec<_> = rows.clone().take(LIMITS.max_sequences).map(masked).collect();
            let query = |row| Query { row, scored: Scored::Token(1), num_top: 20, num_tokens: 2 };
            runner.sample(&logits, VOCABULARY, &draws, &Vec::from_iter(rows.take(3).map(query))).unwrap();
        }
        let activity = card.take_activity();
        assert_eq!(activity.allocations, 0, "{precision}");
        assert!((6..18).contains(&activity.graph_launches), "both kinds of step must run: {activity:?}");
    }
}

#[test]
fn a_token_from_a_draw_that_does_not_fit_is_refused() {
    let card = card();
    let (mut model, mut runner) = Model::start(&card, floats(FORMATS[0]));
    let wide = on(&card, DType::F32, &random(1, &[1, 200]));
    runner.sample(&wide, 200, &[Draw { mask: Some(vec![0, 0, 0, 0, 1]), ..Draw::greedy(0) }], &[]).unwrap();
    for (index, cause) in [(1, "draw 1, of 1"), (0, "vocabulary of 101")] {
        let mut batch = Batch::default();
        batch.push_drawn(index, 0, &[[0]]);
        let error = model.refusal(&mut runner, &batch);
        assert!(error.contains(cause), "{error}");
    }
}

/// Padding that wrote a key would most likely write it to the first slot, or to that of the step before.
#[test]
fn padding_rows_write_nothing() {
    let (card, precision) = (card(), floats(DType::F16));
    let [(mut padded, mut runner), (mut unpadded, mut no_buckets)] =
        [(); 2].map(|()| Model::start(&card, precision));
    let mut last = decode(3, 3);
    last.push(&[5], 1, &[[3]], 1);
    for batch in [decode(4, 0), decode(3, 1), decode(3, 2), last] {
        let mut eager = batch.clone();
        eager.forbid_graph();
        let expected = unpadded.run(&mut no_buckets, &eager).unwrap();
        assert_close(
            &padded.run(&mut runner, &batch).unwrap(),
            &expected,
            4.0 * tolerance(precision.dtype),
            "f16",
        );
    }
    assert_eq!((runner.num_graph_replays(), no_buckets.num_graph_replays()), (4, 0));
}

#[test]
fn a_quantized_model_keeps_its_graphs_whatever_runs_between_them() {
    let card = card();
    let (mut model, mut runner) = Model::start(&card, Q8_0);
    for (num_sequences, num_prompt_tokens) in [(1, 7), (16, 200)] {
        let batch = decode(num_sequences, 0);
        let expected = values(&model.run(&mut runner, &batch).unwrap());
        let mut prompt = Batch::default();
        prompt.push(&vec![3; num_prompt_tokens], 0, &[Vec::from_iter(50..70)], 0);
        assert!(runner.run(&prompt, &mut |batch| model.forward(batch)).unwrap().is_none());
        assert_eq!(values(&model.run(&mut runner, &batch).unwrap()), expected);
    }
    assert_eq!((runner.num_graph_replays(), model.num_passes), (4, 2));
}

#[test]
fn a_step_past_the_last_bucket_runs_eagerly() {
    let (card, precision) = (card(), floats(DType::F16));
    let (mut model, mut runner) = Model::start(&card, precision);
    let expected = model.run(&mut runner, &decode(128, 0)).unwrap().download().unwrap();
    let got = model.run(&mut runner, &decode(129, 0)).unwrap().rows(0..128).unwrap();
    assert_close(&got, &expected.into(), 4.0 * tolerance(precision.dtype), "f16");
    assert_eq!(runner.num_graph_replays(), 1);
}

#[test]
fn a_batch_out_of_bounds_is_refused_with_or_without_a_graph() {
    let (card, dtype) = (card(), FORMATS[0]);
    let (mut model, mut runner) = Model::start(&card, floats(dtype));
    let [fitting, too_wide] = [WIDTH, 2 * WIDTH].map(|width| adapter(&card, dtype, 4, width).unwrap());
    let cases = [
        (101, 0, 0, &fitting, "vocabulary of 101"),
        (0, 2048, 0, &fitting, "2048 positions"),
        (0, 0, 160, &fitting, "160 blocks"),
        (0, 0, 0, &too_wide, "does not fit matrix 0"),
        (0, 0, 0, &adapter(&card, DType::F32, 4, WIDTH).unwrap(), "in F32 does not fit"),
        (0, 0, 0, &Arc::new(LowRankSet::new(&card, dtype, Vec::new()).unwrap()), "does not fit matrix 0"),
    ];
    for (token, position, block, adapter, cause) in cases {
        let mut batch = Batch::default();
        batch.push(&[token], position, &[[block; 129]], 1);
        batch.adapt(adapter);
        for _ in 0..2 {
            let error = model.refusal(&mut runner, &batch);
            assert!(error.contains(cause), "{error}");
            batch.forbid_graph();
        }
        model.run(&mut runner, &decode(1, 0)).unwrap();
    }
    assert_eq!(runner.num_graph_replays(), 6);
    assert!(adapter(&card, dtype, 1025, WIDTH).unwrap_err().to_string().contains("rank 1024 at most"));
}

#[test]
fn a_pass_that_cannot_be_captured_runs_eagerly() {
    let card = card();
    let (mut model, mut with_graphs) = Model::start(&card, floats(FORMATS[0]));
    let expected = values(&model.run(&mut with_graphs, &decode(2, 0)).unwrap());
    let waiting = &mut |batch: &StagedBatch| {
        let logits = model.forward(batch)?;
        card.synchronize()?;
        Ok(logits)
    };
    let mut runner = Runner::new(&card, LIMITS).unwrap();
    runner.warm_up(waiting).unwrap();
    assert_eq!(values(&runner.run(&decode(2, 0), waiting).unwrap().unwrap()), expected);
    assert_eq!(runner.num_graph_replays(), 0);
}
