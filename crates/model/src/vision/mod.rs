//! From an image's bytes to the embeddings that stand for it in a prompt.
//!
//! A [`Processor`] needs only a model's small files. From an image's header it gives a [`Layout`], which is enough to count
//! tokens. Later it cuts the pixels into *views*, and a [`Tower`] makes each view a run of tokens.
//!
//! `pixels` decodes and resizes for every family. `idefics`, `qwen` and `gemma` each have one's sizes, text and tower.

mod gemma;
mod idefics;
mod pixels;
mod qwen;

use std::path::Path;

use candle_core::Tensor;
use pavio_kernels::{Array, StepLimits};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use self::pixels::Filter;
pub use self::pixels::{ImageError, MAX_PIXELS, Patches, Size};
use crate::{
    ModelError,
    config::settings,
    error::read_json,
    stack::{Device, Pass, Stack, Weights},
};

/// Of one view. A tower's memory grows with them, and its time with their square.
const MAX_PATCHES: usize = 16_384;

/// How an image is resized and cut, and what stands for it in a prompt.
#[derive(Clone, Debug)]
pub struct Layout {
    /// It has one placeholder token for each view.
    pub text: String,
    /// It is resized to each of these in turn.
    sizes: Vec<Size>,
    /// The views are then tiles of this size, and last the whole at that size. Without it, the whole is the one view.
    tile: Option<Size>,
}

/// What the decoder must know of a family's images.
#[derive(Clone, Copy)]
pub struct Habits {
    /// What a template writes for an image.
    pub marker: &'static str,
    pub placeholder: u32,
    /// The token that a view's run is made of.
    pub filler: u32,
    /// Whether RoPE turns an image's tokens by their rows and columns.
    pub has_coordinates: bool,
    /// Whether they see each other, in the layers that have a window.
    pub see_each_other: bool,
}

/// A view is cut into square patches, and each square of `merge` by `merge` of those becomes a token.
#[derive(Clone, Copy)]
struct Geometry {
    patch_size: usize,
    merge: usize,
    max_patches: usize,
}

trait Family: Send + Sync {
    fn habits(&self) -> Habits;

    fn geometry(&self) -> Geometry;

    /// With `is_coarse` it takes few tokens.
    fn layout(&self, size: Size, is_coarse: bool) -> Layout;

    /// How its tensors' names start.
    fn prefixes(&self) -> &'static [&'static str];

    /// The width of the tower's residual stream, and of its MLP.
    fn widths(&self) -> [usize; 2];

    /// Its embeddings are `text_width` wide.
    fn load(&self, weights: &Weights, text_width: usize, limits: StepLimits) -> Result<Tower, ModelError>;
}

/// All of a tower that is not its stack.
trait Ends: Send + Sync {
    fn embed(&self, pass: &Pass, patches: &Patches) -> candle_core::Result<Array>;

    /// From the patches' last states to the tokens' embeddings.
    fn merge(&self, pass: &Pass, hidden: &Array) -> candle_core::Result<Array>;
}

pub struct Tower {
    stack: Stack,
    ends: Box<dyn Ends>,
}

impl Tower {
    /// `f32` `[tokens, the decoder's hidden size]`. Blocking.
    pub fn encode(&self, patches: &Patches) -> candle_core::Result<Tensor> {
        self.stack.run(std::slice::from_ref(&patches.coordinates), |pass| {
            let embedded = self.ends.embed(pass, patches)?;
            let hidden = pass.blocks(embedded)?;
            self.ends.merge(pass, &hidden)
        })
    }
}

/// A model's `config.json`, and the settings of its image processor.
struct Files<'a> {
    folder: &'a Path,
    config: Value,
    processor: Value,
}

impl Files<'_> {
    /// `vision_config`, over transformers' defaults.
    fn tower<T: DeserializeOwned>(&self, defaults: Value) -> Result<T, ModelError> {
        settings(&self.folder.join("config.json"), &over(defaults, &self.config["vision_config"]))
    }

    fn model<T: DeserializeOwned>(&self, defaults: Value) -> Result<T, ModelError> {
        settings(&self.folder.join("config.json"), &over(defaults, &self.config))
    }

    fn processor<T: DeserializeOwned>(&self, defaults: Value) -> Result<T, ModelError> {
        settings(&self.folder.join("preprocessor_config.json"), &over(defaults, &self.processor))
    }
}

fn over(mut defaults: Value, written: &Value) -> Value {
    for (key, value) in written.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        defaults[key] = value.clone();
    }
    defaults
}

#[derive(Clone, Copy, Deserialize)]
struct Colours {
    resample: Filter,
    rescale_factor: f32,
    do_rescale: bool,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

pub struct Processor {
    family: Box<dyn Family>,
    colours: Colours,
}

impl Processor {
    /// `None` for a model that has no tower.
    pub fn read(folder: &Path) -> Result<Option<Self>, ModelError> {
        let config: Value = read_json(&folder.join("config.json"))?;
        if config["vision_config"].is_null() {
            return Ok(None);
        }
        let (read, resample, do_normalize): (fn(&Files) -> _, _, _) = match config["model_type"].as_str() {
            Some("idefics3") => (idefics::read, 1, true),
            Some("qwen3_5" | "qwen3_5_moe") => (qwen::read, 3, true),
            Some("gemma4") => (gemma::read, 3, false),
            _ => {
                return Err(ModelError::Unsupported(format!(
                    "Pavio has no vision tower for {}",
                    config["model_type"]
                )));
            }
        };
        // transformers 5 saves them inside the whole processor's.
        let whole = read_json::<Value>(&folder.join("processor_config.json")).unwrap_or_default();
        let processor = match &whole["image_processor"] {
            Value::Null => read_json(&folder.join("preprocessor_config.json"))?,
            nested => nested.clone(),
        };
        let files = Files { folder, config, processor };
        let colours = files.processor(json!({
            "resample": resample, "rescale_factor": 1.0 / 255.0, "do_rescale": true, "do_normalize": do_normalize,
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
        }))?;
        let family = read(&files)?;
        let Geometry { merge, max_patches, .. } = family.geometry();
        if !(merge * merge..=MAX_PATCHES).contains(&max_patches) {
            let message =
                format!("its images have up to {max_patches} patches, and Pavio takes {MAX_PATCHES}");
            return Err(ModelError::Unsupported(message));
        }
        Ok(Some(Self { family, colours }))
    }

    pub fn habits(&self) -> Habits {
        self.family.habits()
    }

    /// Of one view.
    pub fn max_tokens(&self) -> usize {
        let Geometry { merge, max_patches, .. } = self.family.geometry();
        max_patches / (merge * merge)
    }

    /// It reads only the image's header.
    pub fn layout(&self, image: &[u8], is_coarse: bool) -> Result<Layout, ImageError> {
        let layout = self.family.layout(pixels::measure(image)?, is_coarse);
        match self.grids(&layout).iter().all(|grid| (1..=self.max_tokens()).contains(&grid.area())) {
            true => Ok(layout),
            false => Err(ImageError::Narrow),
        }
    }

    /// The rows and columns of each view's tokens.
    pub fn grids(&self, layout: &Layout) -> Vec<Size> {
        let (Geometry { patch_size, merge, .. }, whole) =
            (self.family.geometry(), layout.sizes[layout.sizes.len() - 1]);
        let views = layout.tile.map_or(vec![whole], |tile| vec![tile; whole.area() / tile.area() + 1]);
        views.into_iter().map(|view| view.divided(patch_size * merge)).collect()
    }

    /// Decodes an image, and gives the patches of each view as they are asked for. Blocking.
    pub fn views(
        &self,
        image: &[u8],
        layout: &Layout,
    ) -> Result<impl Iterator<Item = Patches> + use<>, ImageError> {
        let filter = self.colours.resample;
        let whole = layout
            .sizes
            .iter()
            .fold(pixels::decode(image)?, |image, &size| pixels::resize(image, size, filter));
        let mut views = layout.tile.map(|tile| pixels::tiles(&whole, tile)).unwrap_or_default();
        views.push(layout.tile.into_iter().fold(whole, |whole, tile| pixels::resize(whole, tile, filter)));
        let (geometry, colours) = (self.family.geometry(), self.colours);
        Ok(views.into_iter().map(move |view| Patches::of(&view, geometry, &colours)))
    }

    /// Finds the tower's weights, and reads none yet.
    pub fn open_tower(&self, folder: &Path, device: Device) -> Result<TowerFiles<'_>, ModelError> {
        Ok(TowerFiles { processor: self, weights: Weights::open(folder, device)? })
    }
}

pub struct TowerFiles<'a> {
    processor: &'a Processor,
    weights: Weights,
}

impl TowerFiles<'_> {
    /// About what its weights and its largest view take.
    pub fn num_bytes(&self) -> u64 {
        let family = &self.processor.family;
        let ([hidden, inner], activation) =
            (family.widths(), self.weights.device.activation_dtype().size_in_bytes());
        let patch_bytes = (20 * hidden + 4 * inner) * activation;
        self.weights.num_bytes(family.prefixes()) + (family.geometry().max_patches * patch_bytes) as u64
    }

    /// On a GPU it also runs the largest view, before the KV cache takes what is left of the card.
    pub fn load(self, text_width: usize) -> Result<Tower, ModelError> {
        let (Processor { family, colours }, weights) = (self.processor, self.weights);
        let geometry @ Geometry { patch_size, merge, max_patches } = family.geometry();
        let limits = StepLimits { max_tokens: max_patches, max_sequences: 1, max_context: max_patches };
        let tower = family.load(&weights, text_width, limits)?;
        if weights.device.backend.is_gpu() {
            let (num_tokens, side) = (self.processor.max_tokens(), patch_size * merge);
            let num_rows =
                (1..=num_tokens.isqrt()).rfind(|&rows| num_tokens.is_multiple_of(rows)).unwrap_or(1);
            let largest =
                pixels::blank(Size { height: num_rows * side, width: num_tokens / num_rows * side });
            tower.encode(&Patches::of(&largest, geometry, colours))?;
        }
        Ok(tower)
    }
}

/// The frequencies of RoPE along one of a view's two axes, and again for the other.
fn axial_frequencies(head_dim: usize, theta: f32) -> Result<Vec<f32>, ModelError> {
    if !head_dim.is_multiple_of(4) {
        return Err(ModelError::Unsupported(format!("RoPE along two axes cannot turn heads of {head_dim}")));
    }
    let along_one = (0..head_dim / 4).map(|pair| 1.0 / theta.powf((4 * pair) as f32 / head_dim as f32));
    Ok(along_one.clone().chain(along_one).collect())
}

#[derive(Deserialize)]
struct RopeParameters {
    rope_theta: f32,
}
