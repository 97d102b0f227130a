use candle_core::DType;
use pavio_kernels::{Attention, Batch, Heads, KvStore, Precision, QkNorm, RmsNorm, Rope};

use crate::{EXACT, array, assert_close, backends, random, staged, values};

/// Block tables out of order. The third sequence shares the first one's first block.
const TABLES: [&[u32]; 3] = [&[9, 2, 7, 4, 11], &[0, 10, 3], &[9, 5]];

/// Each step's (sequence, position, tokens): prefill in chunks, decode across a block's end, and both mixed.
const STEPS: [&[(usize, usize, usize)]; 4] = [
    &[(0, 0, 21), (1, 0, 1), (2, 16, 3)],
    &[(0, 21, 42), (1, 1, 30)],
    &[(1, 31, 1), (0, 63, 1), (2, 19, 1)],
    &[(1, 32, 1), (0, 64, 5), (2, 20, 2)],
];

fn rope(backend: &pavio_kernels::Backend, dim: usize) -> Rope {
    let frequencies: Vec<f32> = (0..dim / 2).map(|at| 1e4_f32.powf(-2.0 * at as f32 / dim as f32)).collect();
    Rope::scaled(backend, &frequencies, 1.0, 80).unwrap()
}

#[test]
fn paged_attention_matches_the_reference() {
    for backend in backends() {
        for (num_query, num_kv, dim, has_norm, num_rotated, window) in [
            (9, 3, 64, false, 64, None),
            (2, 2, 16, false, 16, None),
            (8, 2, 128, true, 128, None),
            (7, 1, 96, true, 96, None),
            (4, 2, 128, false, 96, Some(20)),
            (2, 1, 256, true, 256, Some(1)),
            (3, 3, 64, false, 64, Some(32)),
        ] {
            for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-3)] {
                let (heads, rope) = (Heads { num_query, num_kv, dim }, rope(&backend, num_rotated));
                let norm = |seed| RmsNorm::new(&backend, EXACT, &random(seed, &[dim]), 1e-6).unwrap();
                let [query, key] = [1, 2].map(|seed| has_norm.then(|| norm(seed)));
                let qk_norm = QkNorm { query: query.as_ref(), key: key.as_ref() };
                let mut layer = KvStore::new(
                    &backend,
                    Precision { dtype, quantization: None, has_int8_cache: false },
                    heads,
                    12,
                )
                .unwrap();
                let mut plain = KvStore::plain(&backend, dtype, heads, 12).unwrap();
                let full = Attention::full(heads);
                let attention =
                    if window.is_some() { Attention { window, scale: 0.07, ..full } } else { full };
                for (index, step) in STEPS.iter().enumerate() {
                    let mut batch = Batch::default();
                    for &(sequence, position, len) in *step {
                        batch.push(&vec![0; len], position, &[TABLES[sequence]], 1);
                    }
                    let qkv =
                        random(index as u64, &[step.iter().map(|span| span.2).sum(), heads.qkv_width()]);
                    let [got, expected] = [&mut layer, &mut plain].map(|layer| {
                        staged(&backend, &batch, |batch| {
                            layer
                                .write_and_attend(&array(&qkv), &rope, qk_norm, None, attention, batch)
                                .unwrap()
                        })
                    });
                    assert_close(
                        &got,
                        &expected,
                        tolerance,
                        &format!("{backend}, {heads:?}, {dtype:?}, step {index}"),
                    );
                }
            }
        }
    }
}

#[test]
fn a_reused_block_keeps_nothing_of_its_last_owner() {
    let heads = Heads { num_query: 1, num_kv: 1, dim: 16 };
    for backend in backends() {
        let (mut layer, rope) = (KvStore::new(&backend, EXACT, heads, 1).unwrap(), rope(&backend, 16));
        let mut run = |qkv: &candle_core::Tensor| {
            let mut batch = Batch::default();
            batch.push(&vec![0; qkv.dim(0).unwrap()], 0, &[[0]], 1);
            staged(&backend, &batch, |batch| {
                layer
                    .write_and_attend(
                        &array(qkv),
                        &rope,
                        QkNorm::default(),
                        None,
                        Attention::full(heads),
                        batch,
                    )
                    .unwrap()
            })
        };
        run(&(random(1, &[16, 48]) * f64::NAN).unwrap());
        let qkv = random(2, &[1, 48]);
        assert_eq!(values(&run(&qkv)), values(&qkv)[32..], "one token attends to its own value");
    }
}

#[test]
fn a_wiped_block_holds_only_zeros() {
    let (heads, backend) = (Heads { num_query: 2, num_kv: 2, dim: 16 }, backends().next().unwrap());
    let rope = rope(&backend, 16);
    for layer in [KvStore::new(&backend, EXACT, heads, 3), KvStore::plain(&backend, DType::F32, heads, 3)] {
        let mut layer = layer.unwrap();
        let run = |layer: &mut KvStore, qkv: candle_core::Tensor, position| {
            let mut batch = Batch::default();
            batch.push(&vec![0; qkv.dim(0).unwrap()], position, &[[1, 2]], 1);
            values(&staged(&backend, &batch, |batch| {
                layer
                    .write_and_attend(
                        &array(&qkv),
                        &rope,
                        QkNorm::default(),
                        None,
                        Attention::full(heads),
                        batch,
                    )
                    .unwrap()
            }))
        };
        let blank = || random(1, &[1, 96]).zeros_like().unwrap();
        run(&mut layer, random(1, &[16, 96]), 0);
        layer.wipe(&[0]).unwrap();
        assert!(run(&mut layer, blank(), 16).iter().all(|&x| x != 0.0), "other blocks stay");
        layer.wipe(&[1]).unwrap();
        assert_eq!(run(&mut layer, blank(), 16), [0.0; 32]);
    }
}

#[test]
fn sinks_gates_shared_keys_and_parts_of_blocks_match_their_reference() {
    let check = pavio_kernels::check::CHECKS.iter().find(|check| check.name == "kinds of attention").unwrap();
    for backend in backends() {
        assert!(check.run(&backend, true).unwrap().num_comparisons >= 15);
    }
}
