//! `quantization_config`: how another library has packed a model's matrices.

use pavio_kernels::BlockFormat;
use serde_json::Value;

use crate::ModelError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    Integers(Integers),
    /// E4M3, with a scale for the matrix, for each row, or for each square of this side.
    Fp8 {
        block: usize,
    },
    /// Only the experts.
    Mxfp4,
}

/// Four bits for each weight, with a scale and a zero for each group of inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Integers {
    pub library: Library,
    /// `None` if a row is one group.
    pub group_size: Option<usize>,
    /// Whether every zero is 8.
    pub is_symmetric: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Library {
    Awq,
    /// Its first format stores each zero less one.
    Gptq {
        is_first_format: bool,
    },
    CompressedTensors,
}

const USUAL_BLOCK: usize = 128;

impl Integers {
    /// What holds it, exactly if it is symmetric. Otherwise a group's least weight is rounded to `f16`.
    pub fn format(self) -> BlockFormat {
        if self.is_symmetric { BlockFormat::Q4_0 } else { BlockFormat::Q4_1 }
    }
}

impl Packing {
    /// `json` is all of `config.json`.
    pub fn of(json: &Value) -> Result<Option<Self>, ModelError> {
        let all = [json, &json["text_config"]].map(|it| &it["quantization_config"]);
        let Some(settings) = all.into_iter().find(|settings| settings.is_object()) else { return Ok(None) };
        let method = settings["quant_method"].as_str().unwrap_or("bitsandbytes").to_lowercase();
        let packing = match method.as_str() {
            "awq" => awq(settings),
            "gptq" => gptq(settings),
            "compressed-tensors" => compressed_tensors(settings),
            "fp8" => fp8(&settings["weight_block_size"]),
            "mxfp4" => Ok(Self::Mxfp4),
            _ => Err(String::new()),
        };
        packing.map(Some).map_err(|detail| {
            ModelError::Unsupported(format!(
                "the model's weights are quantized with {method}{detail}, which Pavio cannot read; serve a GGUF \
                 file, or the unquantized model with --quantize q8_0 or q4_k"
            ))
        })
    }
}

/// The error completes "quantized with METHOD".
type Read<T> = Result<T, String>;

fn integers(library: Library, bits: &Value, group_size: &Value, is_symmetric: bool) -> Read<Packing> {
    let group_size = group_size.as_u64().map(|size| size as usize);
    match group_size {
        _ if *bits != 4 => Err(format!(" to {bits} bits")),
        Some(size) if size == 0 || !size.is_multiple_of(BlockFormat::Q4_0.block_size()) => {
            Err(format!(" in groups of {size}"))
        }
        _ => Ok(Packing::Integers(Integers { library, group_size, is_symmetric })),
    }
}

/// In lower case. Libraries have renamed the key.
fn layout(settings: &Value) -> Option<String> {
    ["checkpoint_format", "format", "version"]
        .iter()
        .find_map(|key| settings[key].as_str())
        .map(str::to_lowercase)
}

fn awq(settings: &Value) -> Read<Packing> {
    match layout(settings).filter(|layout| layout != "gemm") {
        Some(other) => Err(format!(" in its {other} layout")),
        None => integers(Library::Awq, &settings["bits"], &settings["group_size"], false),
    }
}

const REORDERED: &str = " with its inputs reordered by activation";

fn gptq(settings: &Value) -> Read<Packing> {
    let is_first_format = match layout(settings).as_deref() {
        None | Some("gptq") => true,
        Some("gptq_v2") => false,
        Some(other) => return Err(format!(" in its {other} layout")),
    };
    if settings["desc_act"] == true && settings["static_groups"] != true && settings["group_size"] != -1 {
        return Err(format!("{REORDERED} (desc_act)"));
    }
    integers(
        Library::Gptq { is_first_format },
        &settings["bits"],
        &settings["group_size"],
        settings["sym"] != false,
    )
}

fn fp8(sides: &Value) -> Read<Packing> {
    match (sides[0].as_u64(), &sides[1]) {
        _ if sides.is_null() => Ok(Packing::Fp8 { block: USUAL_BLOCK }),
        (Some(side @ 1..), other) if *other == side => Ok(Packing::Fp8 { block: side as usize }),
        _ => Err(format!(" in blocks of {sides}")),
    }
}

fn compressed_tensors(settings: &Value) -> Read<Packing> {
    if settings["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
        return Err(" and rotated".to_owned());
    }
    let packing = |weights: &Value| match (weights["type"].as_str(), &weights["num_bits"]) {
        (Some("float"), bits) if *bits == 8 && weights["strategy"] != "group" => {
            fp8(&weights["block_structure"])
        }
        (Some("float"), bits) => Err(format!(" to groups of floats of {bits} bits")),
        _ if weights["actorder"] == "group" || weights["actorder"] == true => Err(REORDERED.to_owned()),
        (_, bits) => {
            integers(Library::CompressedTensors, bits, &weights["group_size"], weights["symmetric"] != false)
        }
    };
    let groups = settings["config_groups"].as_object().into_iter().flatten();
    let mut packings = groups.map(|(_, group)| packing(&group["weights"])).collect::<Read<Vec<_>>>()?;
    packings.dedup();
    match packings[..] {
        [only] => Ok(only),
        _ => Err(format!(" in {} schemes", packings.len())),
    }
}
