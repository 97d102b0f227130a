//! RoPE's settings, in each of their spellings, as the frequencies that a layer turns by.

use std::f32::consts::TAU;

use serde_json::{Map, Value};

use super::family::{Family, Windows};
use crate::ModelError;

#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    frequencies: Vec<f32>,
    /// Multiplies every cosine and sine.
    pub magnitude: f32,
    /// longrope's other frequencies, for a context past this many tokens.
    pub long: Option<(usize, Vec<f32>)>,
    /// The context that YaRN stretches the model to.
    pub stretched_context: usize,
    /// M-RoPE's: how many pairs turn by a token's row in its image, and how many by its column.
    pub spatial_pairs: Option<[usize; 2]>,
}

impl RopeConfig {
    /// For a layer that has no RoPE.
    pub fn none(head_dim: usize) -> Self {
        Self {
            frequencies: vec![0.0; head_dim / 2],
            magnitude: 1.0,
            long: None,
            stretched_context: 0,
            spatial_pairs: None,
        }
    }

    /// Time, rows and columns take turns, until those two have had their pairs.
    pub fn axis_of(&self, pair: usize) -> u32 {
        match (pair % 3, self.spatial_pairs) {
            (axis @ 1.., Some(counts)) if pair / 3 < counts[axis - 1] => axis as u32,
            _ => 0,
        }
    }

    /// transformers changes longrope's frequencies when a sequence outgrows the original context, and computes the
    /// sequence again. Cached keys rule that out here, so the longest context that is served decides.
    pub fn frequencies(&self, max_context: usize) -> &[f32] {
        match &self.long {
            Some((original, long)) if max_context > *original => long,
            _ => &self.frequencies,
        }
    }

    pub fn read(
        json: &Value,
        family: &Family,
        is_sliding: bool,
        head_dim: usize,
        notes: &mut Vec<String>,
    ) -> Result<Self, ModelError> {
        let rope = Settings::gather(json, family, is_sliding);
        let theta = match rope.optional("rope_theta")? {
            Some(theta) => theta,
            None => {
                let theta = family.default_theta(is_sliding);
                let key = if is_sliding { "rope_local_base_freq" } else { "rope_theta" };
                // Gemma's own files leave both out.
                if !family.is_gemma {
                    notes.push(format!("the model gives no {key}, so it is {theta}, as in transformers"));
                }
                theta
            }
        };
        let share = rope.optional("partial_rotary_factor")?.unwrap_or(1.0);
        let kind =
            ["rope_type", "type"].iter().map(|key| &rope.0[key]).find(|&it| !it.is_null() && it != "default");
        // Its pairs span the whole head, and only the first of them turn.
        let is_proportional = kind.is_some_and(|kind| kind == "proportional") && share <= 1.0;
        let (num_turning, share) =
            ((head_dim as f64 * share / 2.0) as usize, if is_proportional { 1.0 } else { share });
        let dim = (head_dim as f64 * share) as usize;
        if share > 1.0 || dim == 0 || !dim.is_multiple_of(2) || (share < 1.0 && !family.has_partial_rope) {
            return Err(ModelError::Unsupported(format!(
                "the model's partial_rotary_factor is {share}, which a {} model with heads of {head_dim} cannot have",
                family.model_type
            )));
        }
        let plain = (0..dim / 2).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / dim as f32));
        let section =
            |axis: usize, default| rope.0["mrope_section"][axis].as_u64().unwrap_or(default) as usize;
        let spatial_pairs = family.is_hybrid.then(|| [section(1, 11), section(2, 10)]);
        let unscaled = Self { frequencies: plain.collect(), spatial_pairs, ..Self::none(0) };
        let max_positions = json["max_position_embeddings"].as_f64().unwrap_or_default();
        match kind.map(|kind| kind.as_str().ok_or(kind)) {
            // `dynamic` only acts past max_position_embeddings, which is never served.
            None | Some(Ok("dynamic")) => Ok(unscaled),
            Some(Ok("linear")) => {
                let factor = rope.number("factor")? as f32;
                Ok(unscaled.map(|_, frequency| frequency / factor))
            }
            Some(Ok("proportional")) => {
                let factor = rope.optional("factor")?.unwrap_or(1.0) as f32;
                Ok(unscaled.map(|pair, frequency| if pair < num_turning { frequency / factor } else { 0.0 }))
            }
            Some(Ok("llama3")) => unscaled.llama3(&rope),
            // Phi-3's first files called longrope so.
            Some(Ok("su" | "yarn")) if family.is_fused => unscaled.longrope(&rope, max_positions),
            Some(Ok("longrope")) => unscaled.longrope(&rope, max_positions),
            Some(Ok("yarn")) => unscaled.yarn(&rope, theta, max_positions),
            Some(_) => Err(ModelError::Unsupported(format!(
                "the model asks for {} RoPE scaling; Pavio has default, linear, dynamic, llama3, yarn, longrope and \
                 proportional",
                kind.unwrap_or_default()
            ))),
        }
    }

    fn map(self, scale: impl Fn(usize, f32) -> f32) -> Self {
        let frequencies = self.frequencies.iter().enumerate().map(|(pair, &it)| scale(pair, it)).collect();
        Self { frequencies, ..self }
    }

    /// Pairs that turn often within the original context keep their speed; those that hardly turn slow down.
    fn llama3(self, rope: &Settings) -> Result<Self, ModelError> {
        let (factor, original) = (rope.number("factor")? as f32, rope.number(ORIGINAL)? as f32);
        let (low, high) = (rope.number("low_freq_factor")? as f32, rope.number("high_freq_factor")? as f32);
        Ok(self.map(|_, frequency| {
            let kept = ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        }))
    }

    /// Like `llama3`, but the ramp runs over the pairs' indices, and attention is sharpened.
    fn yarn(self, rope: &Settings, theta: f64, max_positions: f64) -> Result<Self, ModelError> {
        let original = rope.number(ORIGINAL)?;
        let factor = rope.optional("factor")?.unwrap_or(max_positions / original);
        let dim = 2.0 * self.frequencies.len() as f64;
        let pair_that_turns =
            |times: f64| dim * (original / (times * f64::from(TAU))).ln() / (2.0 * theta.ln());
        let mut low = pair_that_turns(rope.optional("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_that_turns(rope.optional("beta_slow")?.unwrap_or(1.0));
        if rope.0["truncate"] != false {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let width = if low == high { 0.001 } else { high - low };

        let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weight = |key: &str| rope.0[key].as_f64().filter(|&weight| weight != 0.0);
        let magnitude = match (rope.optional("attention_factor")?, weight("mscale"), weight("mscale_all_dim"))
        {
            (Some(given), ..) => given,
            (None, Some(above), Some(below)) => sharpening(above) / sharpening(below),
            _ => sharpening(1.0),
        };
        let scaled = self.map(|pair, frequency| {
            let slowed = ((pair as f64 - low) / width).clamp(0.0, 1.0) as f32;
            slowed * frequency / factor as f32 + (1.0 - slowed) * frequency
        });
        Ok(Self { magnitude: magnitude as f32, stretched_context: (original * factor) as usize, ..scaled })
    }

    /// Each pair has a factor of its own.
    fn longrope(self, rope: &Settings, max_positions: f64) -> Result<Self, ModelError> {
        let divided = |key: &str| {
            let factors = rope.0[key].as_array().into_iter().flatten();
            let factors: Option<Vec<_>> = factors.map(|it| it.as_f64().filter(|&it| it > 0.0)).collect();
            let num_pairs = self.frequencies.len();
            let factors = factors.filter(|factors| factors.len() == num_pairs).ok_or_else(|| {
                ModelError::Unsupported(format!("RoPE's {key} must list {num_pairs} positive numbers"))
            })?;
            Ok::<_, ModelError>(self.frequencies.iter().zip(factors).map(|(it, by)| it / by as f32).collect())
        };
        let original = rope.number(ORIGINAL)?;
        let factor = rope.optional("factor")?.unwrap_or(max_positions / original);
        let magnitude =
            rope.optional("attention_factor")?.unwrap_or((1.0 + factor.max(1.0).ln() / original.ln()).sqrt());
        let (frequencies, long): (Vec<_>, _) = (divided("short_factor")?, divided("long_factor")?);
        let long = (long != frequencies).then_some((original as usize, long));
        Ok(Self { frequencies, magnitude: magnitude as f32, long, stretched_context: 0, ..self })
    }
}

const ORIGINAL: &str = "original_max_position_embeddings";

/// One kind of layer's settings, under the names of transformers 5.
struct Settings(Value);

impl Settings {
    /// Reads `rope_parameters`, which may have a part for each kind of layer, over the keys of transformers 4.
    fn gather(json: &Value, family: &Family, is_sliding: bool) -> Self {
        let has_own_rope = is_sliding && matches!(family.windows, Windows::Patterned);
        let theta = &json[if has_own_rope { "rope_local_base_freq" } else { "rope_theta" }];
        let mut rope = Map::from_iter([
            ("rope_theta".to_owned(), theta.clone()),
            ("partial_rotary_factor".to_owned(), json["partial_rotary_factor"].clone()),
            (ORIGINAL.to_owned(), json["max_position_embeddings"].clone()),
        ]);
        for settings in [&json["rope_parameters"], &json["rope_scaling"]] {
            let is_nested =
                ["full_attention", "sliding_attention"].iter().any(|kind| settings.get(kind).is_some());
            let settings = match (is_nested, has_own_rope) {
                (true, true) => &settings["sliding_attention"],
                (true, false) => &settings["full_attention"],
                (false, true) => &Value::Null,
                (false, false) => settings,
            };
            rope.extend(settings.as_object().cloned().unwrap_or_default());
        }
        if !json[ORIGINAL].is_null() {
            rope.insert(ORIGINAL.to_owned(), json[ORIGINAL].clone());
        }
        Self(rope.into())
    }

    fn number(&self, key: &str) -> Result<f64, ModelError> {
        self.0[key].as_f64().filter(|&number| number > 0.0).ok_or_else(|| {
            ModelError::Unsupported(format!("RoPE's {key} is {}; set it to a positive number", self.0[key]))
        })
    }

    fn optional(&self, key: &str) -> Result<Option<f64>, ModelError> {
        (!self.0[key].is_null()).then(|| self.number(key)).transpose()
    }
}
