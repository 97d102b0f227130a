//! Gives each expert's matrices names of their own, as Qwen publishes them. Other files hold those of all a layer's
//! experts in one tensor.

use std::collections::BTreeMap;

use super::Stored;

/// Such tensors, by the ends of their names, with the matrices that each expert has in them.
const FUSED: [(&str, &[&str]); 11] = [
    // As transformers holds them.
    ("experts.gate_up_proj", &["gate_proj", "up_proj"]),
    ("experts.down_proj", &["down_proj"]),
    // As Granite is published.
    ("input_linear.weight", &["gate_proj", "up_proj"]),
    ("output_linear.weight", &["down_proj"]),
    // As in a GGUF file.
    ("ffn_gate_up_exps.weight", &["gate_proj", "up_proj"]),
    ("ffn_gate_exps.weight", &["gate_proj"]),
    ("ffn_up_exps.weight", &["up_proj"]),
    ("ffn_down_exps.weight", &["down_proj"]),
    ("ffn_gate_exps.bias", &["gate_proj"]),
    ("ffn_up_exps.bias", &["up_proj"]),
    ("ffn_down_exps.bias", &["down_proj"]),
];

/// Keeps a damaged header from listing tensors without end. No configuration has as many.
pub(super) const MAX_EXPERTS: usize = 1 << 12;

/// A fused tensor that cannot be split stays, and so has no place in the model.
pub fn split(mut tensors: BTreeMap<String, Stored>) -> BTreeMap<String, Stored> {
    let fused = tensors.iter().filter_map(|(name, tensor)| Some((name.clone(), matrices_of(name, tensor)?)));
    for (name, matrices) in fused.collect::<Vec<_>>() {
        if matrices.iter().all(|(own_name, _)| !tensors.contains_key(own_name)) {
            tensors.remove(&name);
            tensors.extend(matrices);
        }
    }
    tensors
}

fn matrices_of(name: &str, tensor: &Stored) -> Option<Vec<(String, Stored)>> {
    let (holder, projections) =
        FUSED.iter().find_map(|(end, projections)| Some((name.strip_suffix(end)?, projections)))?;
    let [num_experts @ 1..=MAX_EXPERTS, num_rows, ..] = tensor.shape[..] else { return None };
    if !num_rows.is_multiple_of(projections.len()) {
        return None;
    }
    let (own_rows, parameter) =
        (num_rows / projections.len(), if name.ends_with(".bias") { "bias" } else { "weight" });
    let matrices = (0..num_experts).flat_map(|expert| {
        projections.iter().enumerate().map(move |(index, projection)| {
            let rows = tensor.item(expert).rows(index * own_rows..(index + 1) * own_rows);
            (format!("{holder}experts.{expert}.{projection}.{parameter}"), rows)
        })
    });
    Some(matrices.collect())
}
