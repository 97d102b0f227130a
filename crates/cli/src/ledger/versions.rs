//! Shows versions of routes, adapters or datasets.

use anyhow::Result;
use pavio_ledger::{Histories, Version};
use serde::Serialize;

use super::place::PlaceArgs;
use super::print_json;
use crate::output::{print, table};

#[derive(clap::Args)]
pub struct Listing {
    /// Print JSON Lines
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
}

/// A definition as the columns of a table.
pub trait Columns: Serialize {
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;
}

/// The latest version of each name that has a definition.
pub fn current<T>(histories: &Histories<T>) -> Vec<&Version<T>> {
    histories.values().map(|history| history.latest()).filter(|it| it.definition.is_some()).collect()
}

pub fn show<'a, T: Columns + 'a>(
    versions: impl IntoIterator<Item = &'a Version<T>>,
    as_json: bool,
) -> Result<()> {
    if as_json {
        return versions.into_iter().try_for_each(print_json);
    }
    let header = [&["name", "version"], T::HEADINGS, &["changed (UTC)", "by"]].concat();
    let row = |Version { name, version, definition, time, actor, .. }: &Version<T>| {
        let mut cells = definition.as_ref().map_or(vec!["(deleted)".to_owned()], T::cells);
        cells.resize(T::HEADINGS.len(), "-".to_owned());
        [
            vec![name.clone(), version.to_string()],
            cells,
            vec![time.strftime("%F %T").to_string(), actor.clone()],
        ]
        .concat()
    };
    let rows =
        std::iter::once(header.into_iter().map(String::from).collect()).chain(versions.into_iter().map(row));
    Ok(print(&table(rows.collect(), 1..2))?)
}
