//! Matrices in FP8, which are read as the floats that they stand for.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;

use super::{Encoding, Stored};
use crate::ModelError;

/// Both multiply, despite the first's name.
const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// These are for quantizing activations and the KV cache, which Pavio leaves as they are.
const UNUSED: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

/// `block` is the side of the squares that share a scale, in a matrix that has such.
pub fn unpack(block: usize, tensors: &mut BTreeMap<String, Stored>) -> Result<(), ModelError> {
    tensors.retain(|name, _| !UNUSED.iter().any(|end| name.ends_with(end)));
    let packed = tensors.iter().filter(|(_, it)| it.encoding == Encoding::Other(Dtype::F8_E4M3));
    for (name, values) in Vec::from_iter(packed.map(|(name, values)| (name.clone(), values.clone()))) {
        let scales = SCALES.iter().find_map(|end| tensors.remove(&format!("{name}{end}")));
        let misfit = || ModelError::Mismatch(format!("{name} is in FP8, and has no scales that fit it"));
        let weight = scales.and_then(|scales| scaled(values, scales, block)).ok_or_else(misfit)?;
        tensors.insert(name, weight);
    }
    Ok(())
}

fn scaled(values: Stored, scales: Stored, block: usize) -> Option<Stored> {
    let (&[num_rows, width], &[scale_rows, scale_width]) =
        (&values.shape[..], [&scales.shape[..], &[1]].concat().first_chunk()?)
    else {
        return None;
    };
    // How many share a scale.
    let side = |len: usize, count: usize| {
        [len.max(1), 1, block].into_iter().find(|&side| len.div_ceil(side) == count)
    };
    let (height, run_len) =
        side(num_rows, scale_rows).zip(side(width, scale_width)).filter(|_| scales.shape.len() <= 2)?;
    Some(Stored::derived(values.shape.clone(), Encoding::Floats(DType::F32), move |rows| {
        let first = rows.start / height;
        let own = scales
            .read(first..rows.end.div_ceil(height))?
            .to_dtype(DType::F32)?
            .flatten_all()?
            .to_vec1::<f32>()?;
        let floats = Tensor::from_raw_buffer(
            &values.read_bytes(rows.clone())?,
            DType::F8E4M3,
            &[rows.len() * width],
            &Device::Cpu,
        )?;
        let mut floats = floats.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        for (row, floats) in rows.zip(floats.chunks_mut(width)) {
            for (run, scale) in floats.chunks_mut(run_len).zip(&own[(row / height - first) * scale_width..]) {
                run.iter_mut().for_each(|x| *x *= scale);
            }
        }
        Ok(floats.into_iter().flat_map(f32::to_le_bytes).collect())
    }))
}
