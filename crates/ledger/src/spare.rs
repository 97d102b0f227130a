//! Disk space that is set aside, so that erasing, revoking and starting work on a full disk.
//!
//! It is a file with nothing in it. On a disk that is nearly full, such work shrinks the file, and grows it again when
//! it ends. Requests never get that space: while the file is short, a server records none.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::PathBuf;

use crate::files::private_file;

/// Enough for the write-ahead log of the largest row, and for moving that log into the database.
const MAX_BYTES: u64 = 32 << 20;

/// A failure to use it is never an error: the write that follows fails by itself if it lacks the space.
#[derive(Clone)]
pub(crate) struct Spare(pub PathBuf);

/// The spare space is free until the last of these, in any process, is dropped.
pub(crate) struct Room {
    spare: Spare,
    file: File,
}

/// In bytes.
struct Space {
    wanted: u64,
    free: u64,
}

impl Spare {
    pub fn create(&self) {
        let _ = private_file().create(true).open(&self.0).and_then(|_| self.refill());
    }

    fn space(&self) -> io::Result<Space> {
        let disk = fs4::statvfs(&self.0)?;
        Ok(Space { wanted: MAX_BYTES.min(disk.total_space() / 8), free: disk.available_space() })
    }

    fn open(&self) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(&self.0)
    }

    pub fn is_needed(&self) -> bool {
        self.space().is_ok_and(|space| space.free < space.wanted)
    }

    /// `None` if the disk has room already.
    pub fn release(&self) -> Option<Room> {
        // Others may have released it, and must not take it back before this work ends.
        if !self.is_needed() && !self.is_short() {
            return None;
        }
        let file = self.open().ok()?;
        file.lock_shared().and_then(|()| file.set_len(0)).ok()?;
        Some(Room { spare: self.clone(), file })
    }

    /// Takes back as much as it can, unless some work still needs the room.
    fn refill(&self) -> io::Result<()> {
        let file = self.open()?;
        file.try_lock()?;
        let Space { wanted, free } = self.space()?;
        fs4::FileExt::allocate(&file, wanted.min(file.metadata()?.len() + free))
    }

    /// Some file systems cannot set space aside, so a short file counts only on a disk that is nearly full.
    pub fn is_short(&self) -> bool {
        let Ok((file, space)) = self.0.metadata().and_then(|file| Ok((file, self.space()?))) else {
            return false;
        };
        file.len() < space.wanted && space.free < 2 * space.wanted
    }

    /// Whether the only space left is the spare space.
    pub fn is_all_that_is_left(&self) -> bool {
        let is_whole = |len| len >= MAX_BYTES || self.space().is_ok_and(|space| len >= space.wanted);
        if self.0.metadata().map_or(true, |file| is_whole(file.len())) {
            return false;
        }
        let _ = self.refill();
        self.is_short()
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let _ = self.file.unlock().and_then(|()| self.spare.refill());
    }
}
