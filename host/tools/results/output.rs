//! A file that a command writes: no other run shares it, and a write that fails is undone.
//!
//! It is changed in place. A rename would break links and mounts, and needs a writable folder.

use anyhow::{Context, Result};
use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

pub struct Output {
    path: PathBuf,
    file: File,
    is_regular: bool,
    /// Whether this run made the file, and so takes it away if it stays empty.
    is_new: bool,
}

impl Output {
    /// Holds `path` until it is dropped. What the file holds stays until the first write.
    pub fn claim(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| cannot_write(path))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let found = fs::metadata(path).ok();
        let is_regular = found.as_ref().is_none_or(fs::Metadata::is_file);
        let mut options = File::options();
        let file = options
            .read(is_regular)
            .write(true)
            .create(true)
            .open(path)?;
        if is_regular {
            // Some network file systems have no locks, which is no reason to stop a run.
            let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            // The last holder may have removed the file since it was opened here.
            let inode = file.metadata()?.ino();
            if is_held || !fs::metadata(path).is_ok_and(|now| now.ino() == inode) {
                return Err(io::Error::other("another run is writing it"));
            }
        }
        Ok(Self {
            path: path.into(),
            file,
            is_regular,
            is_new: found.is_none(),
        })
    }

    /// If it is not, it is a pipe or a device, which can only be added to.
    pub fn is_regular(&self) -> bool {
        self.is_regular
    }

    /// Up to `count` of the bytes at `offset`. A pipe has none.
    pub fn read(&self, offset: u64, count: usize) -> io::Result<Vec<u8>> {
        if !self.is_regular {
            return Ok(Vec::new());
        }
        let left = self.file.metadata()?.len().saturating_sub(offset);
        let mut bytes = vec![0; left.min(count as u64) as usize];
        self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    /// Puts `text` in place of all from `offset` on. After an error, a regular file is as it was.
    pub fn replace_from(&mut self, offset: u64, text: &str) -> Result<()> {
        let written = match self.is_regular {
            true => self.overwrite(offset, text.as_bytes()),
            false => self.file.write_all(text.as_bytes()),
        };
        written.with_context(|| cannot_write(&self.path))
    }

    fn overwrite(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = &self.file;
        let (length, covered) = (file.metadata()?.len(), self.read(offset, bytes.len())?);
        file.write_all_at(bytes, offset)
            // A network file system reports a full disk only here.
            .and_then(|()| file.sync_data())
            .and_then(|()| file.set_len(offset + bytes.len() as u64))
            .inspect_err(|_| {
                // This needs no new space. At a limit on size, it gets as far as the write did.
                let _ = file.set_len(length);
                let _ = file.write_all_at(&covered, offset);
            })
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_new && self.file.metadata().is_ok_and(|file| file.len() == 0) {
            // A link that leads to it stays.
            let _ = self.path.canonicalize().and_then(fs::remove_file);
        }
        // A child that another thread is starting would keep the lock past the close.
        let _ = self.file.unlock();
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
