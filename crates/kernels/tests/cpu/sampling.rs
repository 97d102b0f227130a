use candle_core::{Device, Tensor};
use pavio_kernels::{Adjustment, Draw, reference, sample};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{array, backends, random, values};

fn plain(key: u64) -> Draw {
    Draw { row: 0, adjustments: vec![], mask: None, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, key }
}

#[test]
fn draws_match_the_reference() {
    let (logits, mut rng) = ((random(1, &[4, 1100]) * 3.0).unwrap(), StdRng::seed_from_u64(2));
    let draws: Vec<Draw> = (0..400)
        .map(|_| Draw {
            row: rng.random_range(0..4),
            adjustments: (0..rng.random_range(0..50))
                .map(|at| Adjustment { token: at * 23, penalty: 1.3, bias: rng.random_range(-3.0..3.0) })
                .collect(),
            mask: rng.random_bool(0.3).then(|| (0..rng.random_range(0..40)).map(|_| rng.random()).collect()),
            temperature: *[0.0, 0.2, 1.0, 2.0].choose(&mut rng).unwrap(),
            top_k: *[0, 0, 1, 5, 300, 5000].choose(&mut rng).unwrap(),
            top_p: *[1.0, 1.0, 0.9, 0.3, 0.0].choose(&mut rng).unwrap(),
            min_p: *[0.0, 0.0, 0.1, 1.0].choose(&mut rng).unwrap(),
            key: rng.random(),
        })
        .collect();
    let row = |draw: &Draw| values(&logits.get(draw.row).unwrap());
    let expected: Vec<_> = draws.iter().map(|draw| reference::sample(&row(draw)[..1003], draw)).collect();
    for backend in backends() {
        assert_eq!(
            sample(&backend, &array(&logits), 1003, &draws, &[]).unwrap().tokens,
            expected,
            "{backend}"
        );
    }
}

#[test]
fn frequencies_follow_the_filtered_distribution() {
    let logits = Tensor::new(&[[0.1_f32, 0.4, 0.05, 0.3, 0.15].map(f32::ln)], &Device::Cpu).unwrap();
    let cases = [
        (plain(0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Draw { temperature: 0.5, ..plain(0) }, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (Draw { top_k: 2, ..plain(0) }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        (Draw { top_p: 0.8, ..plain(0) }, [0.0, 0.4, 0.0, 0.3, 0.15]),
        (Draw { min_p: 0.2, ..plain(0) }, [0.1, 0.4, 0.0, 0.3, 0.15]),
        (Draw { mask: Some(vec![0b00101]), ..plain(0) }, [0.1, 0.0, 0.05, 0.0, 0.0]),
    ];
    let (backend, mut rng) = (backends().next().unwrap(), StdRng::seed_from_u64(3));
    for (draw, weights) in cases {
        let draws: Vec<_> = (0..40_000).map(|_| Draw { key: rng.random(), ..draw.clone() }).collect();
        let tokens = sample(&backend, &array(&logits), 5, &draws, &[]).unwrap().tokens;
        for (token, weight) in (0..).zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            let share = tokens.iter().filter(|&&drawn| drawn == Some(token)).count() as f64 / 40_000.0;
            let four_sigma = 4.0 * (expected * (1.0 - expected) / 40_000.0).sqrt();
            assert!(
                (share - expected).abs() <= four_sigma,
                "{draw:?}: token {token} has {share}, not {expected}"
            );
        }
    }
}

#[test]
fn broken_logits_and_tiny_temperatures_draw_what_is_left() {
    let logits =
        Tensor::new(&[[f32::NAN, 1.0, 0.5], [f32::NAN; 3], [0.0, 0.0, f32::INFINITY]], &Device::Cpu).unwrap();
    let draws =
        [Draw { temperature: 1e-44, ..plain(1) }, Draw { row: 1, ..plain(1) }, Draw { row: 2, ..plain(1) }];
    for backend in backends() {
        assert_eq!(
            sample(&backend, &array(&logits), 3, &draws, &[]).unwrap().tokens,
            [Some(1), None, Some(2)]
        );
    }
}
