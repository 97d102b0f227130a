//! gpt-oss's experts, whose gate and up take turns in one tensor: in MXFP4 as published, or as transposed floats.

use std::collections::BTreeMap;

use pavio_kernels::BlockFormat;
use safetensors::Dtype;

use super::{Encoding, Stored, experts::MAX_EXPERTS};

/// Its fused tensors, each with the matrices whose rows take turns in it.
const FUSED: [(&str, &[&str]); 2] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];
/// The values of a block.
const VALUE_BYTES: usize = 16;

/// Gives each expert's matrices and biases names of their own. Tensors that do not fit together stay.
pub fn split(tensors: &mut BTreeMap<String, Stored>) {
    for (fused, projections) in FUSED {
        let end = format!("{fused}_bias");
        for prefix in
            Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(&end)?.to_owned())))
        {
            let names = ["", "_blocks", "_scales", "_bias"].map(|part| format!("{prefix}{fused}{part}"));
            if let Some(own) = own_tensors(names.each_ref().map(|name| tensors.get(name)), projections) {
                names.iter().for_each(|name| drop(tensors.remove(name)));
                tensors.extend(own.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
            }
        }
    }
}

fn own_tensors(
    [floats, blocks, scales, biases]: [Option<&Stored>; 4],
    projections: &[&str],
) -> Option<Vec<(String, Stored)>> {
    let (biases, step, mut own) = (biases?, projections.len(), Vec::new());
    let [num_experts @ 1..=MAX_EXPERTS, num_outputs] = biases.shape[..] else { return None };
    let is_fused = |it: &&Stored| it.shape.len() > 2 && it.shape[0] == num_experts;
    for expert in 0..num_experts {
        for (first, projection) in projections.iter().enumerate() {
            let turns = |all: Stored| {
                (all.shape[0] == num_outputs)
                    .then(|| all.reordered(num_outputs / step, move |row| first + row * step))
            };
            let weight = match floats.filter(is_fused) {
                Some(floats) => columns(floats.item(expert), first, step)?,
                None => turns(mxfp4(
                    blocks.filter(is_fused)?.item(expert),
                    scales.filter(is_fused)?.item(expert),
                )?)?,
            };
            own.push((format!("{expert}.{projection}.weight"), weight));
            own.push((format!("{expert}.{projection}.bias"), turns(biases.item(expert))?));
        }
    }
    Some(own)
}

/// Every `step`th column from `first`, as rows.
fn columns(matrix: Stored, first: usize, step: usize) -> Option<Stored> {
    let (&[height, width], encoding @ Encoding::Floats(dtype)) = (&matrix.shape[..], matrix.encoding) else {
        return None;
    };
    let size = dtype.size_in_bytes();
    Some(Stored::derived_from_whole(
        vec![width / step, height],
        encoding,
        move || matrix.read_all_bytes(),
        move |all, rows| {
            let mut bytes = Vec::with_capacity(rows.len() * height * size);
            for column in rows.map(|row| first + row * step) {
                all.chunks_exact(width * size)
                    .for_each(|row| bytes.extend_from_slice(&row[column * size..][..size]));
            }
            Ok(bytes)
        },
    ))
}

/// Neighbouring weights share a byte here. In GGML's block, weights that are 16 apart do.
fn mxfp4(blocks: Stored, scales: Stored) -> Option<Stored> {
    let [num_rows, num_blocks, VALUE_BYTES] = blocks.shape[..] else { return None };
    if scales.shape != [num_rows, num_blocks]
        || [blocks.encoding, scales.encoding] != [Encoding::Other(Dtype::U8); 2]
    {
        return None;
    }
    let format = BlockFormat::MXFP4;
    Some(Stored::derived(
        vec![num_rows, num_blocks * format.block_size()],
        Encoding::Blocks(format),
        move |rows| {
            let mut bytes = Vec::with_capacity(rows.len() * num_blocks * format.type_size());
            for (values, scale) in blocks
                .read_bytes(rows.clone())?
                .as_chunks::<VALUE_BYTES>()
                .0
                .iter()
                .zip(scales.read_bytes(rows)?)
            {
                let value = |at: usize| values[at / 2] >> (at % 2 * 4) & 15;
                bytes.push(scale);
                bytes.extend((0..VALUE_BYTES).map(|at| value(at) | value(at + VALUE_BYTES) << 4));
            }
            Ok(bytes)
        },
    ))
}
