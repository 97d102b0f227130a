//! A conversation's images: first as runs of tokens, which their headers decide, and then as embeddings.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Tensor};
use lru::LruCache;
use pavio_chat::{Cancellation, Conversation, ImageSource, MAX_IMAGES, Output, RequestError};
use pavio_engine::{ImageRun, TokenId};
use pavio_model::vision::{Layout, Patches, Processor, Size, Tower};
use sha2::{Digest, Sha256};

use crate::{JobError, ServedModel, TokenizedJob};

/// An agent sends its images again in every turn.
const CACHE_BYTES: usize = 512 << 20;

/// What reads a model's images.
pub struct Vision {
    processor: Processor,
    /// `None` under a script.
    tower: Option<Tower>,
    /// Of an embedding.
    width: usize,
    /// The embeddings of each view, by the scope and the image's hash.
    cache: Mutex<Cache>,
}

struct Cache {
    views: LruCache<(String, [u8; 32]), Vec<Tensor>>,
    num_bytes: usize,
}

impl Default for Cache {
    fn default() -> Self {
        Self { views: LruCache::unbounded(), num_bytes: 0 }
    }
}

/// An image that has its place in a prompt.
pub(crate) struct PlacedImage {
    param: String,
    bytes: Arc<[u8]>,
    is_coarse: bool,
    layout: Layout,
    /// Of each view.
    starts: Vec<usize>,
    /// The views that have been encoded, and those that are left once it has been decoded.
    encoded: Vec<Tensor>,
    patches: Option<Box<dyn Iterator<Item = Patches> + Send + Sync>>,
}

/// A conversation as tokens.
pub struct ChatPrompt {
    pub tokens: Vec<TokenId>,
    pub(crate) images: Vec<PlacedImage>,
    pub(crate) output: Output,
}

fn refusal(param: &str, reason: impl std::fmt::Display) -> RequestError {
    RequestError::new("invalid_image", param, format!("invalid `{param}`: {reason}"))
}

impl ServedModel {
    /// What reads a conversation's images, if it has any. It refuses those that this model cannot take.
    pub fn vision_for(&self, conversation: &Conversation) -> Result<Option<&Vision>, RequestError> {
        let Some(first) = conversation.images().next() else { return Ok(None) };
        if let Some(extra) = conversation.images().nth(MAX_IMAGES) {
            return Err(refusal(
                &extra.param,
                format_args!("a request may have {MAX_IMAGES} images; send fewer"),
            ));
        }
        let unsupported = |reason| {
            RequestError::new(
                "unsupported_value",
                &first.param,
                format!("unsupported `{}`: it is an image, but {reason}", first.param),
            )
        };
        self.vision.as_deref().map(Some).map_err(unsupported)
    }

    /// Renders and tokenizes a conversation, whose images are bytes by now. It decodes none. Blocking.
    pub fn prepare(&self, conversation: &mut Conversation) -> Result<ChatPrompt, RequestError> {
        let Some(vision) = self.vision_for(conversation)? else {
            self.apply_tool_aid(conversation);
            let prepared = self.chat.prepare(conversation)?;
            return Ok(ChatPrompt { tokens: prepared.prompt, images: Vec::new(), output: prepared.output });
        };
        let mut images = Vec::new();
        for image in conversation.images_mut() {
            let ImageSource::Bytes(bytes) = &image.source else {
                return Err(refusal(&image.param, "it was not read"));
            };
            let layout = vision
                .processor
                .layout(bytes, image.is_coarse)
                .map_err(|error| refusal(&image.param, error))?;
            (image.marker, image.text) = (vision.processor.habits().marker, layout.text.clone());
            let (param, bytes) = (image.param.clone(), bytes.clone());
            images.push(Some(PlacedImage {
                param,
                bytes,
                is_coarse: image.is_coarse,
                layout,
                starts: Vec::new(),
                encoded: Vec::new(),
                patches: None,
            }));
        }
        let prepared = self.chat.prepare(conversation)?;
        let mut images =
            Vec::from_iter(prepared.image_order.iter().filter_map(|&index| images[index].take()));
        let tokens = vision.make_runs(&prepared.prompt, &mut images)?;
        Ok(ChatPrompt { tokens, images, output: prepared.output })
    }
}

impl Vision {
    pub(crate) fn new(processor: Processor, tower: Option<Tower>, width: usize) -> Self {
        Self { processor, tower, width, cache: Mutex::default() }
    }

    /// Replaces each view's one placeholder with its run, and notes where that starts.
    fn make_runs(
        &self,
        prompt: &[TokenId],
        images: &mut [PlacedImage],
    ) -> Result<Vec<TokenId>, RequestError> {
        let habits = self.processor.habits();
        let (mut texts, mut tokens) = (prompt.split(|&token| token == habits.placeholder), Vec::new());
        for image in images {
            for grid in self.processor.grids(&image.layout) {
                tokens.extend(texts.next().unwrap_or_default());
                image.starts.push(tokens.len());
                tokens.extend(std::iter::repeat_n(habits.filler, grid.area()));
            }
        }
        match Vec::from_iter(texts)[..] {
            [rest @ [_, ..]] => Ok([&tokens, rest].concat()),
            _ => Err(RequestError::invalid(
                "messages",
                "the prompt's images do not match their placeholders, or it ends in one",
            )),
        }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn clear_cache(&self) {
        *self.cache() = Cache::default();
    }

    /// Of an image's embeddings.
    pub(crate) fn num_bytes(&self, image: &PlacedImage) -> usize {
        let num_tokens: usize = self.processor.grids(&image.layout).iter().map(|grid| grid.area()).sum();
        num_tokens * self.width * size_of::<f32>()
    }

    /// Encodes up to `max_views` more of an image's views, and gives its runs once it has them all.
    fn advance(
        &self,
        image: &mut PlacedImage,
        scope: &str,
        max_views: usize,
        cancellation: &Cancellation,
    ) -> Result<Option<Vec<ImageRun>>, JobError> {
        let hasher = Sha256::new().chain_update([u8::from(image.is_coarse)]).chain_update(&image.bytes);
        let (key, grids) =
            ((scope.to_owned(), hasher.finalize().into()), self.processor.grids(&image.layout));
        if let Some(views) = self.cache().views.get(&key) {
            return Ok(Some(self.runs(image, key.1, views)));
        }
        let mut patches = match image.patches.take() {
            Some(patches) => patches,
            None => Box::new(
                self.processor
                    .views(&image.bytes, &image.layout)
                    .map_err(|error| refusal(&image.param, error))?,
            ),
        };
        for (grid, view) in grids[image.encoded.len()..].iter().take(max_views).zip(&mut patches) {
            cancellation.check()?;
            let embeddings = match &self.tower {
                Some(tower) => tower.encode(&view),
                None => Tensor::zeros((grid.area(), 1), DType::F32, &Device::Cpu),
            };
            image.encoded.push(
                embeddings.map_err(|error| JobError::Failed(format!("the vision tower failed: {error}")))?,
            );
        }
        if image.encoded.len() < grids.len() {
            image.patches = Some(patches);
            return Ok(None);
        }
        let runs = self.runs(image, key.1, &image.encoded);
        self.remember(key, std::mem::take(&mut image.encoded));
        Ok(Some(runs))
    }

    fn runs(&self, image: &PlacedImage, hash: [u8; 32], views: &[Tensor]) -> Vec<ImageRun> {
        let (habits, grids) = (self.processor.habits(), self.processor.grids(&image.layout));
        let run = |((embeddings, grid), &start): ((&Tensor, Size), &usize)| ImageRun {
            positions: start..start + grid.area(),
            hash,
            embeddings: embeddings.clone(),
            width: habits.has_coordinates.then_some(grid.width),
            is_indivisible: habits.see_each_other,
        };
        views.iter().zip(grids).zip(&image.starts).map(run).collect()
    }

    fn remember(&self, key: (String, [u8; 32]), views: Vec<Tensor>) {
        let size =
            |views: &[Tensor]| views.iter().map(|view| view.elem_count() * size_of::<f32>()).sum::<usize>();
        let mut cache = self.cache();
        cache.num_bytes += size(&views);
        cache.num_bytes -= cache.views.put(key, views).map_or(0, |same| size(&same));
        while cache.num_bytes > CACHE_BYTES
            && let Some((_, oldest)) = cache.views.pop_lru()
        {
            cache.num_bytes -= size(&oldest);
        }
    }
}

impl TokenizedJob {
    /// Whether an image is yet to be encoded, which must be done before the job runs.
    pub fn has_images_to_encode(&self) -> bool {
        self.prompts.iter().any(|prompt| !prompt.images.is_empty())
    }

    /// Makes the embeddings of one image, or in the background of one view, which is then all that others wait for. Blocking.
    pub fn encode_next_image(&mut self, cancellation: &Cancellation) -> Result<(), JobError> {
        let prompt = self.prompts.iter_mut().find(|prompt| !prompt.images.is_empty());
        if let Some((prompt, vision)) = prompt.zip(self.model.vision.as_ref().ok()) {
            let max_views = if self.is_background { 1 } else { usize::MAX };
            if let Some(runs) = vision.advance(&mut prompt.images[0], &self.scope, max_views, cancellation)? {
                prompt.images.remove(0);
                prompt.runs.extend(runs);
            }
        }
        Ok(())
    }
}
