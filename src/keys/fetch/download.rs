//! A file that arrives in pieces, over several connections and perhaps several runs.
//!
//! `NAME.download` holds the file's bytes in their places; then a line of `HEADER`, whose number is
//! the format's version, the digest and the size; then a byte for each piece, which is 1 once the
//! piece is on the disk.
//!
//! A gateway that states a different size from that line's may be sending an error message. So its
//! bytes go to `NAME.download2`, and the pieces that have already arrived are kept.

use std::{
    fs::{self, File},
    io::Read,
    iter,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use parking_lot::Mutex;
use rustix::fs::{Access, access};
use tracing::{info, warn};

use super::gateway::{Gateway, GatewayError, Transfer, UNKNOWN};
use crate::{
    keys::{KeyFolder, digests::digest, judge::Item, manifest::Listed, space::link_target},
    progress::Meter,
};

const HEADER: &str = "proofd download 1";
/// Enough for the trailer of a file of 4 TiB.
const MOST_TRAILER_BYTES: u64 = 66 << 10;
const EXTENSIONS: [&str; 2] = ["download", "download2"];

pub struct Download<'a> {
    item: &'a Item,
    listed: &'a Listed,
    /// The file's size, or `UNKNOWN`. A download of unknown size has no pieces, and a later run cannot
    /// resume it.
    pub size: u64,
    /// Where the whole file goes: the item's path, or what that links to.
    pub target: PathBuf,
    /// Where the partial file is kept until it is whole.
    path: PathBuf,
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |meta| meta.len())
}

impl<'a> Download<'a> {
    /// Asks the gateway for the file's size.
    pub fn new(keys: &'a KeyFolder, item: &'a Item, gateway: &Gateway) -> Result<Self> {
        let listed = keys.manifest.get(&item.path).context("the manifest does not list it")?;
        let (size, target) = (gateway.size(&listed.cid)?, link_target(&item.path));
        let [path, second] = EXTENSIONS.map(|extension| target.with_added_extension(extension));
        let download = Self { item, listed, size, target, path };
        let is_own = |file: File| download.marks(&file).is_some() || download.bare_bytes(&file) > 0;
        match length(&download.path) == 0 || File::open(&download.path).is_ok_and(is_own) {
            true => Ok(download),
            false => Ok(Self { path: second, ..download }),
        }
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    /// How many bytes another fetcher has left at the target, or 0 once this download has begun.
    /// Lotus's fetcher appends to a file that has its final name from the start.
    fn inherited_bytes(&self) -> u64 {
        let is_start = |&bytes: &u64| bytes < self.size && self.size != UNKNOWN;
        let can_continue =
            length(&self.path) == 0 && access(&self.target, Access::WRITE_OK).is_ok();
        Some(length(&self.target)).filter(is_start).filter(|_| can_continue).unwrap_or(0)
    }

    /// The length of a partial file that has no trailer, and so holds the file's first bytes. A crash
    /// leaves one just after taking over Lotus's file, or just before the whole file is renamed.
    fn bare_bytes(&self, file: &File) -> u64 {
        let bytes = file.metadata().map_or(0, |meta| meta.len());
        let start = bytes.saturating_sub(MOST_TRAILER_BYTES);
        let mut end = vec![0; (bytes - start) as usize];
        let is_bare = file.read_exact_at(&mut end, start).is_ok()
            && memchr::memmem::find(&end, HEADER.as_bytes()).is_none();
        if is_bare && bytes <= self.size && self.size != UNKNOWN { bytes } else { 0 }
    }

    /// The disk space that the download still needs, or 0 if its size is unknown.
    pub fn room(&self) -> u64 {
        let taken = fs::metadata(&self.path).map_or(0, |meta| 512 * meta.blocks());
        match self.size {
            UNKNOWN => 0,
            size => size.saturating_sub(taken + self.inherited_bytes()),
        }
    }

    /// A piece is what one request asks for, and the most that an interruption loses of a connection's
    /// work: a sixteenth of the file, up to 64 MiB.
    fn piece_bytes(&self) -> u64 {
        (self.size / 16).clamp(64 << 10, 64 << 20)
    }

    fn pieces(&self) -> u64 {
        self.size.div_ceil(self.piece_bytes())
    }

    fn span(&self, piece: u64) -> Range<u64> {
        piece * self.piece_bytes()..self.size.min((piece + 1) * self.piece_bytes())
    }

    fn line(&self) -> String {
        format!("{HEADER} {} {}\n", self.listed.digest, self.size)
    }

    /// Reads the trailer's byte for each piece. `None` if `file` does not belong to this download.
    fn marks(&self, file: &File) -> Option<Vec<u8>> {
        let line = Some(self.line()).filter(|_| self.size != UNKNOWN)?;
        let mut trailer = vec![0; line.len() + self.pieces() as usize];
        file.read_exact_at(&mut trailer, self.size).ok()?;
        trailer.strip_prefix(line.as_bytes()).map(Into::into)
    }

    /// Writes this download's trailer to `file`, marking the whole pieces in its first `kept_bytes` as
    /// present.
    fn start(&self, file: &File, kept_bytes: u64) -> Result<Vec<u8>> {
        let is_kept = |piece: u64| u8::from(self.span(piece).end <= kept_bytes);
        let marks: Vec<u8> = (0..self.pieces()).map(is_kept).collect();
        file.set_len(kept_bytes)?;
        file.write_all_at(&[self.line().as_bytes(), &marks].concat(), self.size)?;
        Ok(marks)
    }

    /// Opens the partial file, taking over any start of it that another fetcher has left.
    fn open(&self) -> Result<File> {
        let inherited = self.inherited_bytes();
        if inherited >= self.piece_bytes() {
            info!("going on from the {} in {}", ByteSize(inherited), self.target.display());
            fs::rename(&self.target, &self.path)?;
        } else if let Some(damage) = self.item.damage.as_ref().filter(|_| self.target.exists()) {
            warn!("replacing {}, since {damage}", self.item.path.display());
        }
        Ok(File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?)
    }

    /// The pieces that the file lacks.
    fn lacking(&self, file: &File) -> Result<Vec<u64>> {
        let marks = self.marks(file).map_or_else(|| self.start(file, self.bare_bytes(file)), Ok)?;
        Ok((0..self.pieces()).filter(|&piece| marks[piece as usize] != 1).collect())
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
        gateway.copy(Transfer {
            cid: &self.listed.cid,
            size: self.size,
            span,
            meter,
            write: &write,
        })
    }

    /// Fetches the missing pieces, over several connections. Returns false if the gateway ignores ranges.
    fn in_pieces(&self, gateway: &Gateway, file: &File, connections: usize) -> Result<bool> {
        let lacking = self.lacking(file).with_context(|| self.unwritable())?;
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
            // Emptying the list stops the other connections after their current pieces.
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

    /// Fetches the missing bytes, and renames the file into place if its digest is the manifest's.
    /// A gateway that ignores ranges sends the file over one connection, from the start after each cut.
    pub fn run(&self, keys: &KeyFolder, gateway: &Gateway, connections: usize) -> Result<()> {
        let (path, known) = (&self.path, Some(self.size).filter(|&size| size != UNKNOWN));
        let file = self.open().with_context(|| self.unwritable())?;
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
            fs::remove_file(path)?;
            let error = error.context(format!("what {} sent is wrong", gateway.name));
            return Err(GatewayError::WrongBytes(error).into());
        }
        file.set_len(size).with_context(|| self.unwritable())?;
        keys.install(self.item, path, &found).with_context(|| self.unwritable())?;
        for extension in EXTENSIONS {
            let _ = fs::remove_file(self.target.with_added_extension(extension));
        }
        Ok(())
    }
}
