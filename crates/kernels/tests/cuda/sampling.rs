use candle_core::{DType, Device, Tensor};
use pavio_kernels::{Draw, sample};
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
        let drawn = sample(&card, &on(&card, DType::F32, &logits), 6, &draws).unwrap();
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
    let logits = Tensor::new(&rows, card.device()).unwrap();
    let draws = [
        Draw { temperature: 1e-44, top_k: 2, top_p: 0.5, ..plain(1) },
        Draw { row: 1, ..plain(1) },
        Draw { row: 2, ..plain(1) },
        Draw { row: 3, temperature: 0.0, ..plain(1) },
        Draw { mask: Some(vec![]), ..plain(1) },
    ];
    assert_eq!(sample(&card, &logits, 3, &draws).unwrap(), [Some(1), None, Some(2), Some(1), None]);
    assert_eq!(sample(&card, &logits, 3, &[]).unwrap(), []);
    assert!(sample(&card, &logits, 4, &draws).is_err());
    assert!(sample(&card, &logits, 3, &[Draw { row: 4, ..plain(1) }]).is_err());
}
