use candle_core::{DType, Device, Tensor};
use pavio_kernels::{Adjustment, Draw, Query, Scored, sample};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{card, on};

fn plain(key: u64) -> Draw {
    Draw { row: 0, adjustments: vec![], mask: None, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, key }
}

/// With so few tokens, one that a filter wrongly keeps or drops soon wins a draw.
#[test]
fn filters_cut_at_the_right_token_and_keep_ties() {
    let logits =
        Tensor::new(&[[0.1_f32, 0.3, 0.05, 0.15, 0.25, 0.15].map(|p| p.ln() + 1.5)], &Device::Cpu).unwrap();
    let cases: [(Draw, &[u32]); 7] = [
        (Draw { top_k: 2, ..plain(0) }, &[1, 4]),
        (Draw { top_k: 3, ..plain(0) }, &[1, 3, 4, 5]),
        (Draw { top_p: 0.54, ..plain(0) }, &[1, 4]),
        (Draw { top_p: 0.56, ..plain(0) }, &[1, 3, 4, 5]),
        (Draw { top_k: 4, top_p: 0.6, ..plain(0) }, &[1, 4]),
        (Draw { min_p: 0.4, ..plain(0) }, &[1, 3, 4, 5]),
        (Draw { top_k: 4, mask: Some(vec![0b101]), ..plain(0) }, &[0, 2]),
    ];
    let (card, mut rng) = (card(), StdRng::seed_from_u64(3));
    for (draw, kept) in cases {
        let draws: Vec<_> = (0..60).map(|_| Draw { key: rng.random(), ..draw.clone() }).collect();
        let drawn = sample(&card, &on(&card, DType::F32, &logits), 6, &draws, &[]).unwrap().tokens;
        let drawn: std::collections::BTreeSet<u32> = drawn.into_iter().map(Option::unwrap).collect();
        assert_eq!(Vec::from_iter(drawn), kept, "{draw:?}");
    }
}

#[test]
fn broken_logits_and_tiny_temperatures_draw_what_is_left() {
    let card = card();
    let rows = [
        [f32::NAN, 1.0, 0.5],
        [f32::NAN, f32::NEG_INFINITY, f32::NAN],
        [0.0, 0.0, f32::INFINITY],
        [-1.0, -0.0, 0.0],
    ];
    let logits = on(&card, DType::F32, &Tensor::new(&rows, &Device::Cpu).unwrap());
    let draws = [
        Draw { temperature: 1e-44, top_k: 2, top_p: 0.5, ..plain(1) },
        Draw { row: 1, ..plain(1) },
        Draw { row: 2, ..plain(1) },
        Draw { row: 3, temperature: 0.0, ..plain(1) },
        Draw { mask: Some(vec![]), ..plain(1) },
    ];
    assert_eq!(
        sample(&card, &logits, 3, &draws, &[]).unwrap().tokens,
        [Some(1), None, Some(2), Some(1), None]
    );
    assert_eq!(sample(&card, &logits, 3, &[], &[]).unwrap().tokens, []);
    assert!(sample(&card, &logits, 4, &draws, &[]).is_err());
    assert!(sample(&card, &logits, 3, &[Draw { row: 4, ..plain(1) }], &[]).is_err());

    let query = |row, scored| Query { row, scored, num_top: 3, num_tokens: 3 };
    let queries = [query(3, Scored::Drawn(3)), query(0, Scored::Token(1)), query(3, Scored::Drawn(4))];
    let [tied, broken, undrawn] =
        sample(&card, &logits, 3, &draws, &queries).unwrap().logprobs.try_into().unwrap();
    assert_eq!(Vec::from_iter(tied.top.iter().map(|it| it.0)), [1, 2, 0]);
    assert!((tied.logprob + (2.0 + (-1.0_f32).exp()).ln()).abs() < 1e-6, "{tied:?}");
    assert!(broken.logprob.is_nan() && undrawn.logprob.is_nan());
    for outside in [query(4, Scored::Token(0)), query(0, Scored::Token(3)), query(0, Scored::Drawn(5))] {
        assert!(sample(&card, &logits, 3, &draws, &[outside]).is_err());
    }
}

#[test]
fn penalties_too_many_for_one_upload_go_in_several() {
    const WIDTH: u32 = 150_000;
    let card = card();
    let logits =
        on(&card, DType::F32, &Tensor::zeros((1, WIDTH as usize), DType::F32, &Device::Cpu).unwrap());
    let favouring = |favourite| {
        let adjustment =
            |token| Adjustment { token, penalty: 1.0, bias: if token == favourite { 1.0 } else { -1.0 } };
        Draw { adjustments: (0..WIDTH).map(adjustment).collect(), ..Draw::greedy(0) }
    };
    let favourites = [5, 149_999, 77, 0, 1234];
    let query = Query { row: 0, scored: Scored::Drawn(4), num_top: 0, num_tokens: 1 };
    let sampled = sample(&card, &logits, WIDTH as usize, &favourites.map(favouring), &[query]).unwrap();
    assert_eq!(sampled.tokens, favourites.map(Some));
    assert!((sampled.logprobs[0].logprob + (WIDTH as f32).ln()).abs() < 1e-4);
}
