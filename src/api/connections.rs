//! Limits a listener's connections: how many there are, how long one may be idle, and how much of
//! their answers may wait to be read.
//!
//! A listener that is full closes an old connection to take a new one, since the new one may bring
//! a PoSt. Idle connections go first, then those that only wait, and uploads last.

use std::{
    collections::HashMap,
    future::{Ready, ready},
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use axum::{
    Extension,
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::{Method, header},
    middleware::{AddExtension, Next},
    response::Response,
};
use axum_server::{ConnectionShutdown, accept::Accept};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use rustix::net::{Shutdown, getpeername, shutdown, sockopt::set_tcp_nodelay};
use tokio::time::sleep;
use tower::Layer;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// How long an idle connection gets to close gracefully before it is cut off.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// Pieces of an answer up to this size do not count as unread, since a connection may buffer this much
/// anyway.
const SMALL_ANSWER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub most: usize,
    /// How long a connection stays open with no request under way, or with a request's headers unfinished.
    pub idle_time: Duration,
    /// The most bytes of large answers that clients may leave unread. Beyond this, the least recently
    /// active of their connections are cut off.
    pub unread_bytes: usize,
}

struct Open {
    socket: OwnedFd,
    /// Closes the connection gracefully. Set by its first request.
    closer: Option<ConnectionShutdown>,
    /// How many requests are under way. `posts` counts the HTTP POSTs among them, which may submit a job.
    requests: usize,
    posts: usize,
    /// When the connection opened, or a request last began or ended.
    active: Instant,
    unread_bytes: usize,
}

impl Open {
    /// Shuts the socket down. The server then reads the end of the stream, and drops the connection.
    fn cut(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

#[derive(Default)]
struct Table {
    most_unread_bytes: usize,
    open: HashMap<u64, Open>,
    opened: u64,
}

/// One listener's connections.
#[derive(Clone)]
pub struct Connections {
    table: Arc<Mutex<Table>>,
    most: usize,
}

/// A connection's place in the table, which it keeps until it is dropped.
pub struct Connection {
    table: Arc<Mutex<Table>>,
    number: u64,
    /// The client's address, unless it is on a unix socket.
    pub peer: Option<IpAddr>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.table.lock().open.remove(&self.number);
    }
}

impl Connections {
    /// Makes an empty table, and spawns the task that closes idle connections, so it needs a Tokio runtime.
    pub fn new(limits: ConnectionLimits) -> Self {
        let table = Arc::new(Mutex::new(Table {
            most_unread_bytes: limits.unread_bytes,
            ..Table::default()
        }));
        tokio::spawn(close_idle(Arc::downgrade(&table), limits.idle_time));
        Self { table, most: limits.most }
    }

    fn open(&self, socket: OwnedFd) -> Connection {
        // A unix socket has no such option.
        let _ = set_tcp_nodelay(&socket, true);
        let peer = getpeername(&socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        let peer = peer.map(|peer: SocketAddr| peer.ip().to_canonical());
        let Table { open, opened, .. } = &mut *self.table.lock();
        if open.len() >= self.most {
            let least_needed =
                open.iter().min_by_key(|(_, at)| (at.posts > 0, at.requests > 0, at.active));
            let number = least_needed.map(|(&number, _)| number);
            number.and_then(|number| open.remove(&number)).inspect(Open::cut);
        }
        *opened += 1;
        let active = Instant::now();
        open.insert(
            *opened,
            Open { socket, closer: None, requests: 0, posts: 0, active, unread_bytes: 0 },
        );
        Connection { table: self.table.clone(), number: *opened, peer }
    }
}

async fn close_idle(table: Weak<Mutex<Table>>, idle_time: Duration) {
    while let Some(table) = table.upgrade() {
        for idle in table.lock().open.values().filter(|open| open.requests == 0) {
            match (idle.active.elapsed().checked_sub(idle_time), &idle.closer) {
                (None, _) => {}
                (Some(over), Some(closer)) if over < CLOSING_TIME => closer.graceful_shutdown(),
                (Some(_), _) => idle.cut(),
            }
        }
        sleep(SWEEP_PERIOD).await;
    }
}

impl<I: AsFd, S> Accept<I, S> for Connections {
    type Stream = I;
    type Service = AddExtension<S, Arc<Connection>>;
    type Future = Ready<io::Result<(I, Self::Service)>>;

    fn accept(&self, stream: I, service: S) -> Self::Future {
        let connection = stream.as_fd().try_clone_to_owned().map(|socket| self.open(socket));
        ready(connection.map(|connection| (stream, Extension(Arc::new(connection)).layer(service))))
    }
}

/// A request that is under way.
struct Busy {
    connection: Arc<Connection>,
    is_post: bool,
}

impl Busy {
    fn change(&self, change: impl FnOnce(&mut Open)) {
        if let Some(open) = self.connection.table.lock().open.get_mut(&self.connection.number) {
            change(open);
            open.active = Instant::now();
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.change(|open| {
            open.requests -= 1;
            open.posts -= usize::from(self.is_post);
        });
    }
}

/// A piece of an answer, which counts as unread until the server has written it all.
struct Unread {
    bytes: Bytes,
    connection: Arc<Connection>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(open) = self.connection.table.lock().open.get_mut(&self.connection.number) {
            open.unread_bytes -= self.bytes.len();
        }
    }
}

impl Connection {
    /// Counts a large piece of an answer as unread, and cuts off other connections if the total is over
    /// the limit.
    fn count_unread(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        if bytes.len() <= SMALL_ANSWER_BYTES {
            return bytes;
        }
        let Table { open, most_unread_bytes, .. } = &mut *self.table.lock();
        open.entry(self.number).and_modify(|own| own.unread_bytes += bytes.len());
        while open.values().map(|open| open.unread_bytes).sum::<usize>() > *most_unread_bytes {
            let others = open
                .iter()
                .filter(|&(&number, open)| number != self.number && open.unread_bytes > 0);
            let Some((&oldest, _)) = others.min_by_key(|(_, open)| open.active) else { break };
            open.remove(&oldest).inspect(Open::cut);
        }
        Bytes::from_owner(Unread { bytes, connection: self.clone() })
    }
}

/// Middleware that counts a request as under way until its answer's body has ended.
pub async fn track(
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let busy = Busy { connection, is_post: request.method() == Method::POST };
    busy.change(|open| {
        open.requests += 1;
        open.posts += usize::from(busy.is_post);
        open.closer = request.extensions().get().cloned();
    });
    let mut response = next.run(request).await;
    // Mapping a body's frames hides its length.
    if let Some(length @ 1..) = response.body().size_hint().exact() {
        response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    }
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let until_the_body_is_dropped = &busy;
            frame.map_data(|bytes| until_the_body_is_dropped.connection.count_unread(bytes))
        }))
    })
}
