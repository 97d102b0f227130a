//! The file tools. They stream, so a file's size costs time but no memory.

mod lines;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use pavio_client::text::{excerpt, head};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use walkdir::WalkDir;

use self::lines::{each_line, each_piece};
use crate::{Error, Tool, ToolError};

const MAX_READ_CHARS: usize = 8000;
const MAX_LISTED: usize = 100;
const MAX_MATCHES: usize = 50;
/// Of one match.
const MAX_SHOWN_CHARS: usize = 240;
/// Entries that one listing or search visits.
const MAX_WALKED: usize = 20_000;
/// A listing counts lines only in files up to this size.
const MAX_COUNTED_BYTES: u64 = 4 << 20;

/// A folder that the file tools cannot leave, whether by `..`, an absolute path or a symbolic link.
///
/// Hidden files and folders, such as `.env` and `.git`, are where secrets lie, so the tools neither show, read nor write
/// them unless you [allow it](Self::allow_hidden). Listings and searches skip links to folders.
#[derive(Clone, Debug)]
pub struct Root {
    folder: Arc<Path>,
    allows_hidden: bool,
}

// A small model fills in every parameter that it is shown. So there are few, and each has a harmless value to copy.
#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    path: String,
    /// Defaults to 1.
    start_line: Option<i64>,
    /// Defaults to -1, the end of the file.
    end_line: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
struct ListFiles {}

#[derive(Deserialize, JsonSchema)]
struct SearchFiles {
    word: String,
}

#[derive(Deserialize, JsonSchema)]
struct WriteFile {
    path: String,
    content: String,
}

impl Root {
    /// The tools whose results depend on the root.
    pub const TOOL_NAMES: [&str; 4] = ["list_files", "read_file", "search_files", "write_file"];

    /// # Errors
    /// If `folder` is not an existing folder.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let path = folder.canonicalize().map_err(Error::io(folder))?;
        if !path.is_dir() {
            return Err(Error::Invalid(format!("the root {} is not a folder", folder.display())));
        }
        Ok(Self { folder: path.into(), allows_hidden: false })
    }

    /// Whether the tools reach files and folders whose names begin with a dot. By default they do not.
    #[must_use]
    pub fn allow_hidden(mut self, allowed: bool) -> Self {
        self.allows_hidden = allowed;
        self
    }

    /// `read_file(path, start_line?, end_line?)`: up to 8,000 characters, with the full size when cut.
    pub fn read_file(&self) -> Tool {
        self.tool(
            "read_file",
            "Read a file. Call it first whenever the question names a file, such as notes.txt.",
            Self::read,
        )
        .read_only()
    }

    /// `list_files()`: the 100 biggest files at any depth, with their sizes and line counts.
    pub fn list_files(&self) -> Tool {
        let description = "List the files (arquivos), with their sizes and line counts. Call it to count files or \
                           lines, or to find the biggest or smallest file.";
        self.tool("list_files", description, Self::list).read_only()
    }

    /// `search_files(word)`: the first 50 lines and file names that hold a word or phrase, in any letter case.
    pub fn search_files(&self) -> Tool {
        let description = "Search (procurar) for a word inside all files. Call it only when asked to search, or \
                           which file mentions or contains a word.";
        self.tool("search_files", description, Self::search).read_only()
    }

    /// `write_file(path, content)`: creates or replaces a file, atomically. It needs approval.
    pub fn write_file(&self) -> Tool {
        let description = "Create or replace a file. Call it only when asked to save something.";
        self.tool("write_file", description, Self::write)
    }

    fn tool<A>(
        &self,
        name: &str,
        description: &str,
        action: fn(&Self, A) -> Result<String, ToolError>,
    ) -> Tool
    where
        A: DeserializeOwned + JsonSchema + Send + 'static,
    {
        let root = self.clone();
        Tool::new(name, description, move |arguments: A| {
            let root = root.clone();
            async move { tokio::task::spawn_blocking(move || action(&root, arguments)).await? }
        })
    }

    /// The real place that `path` names, which need not exist yet.
    fn resolve(&self, path: &str) -> Result<PathBuf, ToolError> {
        let outside = || format!("{path:?} is outside the root folder. Use a path from list_files.");
        let joined = self.folder.join(path);
        // A dangling link counts as existing and then fails to resolve, so nothing is created through it.
        let existing =
            joined.ancestors().find(|place| place.symlink_metadata().is_ok()).ok_or_else(outside)?;
        let missing = joined.strip_prefix(existing)?;
        let mut real = existing.canonicalize().map_err(|_| outside())?;
        if !real.starts_with(&self.folder) || missing.components().any(|part| part == Component::ParentDir) {
            return Err(outside().into());
        }
        real.extend(missing);
        if self.hides(&joined) || self.hides(&real) {
            return Err(format!("{path:?} is hidden, and the user has not allowed hidden files.").into());
        }
        Ok(real)
    }

    /// The root itself may lie in a hidden folder: the user chose it.
    fn hides(&self, path: &Path) -> bool {
        let is_hidden =
            |part| matches!(part, Component::Normal(name) if name.as_encoded_bytes().starts_with(b"."));
        !self.allows_hidden
            && path.strip_prefix(&self.folder).is_ok_and(|inner| inner.components().any(is_hidden))
    }

    fn name_of(&self, path: &Path) -> String {
        path.strip_prefix(&self.folder).unwrap_or(path).display().to_string()
    }

    /// The files in name order, and a notice if there were too many entries to visit.
    fn files(&self) -> (Vec<PathBuf>, Option<String>) {
        let walk = WalkDir::new(&self.folder).sort_by_file_name().into_iter();
        let mut entries = walk.filter_entry(|entry| !self.hides(entry.path())).flatten();
        let is_inside = |path: &Path| {
            path.canonicalize().is_ok_and(|real| real.starts_with(&self.folder) && !self.hides(&real))
        };
        let files = (entries.by_ref().take(MAX_WALKED))
            .filter(|entry| entry.path().is_file() && (!entry.path_is_symlink() || is_inside(entry.path())))
            .map(walkdir::DirEntry::into_path)
            .collect();
        (files, entries.next().map(|_| format!("[Cut: only the first {MAX_WALKED} entries were visited.]")))
    }

    /// Naming the files that do exist saves the model a turn.
    fn not_found(&self, path: &str) -> ToolError {
        let (files, _) = self.files();
        let names: Vec<_> = files.iter().take(20).map(|file| self.name_of(file)).collect();
        let more = if files.len() > names.len() { ", …" } else { "." };
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        format!("{path:?} does not exist. The files are: {known}{more}").into()
    }

    fn read(&self, ReadFile { path, start_line, end_line }: ReadFile) -> Result<String, ToolError> {
        let real = self.resolve(&path)?;
        let Ok(metadata) = real.metadata() else { return Err(self.not_found(&path)) };
        if !metadata.is_file() {
            return Err(format!("{path:?} is not a file. Call list_files to see the files.").into());
        }
        let line = |number: Option<i64>| usize::try_from(number?).ok().filter(|&number| number > 0);
        let (first, last) = (line(start_line).unwrap_or(1), line(end_line).unwrap_or(usize::MAX));
        if last < first {
            return Err(format!("end_line {last} is before start_line {first}. Lines count from 1.").into());
        }
        let (mut shown, mut room, mut last_shown, mut is_cut) = (Vec::new(), MAX_READ_CHARS, 0, false);
        let total = each_line(&real, |number, line| {
            if is_cut || !(first..=last).contains(&number) {
                return;
            }
            let kept = head(line, room);
            is_cut = kept.len() < line.len() || room == 0;
            if !is_cut || shown.is_empty() {
                room = room.saturating_sub(kept.chars().count() + 1);
                shown.push(kept.to_owned());
                last_shown = number;
            }
        })
        .map_err(|error| format!("Cannot read {path:?}: {error}."))?;

        let (text, size) = (shown.join("\n"), metadata.len());
        Ok(if total == 0 {
            format!("{path} is empty.")
        } else if first > total {
            return Err(
                format!("start_line {first} is past the end: {path} has {}.", count(total, "line")).into()
            );
        } else if is_cut {
            let next = if last_shown < total {
                format!(" Go on with start_line {}.", last_shown + 1)
            } else {
                String::new()
            };
            format!(
                "{text}\n[Cut at {MAX_READ_CHARS} characters: these are lines {first}-{last_shown}. \
                 The file has {} and {size} bytes.{next}]",
                count(total, "line")
            )
        } else if first > 1 || last_shown < total {
            format!("{text}\n[Lines {first}-{last_shown}. The file has {}.]", count(total, "line"))
        } else {
            text
        })
    }

    fn list(&self, _: ListFiles) -> Result<String, ToolError> {
        let (files, notice) = self.files();
        let mut sized: Vec<_> =
            files.iter().filter_map(|file| Some((file.metadata().ok()?.len(), file))).collect();
        sized.sort_by_key(|(size, _)| std::cmp::Reverse(*size));

        let mut lines = vec![match sized.len() {
            0 => "There are no files.".into(),
            1 => "There is 1 file:".into(),
            total => format!("There are {total} files, from biggest to smallest:"),
        }];
        lines.extend(sized.iter().take(MAX_LISTED).map(|&(size, file)| {
            let total = (size <= MAX_COUNTED_BYTES).then(|| each_line(file, |_, _| {}).ok()).flatten();
            let total = total.map(|total| format!("{}, ", count(total, "line"))).unwrap_or_default();
            // Small models compare numbers badly.
            let rank = match (size == sized[0].0, size == sized[sized.len() - 1].0) {
                (true, false) => " (the biggest file)",
                (false, true) => " (the smallest file)",
                _ => "",
            };
            format!("{}: {total}{size} bytes{rank}", self.name_of(file))
        }));
        if sized.len() > MAX_LISTED {
            lines.push(format!(
                "[Cut: these are the {MAX_LISTED} biggest. Search for a name to find others.]"
            ));
        }
        lines.extend(notice);
        Ok(lines.join("\n"))
    }

    fn search(&self, SearchFiles { word: text }: SearchFiles) -> Result<String, ToolError> {
        if text.trim().is_empty() || text.len() > 1000 {
            return Err("Give a word of 1 to 1000 characters to find.".into());
        }
        let pattern = regex::RegexBuilder::new(&regex::escape(text.trim())).case_insensitive(true).build()?;
        let (files, notice) = self.files();
        let (mut lines, mut total, mut skipped) = (Vec::new(), 0, 0);
        for file in &files {
            let (is_named, mut beginning) = (pattern.is_match(&self.name_of(file)), String::new());
            let mut last_match = 0;
            let searched = each_piece(file, |number, line| {
                if is_named && beginning.len() < MAX_SHOWN_CHARS {
                    beginning.extend(["\n    ", head(line, MAX_SHOWN_CHARS)]);
                }
                let Some(found) = pattern.find(line).filter(|_| number != last_match) else { return };
                last_match = number;
                total += 1;
                if lines.len() < MAX_MATCHES {
                    let from = line.floor_char_boundary(found.start().saturating_sub(100));
                    lines.push(format!(
                        "{}, line {number}: {}",
                        self.name_of(file),
                        excerpt(&line[from..], MAX_SHOWN_CHARS)
                    ));
                }
            });
            // Whoever searches for a file's name wants its text, and a few lines of it often save a turn.
            if is_named {
                total += 1;
                let begins = if beginning.is_empty() { "" } else { ". It begins:" };
                let line = format!("{}: its name matches{begins}{beginning}", self.name_of(file));
                lines.extend((total <= MAX_MATCHES).then_some(line));
            }
            skipped += usize::from(searched.is_err());
        }
        if total == 0 {
            lines.push(format!("No line of {} holds {text:?}.", count(files.len() - skipped, "file")));
        } else if total > MAX_MATCHES {
            lines.push(format!("[Cut: these are the first {MAX_MATCHES} of {total} matches.]"));
        }
        if skipped > 0 {
            lines.push(format!("[Skipped {} that could not be read as text.]", count(skipped, "file")));
        }
        lines.extend(notice);
        Ok(lines.join("\n"))
    }

    fn write(&self, WriteFile { path, content }: WriteFile) -> Result<String, ToolError> {
        let real = self.resolve(&path)?;
        let folder = real.parent().filter(|_| !real.exists() || real.is_file());
        let folder = folder.ok_or_else(|| format!("{path:?} is not a file."))?;
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        if let Ok(old) = real.metadata() {
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(&real)?;
        Ok(format!("Wrote {} bytes to {path}.", content.len()))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
