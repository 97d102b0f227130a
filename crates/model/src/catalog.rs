//! `models/catalog.toml`, which is built into the binary.

use std::sync::LazyLock;

use bytesize::ByteSize;
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct CatalogEntry {
    pub name: String,
    pub repository: String,
    memory: ByteSize,
    pub tool_format: Option<String>,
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
        entries.find(|entry| entry.memory.as_u64() <= free_bytes).unwrap_or(smallest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_largest_that_the_device_holds() {
        let default =
            |is_gpu, gib: u64| Catalog::built_in().default_for(is_gpu, gib << 30).repository.as_str();
        assert_eq!(default(false, 64), "HuggingFaceTB/SmolLM2-1.7B-Instruct");
        assert_eq!(default(true, 23), "Qwen/Qwen3-8B");
        assert_eq!(default(true, 15), "Qwen/Qwen3-4B");
        assert_eq!(default(true, 2), "HuggingFaceTB/SmolLM2-1.7B-Instruct");
    }
}
