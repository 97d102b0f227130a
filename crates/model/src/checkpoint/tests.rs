//! Quantized weights, against what the libraries that wrote them dequantize. `packed.py` and `gguf_files.py` in
//! `scripts/reference` wrote both.

use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor, safetensors};

use super::{Checkpoint, Gguf};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures")
}

/// The largest error in each tensor of `expected`, as a share of its largest weight. Rows are read in two pieces.
fn errors(checkpoint: &Checkpoint, expected: &Path) -> Vec<f32> {
    let largest = |tensor: &Tensor| tensor.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
    let error = |(name, expected): (String, Tensor)| {
        let pieces =
            [0..3, 3..expected.dims()[0]].map(|rows| checkpoint.get(&name).unwrap().read(rows).unwrap());
        largest(&(Tensor::cat(&pieces, 0).unwrap() - &expected).unwrap()) / largest(&expected)
    };
    safetensors::load(expected, &Device::Cpu).unwrap().into_iter().map(error).collect()
}

#[test]
fn every_format_with_a_table_is_read_exactly() {
    let checkpoint = Gguf::open(&fixtures().join("gguf/blocks-tables.gguf")).unwrap().checkpoint();
    assert_eq!(errors(&checkpoint, &fixtures().join("gguf/blocks-tables.safetensors")), [0.0; 10]);
}

#[test]
fn packed_matrices_are_read_exactly_but_for_the_rounding_of_a_groups_least_weight() {
    let exact = ["gptq", "compressed", "fp8", "fp8-rows", "mxfp4"].map(|name| (name, 0.0));
    let with_zeros = ["awq", "gptq-zeros", "compressed-zeros"].map(|name| (name, 1.0 / 2048.0));
    for (name, bound) in exact.into_iter().chain(with_zeros) {
        let folder = fixtures().join("packed").join(name);
        let errors = errors(&Checkpoint::open(&folder).unwrap(), &folder.join("dequantized.safetensors"));
        assert!(errors.len() == 2 && errors.iter().all(|&error| error <= bound), "{name}: {errors:?}");
    }
}
