//! `pavio models`: the catalog, with what fits this machine and what is downloaded.

use anyhow::Result;
use bytesize::ByteSize;
use pavio_kernels::{Backend, DeviceChoice};
use pavio_model::{Catalog, CatalogEntry, Source};
use serde::Serialize;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Judge by a GPU with this much free memory, such as 23GiB, in place of this machine's device
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    name: &'static str,
    repository: &'static str,
    memory_bytes: u64,
    fits: bool,
    downloaded: bool,
    /// Whether `pavio serve` picks it when it is given no model.
    default: bool,
    verified: &'static str,
}

pub fn run(args: Args) -> Result<()> {
    let (is_gpu, free_bytes) = match args.gpu_memory {
        Some(size) => (true, size.as_u64()),
        None => {
            let backend = Backend::open(args.device, Some(1))?;
            (backend.is_gpu(), backend.free_memory()?)
        }
    };
    let catalog = Catalog::built_in();
    let default = &catalog.default_for(is_gpu, free_bytes).name;
    let list = |entry: &'static CatalogEntry| Listing {
        name: &entry.name,
        repository: &entry.repository,
        memory_bytes: entry.memory(is_gpu).as_u64(),
        fits: entry.fits(is_gpu, free_bytes),
        downloaded: Source::is_downloaded(&entry.repository),
        default: entry.name == *default,
        verified: &entry.verified,
    };
    let listings: Vec<_> = catalog.entries.iter().map(list).collect();
    if args.json {
        return Ok(output::print(&format!("{}\n", serde_json::to_string_pretty(&listings)?))?);
    }
    let device = if is_gpu { "GPU" } else { "CPU" };
    let footer = format!(
        "The {device} has {} free. With no MODEL, `pavio serve` runs {default}.",
        ByteSize(free_bytes)
    );
    Ok(output::print(&format!("{}\n{footer}\n", table(&listings)))?)
}

fn table(listings: &[Listing]) -> String {
    let word = |is_so| if is_so { "yes" } else { "no" };
    let row = |it: &Listing| {
        let memory = ByteSize(it.memory_bytes).to_string();
        let tested_on = it.verified.split(':').next().unwrap_or_default();
        Vec::from(
            [it.name, &memory, word(it.fits), word(it.downloaded), tested_on, it.repository]
                .map(String::from),
        )
    };
    let heads = ["NAME", "MEMORY", "FITS", "DOWNLOADED", "VERIFIED", "SOURCE"].map(String::from).into();
    output::table([heads].into_iter().chain(listings.iter().map(row)).collect(), 1..2)
}
