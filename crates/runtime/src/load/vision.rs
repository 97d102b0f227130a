//! A model's vision tower. Whatever is wrong with it, the model still serves text.

use std::sync::Arc;

use bytesize::ByteSize;
use pavio_kernels::Backend;
use pavio_model::encoder::Device;
use pavio_model::vision::{Processor, TowerFiles};

use super::{Capacity, FoundModel};
use crate::images::Vision;
use crate::models::Sight;
use crate::{Lineup, LoadError};

impl FoundModel<'_> {
    /// Loads the tower, unless the model would not fit with it, and takes its memory off `capacity`.
    pub fn load_vision(&mut self, lineup: &Lineup, capacity: &mut Capacity) -> Sight {
        if self.source.gguf().is_some() {
            return Err("a GGUF file has no vision tower; serve the model's safetensors".into());
        }
        let vision = match Processor::read(self.source.folder()) {
            Ok(None) => return Err("this model reads only text".into()),
            _ if !lineup.reads_images => return Err("the server was started with --no-images".into()),
            Ok(Some(processor)) => self.with_tower(processor, lineup, capacity),
            Err(error) => Err(error.into()),
        };
        vision.map(Arc::new).map_err(|error| {
            self.config.longest_image = 0;
            self.settings.report("note", format_args!("it takes no images: {error}"));
            "this model's vision tower was not loaded; the server's log says why".into()
        })
    }

    fn with_tower(
        &mut self,
        processor: Processor,
        lineup: &Lineup,
        capacity: &mut Capacity,
    ) -> Result<Vision, LoadError> {
        let width = self.config.hidden_size;
        self.fit_to(&processor)?;
        if lineup.script.is_some() {
            return Ok(Vision::new(processor, None, width));
        }
        let files = self.open_tower(&processor, self.settings.open_another_backend()?, *capacity)?;
        let (size, tower) = (ByteSize(files.num_bytes()), files.load(width)?);
        *capacity = capacity.less(size.as_u64());
        self.settings
            .report("images", format_args!("a vision tower of about {size}, which --no-images leaves out"));
        Ok(Vision::new(processor, Some(tower), width))
    }

    /// Takes the memory of the tower that a server would load off `capacity`, and gives it.
    pub fn plan_vision(
        &mut self,
        backend: &Backend,
        capacity: &mut Capacity,
    ) -> Result<Option<ByteSize>, LoadError> {
        let folder = self.source.gguf().is_none().then(|| self.source.folder());
        let Some(processor) = folder.map(Processor::read).transpose()?.flatten() else { return Ok(None) };
        self.fit_to(&processor)?;
        let size = self.open_tower(&processor, backend.clone(), *capacity)?.num_bytes();
        *capacity = capacity.less(size);
        Ok(Some(ByteSize(size)))
    }

    fn fit_to(&mut self, processor: &Processor) -> Result<(), LoadError> {
        let habits = processor.habits();
        if !self.chat.encode(habits.marker, false).is_ok_and(|tokens| tokens.contains(&habits.placeholder)) {
            return Err(LoadError::Invalid(format!(
                "its tokenizer does not read {} as an image",
                habits.marker
            )));
        }
        if habits.see_each_other {
            self.config.longest_image = processor.max_tokens();
        }
        Ok(())
    }

    fn open_tower<'a>(
        &self,
        processor: &'a Processor,
        backend: Backend,
        capacity: Capacity,
    ) -> Result<TowerFiles<'a>, LoadError> {
        let files =
            processor.open_tower(self.source.folder(), Device { backend, dtype: self.precision.dtype })?;
        let no_room = |_| {
            LoadError::Invalid(format!(
                "there is no room for its vision tower of {}",
                ByteSize(files.num_bytes())
            ))
        };
        self.plan(capacity.less(files.num_bytes())).map_err(no_room)?;
        Ok(files)
    }
}
