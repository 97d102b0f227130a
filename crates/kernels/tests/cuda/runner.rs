use candle_core::{Result, Tensor};
use pavio_kernels::{
    Activation, Activity, Backend, Batch, Draw, Heads, KvLayer, Matrix, Precision, RmsNorm, Rope, Runner,
    StagedBatch, gated,
};

use crate::{FORMATS, LIMITS, Q8_0, assert_close, card, floats, load, random, rope, tolerance, values};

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
    cache: KvLayer,
    num_passes: usize,
}

impl Model {
    fn new(backend: &Backend, precision: Precision) -> Self {
        Self {
            backend: backend.clone(),
            embedding: load(backend, precision, &random(1, &[VOCABULARY, WIDTH])),
            norm: RmsNorm::new(backend, precision, &random(2, &[WIDTH]), 1e-6).unwrap(),
            qkv: load(backend, precision, &(random(3, &[HEADS.qkv_width(), WIDTH]) / 8.0).unwrap()),
            rope: rope(backend, HEADS.dim),
            cache: KvLayer::new(backend, precision, HEADS, NUM_BLOCKS).unwrap(),
            num_passes: 0,
        }
    }

    fn forward(&mut self, batch: &StagedBatch) -> Result<Option<Tensor>> {
        self.num_passes += 1;
        let mut hidden = self.embedding.embed(batch)?;
        let qkv = self.qkv.project(&self.norm.add_and_apply(&mut hidden, None)?)?;
        let attended = self.cache.write_and_attend(&qkv, &self.rope, None, batch)?;
        if !batch.wants_logits() {
            return Ok(None);
        }
        let delta = gated(&self.backend, Activation::Silu, &batch.keep_logit_rows(&attended)?)?;
        let normed = self.norm.add_and_apply(&mut batch.keep_logit_rows(&hidden)?, Some(&delta))?;
        self.embedding.project_to_f32(&normed).map(Some)
    }

    fn run(&mut self, runner: &mut Runner, batch: &Batch) -> Result<Tensor> {
        Ok(runner.run(batch, &mut |batch| self.forward(batch))?.unwrap())
    }
}

/// A token for each of the first sequences. Sequence `i` owns block `i`.
fn decode(num_sequences: u32, position: u32) -> Batch {
    let mut batch = Batch::default();
    for sequence in 0..num_sequences {
        batch.push(&[(7 * sequence + 31 * position + 1) % 101], position as usize, &[sequence], 1);
    }
    batch
}

fn greedy(row: usize) -> Draw {
    Draw { row, adjustments: vec![], mask: None, temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, key: 0 }
}

#[test]
fn a_step_can_follow_draws_from_a_larger_vocabulary() {
    let card = card();
    let next_logits = |width: usize| {
        let (mut model, mut runner) =
            (Model::new(&card, floats(FORMATS[0])), Runner::new(&card, LIMITS).unwrap());
        let logits = model.run(&mut runner, &decode(1, 0)).unwrap();
        let wider = candle_core::Tensor::cat(&[&logits, &(&logits - 100.0).unwrap()], 1).unwrap();
        runner.draw(&wider, width, &[greedy(0)]).unwrap();
        let mut batch = Batch::default();
        batch.push_drawn(0, 1, &[0]);
        model.run(&mut runner, &batch).unwrap().to_vec2::<f32>().unwrap()
    };
    assert_eq!(next_logits(2 * VOCABULARY), next_logits(VOCABULARY));
}

#[test]
fn an_overlapped_step_allocates_nothing_and_copies_only_tokens_back() {
    let card = card();
    let (mut model, mut runner) =
        (Model::new(&card, floats(FORMATS[0])), Runner::new(&card, LIMITS).unwrap());
    let logits = model.run(&mut runner, &decode(3, 0)).unwrap();
    runner.draw(&logits, VOCABULARY, &[0, 1, 2].map(greedy)).unwrap();
    let mut batch = Batch::default();
    (0..3).for_each(|sequence| batch.push_drawn(sequence, 1, &[sequence as u32]));
    card.take_activity();

    let logits = model.run(&mut runner, &batch).unwrap();
    runner.drawn().unwrap();
    runner.draw(&logits, VOCABULARY, &[0, 1, 2].map(greedy)).unwrap();
    let activity = card.take_activity();
    let expected = Activity {
        kernel_launches: 2,
        graph_launches: 1,
        graph_kernels: 9,
        uploads: 2,
        uploaded_bytes: activity.uploaded_bytes,
        downloads: 1,
        downloaded_bytes: 3 * 4,
        syncs: activity.syncs,
        allocations: 0,
        graph_allocations: activity.graph_allocations,
    };
    assert!((1..=activity.graph_kernels).contains(&activity.graph_allocations), "{activity:?}");
    assert_eq!((activity, model.num_passes), (expected, 2));
    // A real card may not have reached an upload's forerunner yet.
    assert!((1..=3).contains(&activity.syncs) && activity.uploaded_bytes < 4096, "{activity:?}");
}

#[test]
fn a_token_from_a_draw_that_does_not_fit_is_refused() {
    let card = card();
    let (mut model, mut runner) =
        (Model::new(&card, floats(FORMATS[0])), Runner::new(&card, LIMITS).unwrap());
    let wide = crate::on(&card, candle_core::DType::F32, &random(1, &[1, 200]));
    runner.draw(&wide, 200, &[Draw { mask: Some(vec![0, 0, 0, 0, 1]), ..greedy(0) }]).unwrap();
    for (index, cause) in [(1, "draw 1, of 1"), (0, "vocabulary of 101")] {
        let mut batch = Batch::default();
        batch.push_drawn(index, 0, &[0]);
        let error = model.run(&mut runner, &batch).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Padding that wrote a key would most likely write it to the first slot, or to that of the step before.
#[test]
fn padding_rows_write_nothing() {
    let (card, precision) = (card(), floats(candle_core::DType::F16));
    let (mut padded, mut runner) = (Model::new(&card, precision), Runner::new(&card, LIMITS).unwrap());
    let mut unpadded = Model::new(&card, precision);
    let mut no_buckets = Runner::new(&card, LIMITS).unwrap();
    let mut last = decode(3, 3);
    last.push(&[5], 1, &[3], 1);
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
    assert_eq!((runner.num_graph_replays(), no_buckets.num_graph_replays()), (3, 0));
}

#[test]
fn a_graph_is_captured_again_when_the_quantized_scratch_moves() {
    let card = card();
    let (mut model, mut runner) = (Model::new(&card, Q8_0), Runner::new(&card, LIMITS).unwrap());
    for (num_sequences, num_prompt_tokens) in [(1, 7), (16, 40)] {
        let batch = decode(num_sequences, 0);
        let expected = values(&model.run(&mut runner, &batch).unwrap());
        let mut prompt = Batch::default();
        prompt.push(&vec![3; num_prompt_tokens], 0, &[50, 51, 52], 0);
        assert!(runner.run(&prompt, &mut |batch| model.forward(batch)).unwrap().is_none());

        let num_replays = runner.num_graph_replays();
        for _ in 0..2 {
            assert_eq!(values(&model.run(&mut runner, &batch).unwrap()), expected);
        }
        assert_eq!(runner.num_graph_replays(), num_replays + 1);
    }
}

#[test]
fn a_step_past_the_last_bucket_runs_eagerly() {
    let (card, precision) = (card(), floats(candle_core::DType::F16));
    let (mut model, mut runner) = (Model::new(&card, precision), Runner::new(&card, LIMITS).unwrap());
    let expected = model.run(&mut runner, &decode(128, 0)).unwrap();
    for _ in 0..2 {
        let got = model.run(&mut runner, &decode(129, 0)).unwrap().narrow(0, 0, 128).unwrap();
        assert_close(&got, &expected, 4.0 * tolerance(precision.dtype), "f16");
    }
    assert_eq!(runner.num_graph_replays(), 0);
}

#[test]
fn a_batch_out_of_bounds_is_refused_with_or_without_a_graph() {
    let card = card();
    let cases: [(u32, usize, u32, &str); 3] =
        [(101, 0, 0, "vocabulary of 101"), (0, 2048, 0, "2048 positions"), (0, 0, 160, "160 blocks")];
    for (token, position, block, cause) in cases {
        let (mut model, mut runner) =
            (Model::new(&card, floats(FORMATS[0])), Runner::new(&card, LIMITS).unwrap());
        let mut batch = Batch::default();
        batch.push(&[token], position, &[block; 129], 1);
        for _ in 0..2 {
            let error = model.run(&mut runner, &batch).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            model.run(&mut runner, &decode(1, 0)).unwrap();
        }
        assert_eq!(runner.num_graph_replays(), 1);
    }
}

#[test]
fn a_pass_that_cannot_be_captured_keeps_running_eagerly() {
    let card = card();
    let (mut model, mut runner) =
        (Model::new(&card, floats(FORMATS[0])), Runner::new(&card, LIMITS).unwrap());
    let mut waiting = |batch: &StagedBatch| {
        let logits = model.forward(batch)?;
        card.device().synchronize()?;
        Ok(logits)
    };
    let results = [(); 3].map(|()| values(&runner.run(&decode(2, 0), &mut waiting).unwrap().unwrap()));
    assert_eq!([&results[0]; 2], [&results[1], &results[2]]);
    assert_eq!((runner.num_graph_replays(), model.num_passes), (0, 4));
}
