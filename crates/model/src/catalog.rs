//! `models/catalog.toml`, which is built into the binary.

use std::sync::LazyLock;

use bytesize::ByteSize;
use pavio_kernels::Quantization;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Debug, Deserialize)]
pub struct CatalogEntry {
    pub name: String,
    pub repository: String,
    memory: ByteSize,
    cpu_memory: Option<ByteSize>,
    pub verified: String,
    pub tool_format: Option<String>,
    cpu_quantize: Option<Format>,
    #[serde(default)]
    pub template_variables: Map<String, Value>,
    pub tool_aid: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Format {
    #[serde(rename = "q8_0")]
    Q8_0,
    #[serde(rename = "q4_k")]
    Q4K,
}

impl CatalogEntry {
    /// What it needs under its short name, with room for a useful context.
    pub fn memory(&self, is_gpu: bool) -> ByteSize {
        self.cpu_memory.filter(|_| !is_gpu).unwrap_or(self.memory)
    }

    pub fn fits(&self, is_gpu: bool, free_bytes: u64) -> bool {
        self.memory(is_gpu).as_u64() <= free_bytes
    }

    /// The number format on a CPU, when the user names none.
    pub fn cpu_quantization(&self) -> Option<Quantization> {
        self.cpu_quantize.map(|format| match format {
            Format::Q8_0 => Quantization::Q8_0,
            Format::Q4K => Quantization::Q4K,
        })
    }
}

#[derive(Deserialize)]
struct Defaults {
    cpu: Vec<String>,
    gpu: Vec<String>,
}

#[derive(Deserialize)]
pub struct Catalog {
    defaults: Defaults,
    #[serde(rename = "model")]
    pub entries: Vec<CatalogEntry>,
}

impl Catalog {
    pub fn built_in() -> &'static Self {
        static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
            toml::from_str(include_str!("../../../models/catalog.toml")).expect("a test reads the catalog")
        });
        &CATALOG
    }

    /// Looks up a short name or a repository, in any letter case.
    pub fn find(&self, name: &str) -> Option<&CatalogEntry> {
        self.entries
            .iter()
            .find(|entry| [&entry.name, &entry.repository].iter().any(|it| it.eq_ignore_ascii_case(name)))
    }

    /// The model to serve when none is named.
    pub fn default_for(&self, is_gpu: bool, free_bytes: u64) -> &CatalogEntry {
        let names = if is_gpu { &self.defaults.gpu } else { &self.defaults.cpu };
        let mut entries = names.iter().filter_map(|name| self.find(name));
        let smallest = entries.next_back().expect("a test reads the catalog");
        entries.find(|entry| entry.fits(is_gpu, free_bytes)).unwrap_or(smallest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_best_that_the_device_holds() {
        let default = |is_gpu, gib: u64| Catalog::built_in().default_for(is_gpu, gib << 30).name.as_str();
        assert_eq!(
            [64, 5, 4, 1].map(|gib| default(false, gib)),
            ["smollm3-3b", "smollm3-3b", "granite-3.1-1b", "smollm2-360m"]
        );
        assert_eq!(
            [23, 15, 7, 2].map(|gib| default(true, gib)),
            ["qwen3.5-27b", "qwen3.5-9b", "smollm2-1.7b", "smollm2-360m"]
        );
    }
}
