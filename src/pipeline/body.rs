//! Where a request's body is while it arrives and waits to be checked: in memory, or in the spool.
//!
//! A PoSt's body must not depend on the disk, and a sealing body must not take the memory that PoSts
//! need. A body's start usually names its kind, and either place is the fallback for the other.

use std::{
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::{Buf, Bytes};
use tokio::runtime::Handle;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::admission::LARGE_BODY_BYTES;
use crate::{
    filecoin::Kind,
    health::Fault,
    queue::{Class, Spool, SpoolFile},
};

/// How much of a body's start is searched for its kind.
const HEAD_BYTES: usize = 1024;
/// How much of a body is read from the spool, or moved to it, at a time.
const PIECE_BYTES: u64 = 256 << 10;

/// The memory for bodies that are arriving, and for the requests of PoSts until they end.
pub struct BodyMemory {
    budget: u64,
    used: AtomicU64,
}

/// A reservation of [`BodyMemory`], released on drop.
struct Share {
    memory: Arc<BodyMemory>,
    bytes: u64,
}

/// A buffer, with the reservation that covers it.
struct Counted {
    bytes: Vec<u8>,
    share: Share,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl Share {
    /// Reserves `more` bytes without waiting, and returns whether there was room. Each class leaves some
    /// memory for the more urgent ones.
    fn grow(&mut self, more: u64, class: Class) -> bool {
        let BodyMemory { budget, used } = &*self.memory;
        let most = class.share_of_body_memory(*budget);
        let grown = |used: u64| Some(used + more).filter(|&used| used <= most);
        used.fetch_update(Relaxed, Relaxed, grown).inspect(|_| self.bytes += more).is_ok()
    }
}

impl BodyMemory {
    pub fn new(budget: u64) -> Arc<Self> {
        Arc::new(Self { budget, used: AtomicU64::new(0) })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    fn empty(self: &Arc<Self>) -> Counted {
        Counted { bytes: Vec::new(), share: Share { memory: self.clone(), bytes: 0 } }
    }

    /// Returns a handle to `bytes` that counts against the budget until it is dropped, or `None` if there
    /// is no room.
    pub fn keep(self: &Arc<Self>, bytes: &Bytes, class: Class) -> Option<Bytes> {
        struct Kept(Bytes, #[expect(dead_code, reason = "it is only held")] Share);
        impl AsRef<[u8]> for Kept {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let mut share = self.empty().share;
        share.grow(bytes.len() as u64, class).then(|| Bytes::from_owner(Kept(bytes.clone(), share)))
    }
}

/// Finds a request's kind in its first bytes, if those give it.
pub type KindOfHead = fn(&[u8]) -> Option<Kind>;

/// A body that is arriving.
pub struct Arriving {
    spool: Spool,
    kind_of_head: KindOfHead,
    head: Vec<u8>,
    kind: Option<Kind>,
    len: u64,
    /// Holds the body, unless `file` does.
    memory: Counted,
    file: Option<SpoolFile>,
    /// Whether the body stays in memory while there is room, even if it is for sealing.
    avoids_spool: bool,
    drain: Option<TaskTrackerToken>,
}

/// A whole body.
#[derive(Clone)]
pub struct Body {
    pub len: u64,
    /// The kind that the body's first bytes name. Only parsing tells for certain.
    pub kind: Option<Kind>,
    place: Place,
    /// Keeps a drain from ending while this body may be a PoSt's.
    _drain: Option<TaskTrackerToken>,
}

#[derive(Clone)]
enum Place {
    /// These bytes count against [`BodyMemory`].
    Memory(Bytes),
    Spool(Arc<SpoolFile>),
}

/// The class that a body waits in. A body that does not name its kind is taken for a PoSt's. A small PoSt
/// body is quick to check, so it does not wait behind large ones.
fn class_of(kind: Option<Kind>, len: u64) -> Class {
    match kind.map(Class::from) {
        Some(Class::Sealing) => Class::Sealing,
        _ if len > LARGE_BODY_BYTES => Class::Window,
        _ => Class::Winning,
    }
}

impl Arriving {
    pub(super) fn new(
        (spool, memory): (Spool, &Arc<BodyMemory>),
        avoids_spool: bool,
        kind_of_head: KindOfHead,
        drain: TaskTrackerToken,
    ) -> Self {
        let (head, kind, len, file) = Default::default();
        let (memory, drain) = (memory.empty(), Some(drain));
        Self { spool, kind_of_head, head, kind, len, memory, file, avoids_spool, drain }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn class(&self) -> Class {
        class_of(self.kind, self.len)
    }

    /// The class that decides how much memory and disk the body may take. A body of unknown kind may be
    /// for sealing, so it leaves the PoSts their share.
    fn class_for_room(&self) -> Class {
        self.kind.map_or(Class::Sealing, Class::from).min(self.class())
    }

    /// Adds `data` to the body. Fails if neither the memory nor the spool can take it.
    pub async fn append(&mut self, data: Bytes) -> Result<(), Fault> {
        if self.kind.is_none() && self.head.len() < HEAD_BYTES {
            self.head.extend(&data[..data.len().min(HEAD_BYTES - self.head.len())]);
            self.kind = (self.kind_of_head)(&self.head);
        }
        let (before, count) = (self.len, data.len() as u64);
        self.len += count;
        let (class, is_sealing) = (self.class_for_room(), self.class() == Class::Sealing);
        self.drain.take_if(|_| is_sealing);
        if self.file.is_none()
            && (!is_sealing || self.avoids_spool)
            && self.memory.share.grow(count, class)
        {
            self.memory.bytes.extend_from_slice(&data);
            return Ok(());
        }
        let Err(fault) = self.write(data.clone(), class.is_post()).await else {
            return Ok(());
        };
        if !self.memory.share.grow(self.len - self.memory.share.bytes, class) {
            return Err(fault);
        }
        if let Some(file) = self.file.take() {
            self.memory.bytes = file.read(0..before).await?;
        }
        self.memory.bytes.extend_from_slice(&data);
        self.avoids_spool = true;
        Ok(())
    }

    /// Appends `data` to the spool file, after moving the bytes in memory there.
    async fn write(&mut self, data: Bytes, is_post: bool) -> Result<(), Fault> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let file = self.spool.create().await?;
                for piece in self.memory.bytes.chunks(PIECE_BYTES as usize) {
                    file.append(Bytes::copy_from_slice(piece), is_post).await?;
                }
                self.memory = self.memory.share.memory.empty();
                self.file.insert(file)
            }
        };
        file.append(data, is_post).await
    }

    pub fn finish(mut self) -> Body {
        self.memory.bytes.shrink_to_fit();
        let place = match self.file {
            Some(file) => Place::Spool(file.into()),
            None => Place::Memory(Bytes::from_owner(self.memory)),
        };
        Body { len: self.len, kind: self.kind, place, _drain: self.drain }
    }
}

impl Body {
    pub fn class(&self) -> Class {
        class_of(self.kind, self.len)
    }

    pub(super) fn file(&self) -> Option<Arc<SpoolFile>> {
        match &self.place {
            Place::Memory(_) => None,
            Place::Spool(file) => Some(file.clone()),
        }
    }

    pub(super) async fn read(&self) -> Result<Bytes, Fault> {
        match &self.place {
            Place::Memory(bytes) => Ok(bytes.clone()),
            Place::Spool(file) => file.read(0..self.len).await.map(Bytes::from),
        }
    }

    /// A blocking reader of the body, for a thread that may block. Its I/O errors wrap a [`Fault`].
    pub fn reader(&self) -> Box<dyn Read + Send> {
        match &self.place {
            Place::Memory(bytes) => Box::new(bytes.clone().reader()),
            Place::Spool(file) => {
                let pieces = Pieces { file: file.clone(), offset: 0, len: self.len };
                Box::new(io::BufReader::with_capacity(PIECE_BYTES as usize, pieces))
            }
        }
    }
}

struct Pieces {
    file: Arc<SpoolFile>,
    offset: u64,
    len: u64,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.len.min(self.offset + buffer.len() as u64);
        let piece = Handle::current()
            .block_on(self.file.read(self.offset..end))
            .map_err(io::Error::other)?;
        buffer[..piece.len()].copy_from_slice(&piece);
        self.offset = end;
        Ok(piece.len())
    }
}
