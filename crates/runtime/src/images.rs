//! A conversation's images: first as runs of tokens, which their headers decide, and then as embeddings.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Tensor};
use lru::LruCache;
use pavio_chat::{Cancellation, Conversation, ImageSource, MAX_IMAGES, Output, RequestError};
use pavio_engine::{ImageRun, TokenId};
use pavio_model::vision::{Layout, Processor, Size, Tower};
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

    fn runs(
        &self,
        image: &PlacedImage,
        scope: &str,
        cancellation: &Cancellation,
    ) -> Result<Vec<ImageRun>, JobError> {
        let hash = Sha256::new()
            .chain_update([u8::from(image.is_coarse)])
            .chain_update(&image.bytes)
            .finalize()
            .into();
        let key = (scope.to_owned(), hash);
        let cached = self.cache().views.get(&key).cloned();
        let views = match cached {
            Some(views) => views,
            None => self.remember(key, self.encode(image, cancellation)?),
        };
        let (habits, grids) = (self.processor.habits(), self.processor.grids(&image.layout));
        let run = |((embeddings, grid), &start): ((Tensor, Size), &usize)| ImageRun {
            positions: start..start + grid.area(),
            hash,
            embeddings,
            width: habits.has_coordinates.then_some(grid.width),
            is_indivisible: habits.see_each_other,
        };
        Ok(views.into_iter().zip(grids).zip(&image.starts).map(run).collect())
    }

    fn encode(&self, image: &PlacedImage, cancellation: &Cancellation) -> Result<Vec<Tensor>, JobError> {
        let views = self
            .processor
            .views(&image.bytes, &image.layout)
            .map_err(|error| refusal(&image.param, error))?;
        let encode = |(patches, grid): (_, Size)| {
            cancellation.check()?;
            let embeddings = match &self.tower {
                Some(tower) => tower.encode(&patches),
                None => Tensor::zeros((grid.area(), 1), DType::F32, &Device::Cpu),
            };
            embeddings.map_err(|error| JobError::Failed(format!("the vision tower failed: {error}")))
        };
        views.zip(self.processor.grids(&image.layout)).map(encode).collect()
    }

    fn remember(&self, key: (String, [u8; 32]), views: Vec<Tensor>) -> Vec<Tensor> {
        let size =
            |views: &[Tensor]| views.iter().map(|view| view.elem_count() * size_of::<f32>()).sum::<usize>();
        let mut cache = self.cache();
        cache.num_bytes += size(&views);
        cache.num_bytes -= cache.views.put(key, views.clone()).map_or(0, |same| size(&same));
        while cache.num_bytes > CACHE_BYTES
            && let Some((_, oldest)) = cache.views.pop_lru()
        {
            cache.num_bytes -= size(&oldest);
        }
        views
    }
}

impl TokenizedJob {
    /// Whether an image is yet to be encoded, which must be done before the job runs.
    pub fn has_images_to_encode(&self) -> bool {
        self.prompts.iter().any(|prompt| !prompt.images.is_empty())
    }

    /// Decodes one image, and makes its embeddings. Blocking.
    pub fn encode_next_image(&mut self, cancellation: &Cancellation) -> Result<(), JobError> {
        let prompt = self.prompts.iter_mut().find(|prompt| !prompt.images.is_empty());
        if let Some((prompt, vision)) = prompt.zip(self.model.vision.as_ref().ok()) {
            prompt.runs.extend(vision.runs(&prompt.images.remove(0), &self.scope, cancellation)?);
        }
        Ok(())
    }
}
