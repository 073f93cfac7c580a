//! A file that arrives in pieces, over several connections and perhaps several runs.
//!
//! `NAME.download` holds the file's bytes in their places; then a line of `HEADER`, whose number is
//! the format's version, the digest and the size; then a byte for each piece, which is 1 once the
//! piece is on the disk. A file with any other line starts over.

use std::{
    fs::{self, File},
    io::Read,
    iter,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    thread,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::gateway::{Gateway, GatewayError, Transfer, UNKNOWN};
use crate::{
    keys::{KeyFolder, digests::digest, judge::Item},
    progress::Meter,
};

const HEADER: &str = "proofd download 1";

pub struct Download<'a> {
    pub item: &'a Item,
    pub cid: &'a str,
    pub digest: &'a str,
    /// Or `UNKNOWN`, and then it has no pieces and does not outlast a run.
    pub size: u64,
}

impl Download<'_> {
    fn path(&self) -> PathBuf {
        self.item.path.with_added_extension("download")
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path().display())
    }

    /// What it has yet to take of the disk, if that is known.
    pub fn room(&self) -> u64 {
        let taken = fs::metadata(self.path()).map_or(0, |meta| 512 * meta.blocks());
        if self.size == UNKNOWN { 0 } else { self.size.saturating_sub(taken) }
    }

    fn piece_bytes(&self) -> u64 {
        (self.size / 16).clamp(64 << 10, 64 << 20)
    }

    fn span(&self, piece: u64) -> Range<u64> {
        piece * self.piece_bytes()..self.size.min((piece + 1) * self.piece_bytes())
    }

    fn line(&self) -> String {
        format!("{HEADER} {} {}\n", self.digest, self.size)
    }

    /// The pieces that the file lacks.
    fn resume(&self, file: &File) -> Result<Vec<u64>> {
        let (line, pieces) = (self.line(), self.size.div_ceil(self.piece_bytes()));
        let mut trailer = vec![0; line.len() + pieces as usize];
        let read = file.read_exact_at(&mut trailer, self.size);
        if read.is_err() || !trailer.starts_with(line.as_bytes()) {
            trailer = [line.as_bytes(), &vec![0; pieces as usize]].concat();
            file.set_len(0)?;
            file.write_all_at(&trailer, self.size)?;
        }
        Ok((0..pieces).filter(|&piece| trailer[line.len() + piece as usize] != 1).collect())
    }

    fn copy(
        &self,
        gateway: &Gateway,
        file: &File,
        span: Range<u64>,
        meter: &Meter,
    ) -> Result<Option<u64>> {
        let write =
            |bytes: &[u8], at: u64| file.write_all_at(bytes, at).with_context(|| self.unwritable());
        gateway.copy(Transfer { cid: self.cid, size: self.size, span, meter, write: &write })
    }

    /// Whether the gateway gave them all. It is false if the gateway ignores ranges.
    fn in_pieces(&self, gateway: &Gateway, file: &File, connections: usize) -> Result<bool> {
        let lacking = self.resume(file).with_context(|| self.unwritable())?;
        let bytes: u64 =
            lacking.iter().map(|&piece| self.span(piece)).map(|span| span.end - span.start).sum();
        let meter =
            Meter::new(format!("fetching the {}", self.item), self.size - bytes, Some(self.size));
        let lacking = Mutex::new(lacking.into_iter());
        let get = |piece: u64| -> Result<bool> {
            if self.copy(gateway, file, self.span(piece), &meter)?.is_none() {
                return Ok(false);
            }
            let mark = self.size + self.line().len() as u64 + piece;
            let marked = file.sync_data().and_then(|()| file.write_all_at(&[1], mark));
            marked.map(|()| true).with_context(|| self.unwritable())
        };
        let connection = || {
            let failed = iter::from_fn(|| lacking.lock().next())
                .map(get)
                .find(|got| !matches!(got, Ok(true)));
            // The others stop after their present pieces.
            lacking.lock().by_ref().for_each(drop);
            failed.unwrap_or(Ok(true))
        };
        thread::scope(|scope| {
            let all: Vec<_> = (0..connections).map(|_| scope.spawn(connection)).collect();
            all.into_iter().try_fold(true, |whole, one| {
                Ok(whole & one.join().expect("a connection panicked")?)
            })
        })
    }

    /// Gets what is lacking, and renames the file into place if its digest is the manifest's.
    pub fn run(&self, keys: &KeyFolder, gateway: &Gateway, connections: usize) -> Result<()> {
        let (path, known) = (self.path(), Some(self.size).filter(|&size| size != UNKNOWN));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| self.unwritable())?;
        let size = match known {
            Some(size) if self.in_pieces(gateway, &file, connections)? => size,
            _ => {
                let meter = Meter::new(format!("fetching the {}", self.item), 0, known);
                self.copy(gateway, &file, 0..self.size, &meter)?.expect("it is the whole file")
            }
        };
        let meter = Meter::new(format!("checking the {}", self.item), 0, Some(size));
        let found = digest(meter.watch((&file).take(size)));
        let found = found.with_context(|| format!("cannot read {}", path.display()))?;
        if let Err(error) = keys.by_digest(&self.item.path, &found) {
            fs::remove_file(&path)?;
            let error = error.context(format!("what {} sent is wrong", gateway.name));
            return Err(GatewayError::WrongBytes(error).into());
        }
        file.set_len(size).with_context(|| self.unwritable())?;
        keys.install(self.item, &path, &found).with_context(|| self.unwritable())
    }
}
