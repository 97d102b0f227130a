//! A model's vision tower. Whatever is wrong with it, the model still serves text.

use std::sync::Arc;

use bytesize::ByteSize;
use pavio_model::encoder::Device;
use pavio_model::vision::Processor;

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
        let (habits, width) = (processor.habits(), self.config.hidden_size);
        if !self.chat.encode(habits.marker, false).is_ok_and(|tokens| tokens.contains(&habits.placeholder)) {
            return Err(LoadError::Invalid(format!(
                "its tokenizer does not read {} as an image",
                habits.marker
            )));
        }
        if habits.see_each_other {
            self.config.longest_image = processor.max_tokens();
        }
        if lineup.script.is_some() {
            return Ok(Vision::new(processor, None, width));
        }
        let device = Device { backend: self.settings.open_another_backend()?, dtype: self.precision.dtype };
        let files = processor.open_tower(self.source.folder(), device)?;
        let (size, left) = (ByteSize(files.num_bytes()), capacity.less(files.num_bytes()));
        self.plan(left)
            .map_err(|_| LoadError::Invalid(format!("there is no room for its vision tower of {size}")))?;
        let tower = files.load(width)?;
        *capacity = left;
        self.settings
            .report("images", format_args!("a vision tower of about {size}, which --no-images leaves out"));
        Ok(Vision::new(processor, Some(tower), width))
    }
}
