//! Limits a listener's connections: how many there are, and how long one may be idle.
//!
//! A listener that is full closes an old connection to take a new one, since the new one may bring
//! a PoSt. Idle connections go first, then those that only wait, and uploads last.

use std::{
    collections::HashMap,
    future::{Ready, ready},
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use axum::{
    Extension,
    body::Body,
    extract::Request,
    http::Method,
    middleware::{AddExtension, Next},
    response::Response,
};
use axum_server::{ConnectionShutdown, accept::Accept};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown, sockopt::set_tcp_nodelay};
use tokio::time::sleep;
use tower::Layer;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// How long an idle connection has to close in its protocol's own way.
const CLOSING_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub most: usize,
    /// For a connection with no request under way, or one whose headers are unfinished.
    pub idle_time: Duration,
}

struct Open {
    socket: OwnedFd,
    /// From its first request on.
    closer: Option<ConnectionShutdown>,
    /// Its requests that are under way, and how many of them may submit a job.
    requests: usize,
    posts: usize,
    /// When it opened, or a request last began or ended.
    active: Instant,
}

impl Open {
    /// The server then reads the end of the stream, and drops the connection.
    fn cut(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

#[derive(Default)]
struct Table {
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
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.table.lock().open.remove(&self.number);
    }
}

impl Connections {
    /// It needs a runtime.
    pub fn new(limits: ConnectionLimits) -> Self {
        let table = Arc::default();
        tokio::spawn(close_idle(Arc::downgrade(&table), limits.idle_time));
        Self { table, most: limits.most }
    }

    fn open(&self, socket: OwnedFd) -> Connection {
        // A unix socket has no such option.
        let _ = set_tcp_nodelay(&socket, true);
        let Table { open, opened } = &mut *self.table.lock();
        if open.len() >= self.most {
            let least_needed =
                open.iter().min_by_key(|(_, at)| (at.posts > 0, at.requests > 0, at.active));
            let number = least_needed.map(|(&number, _)| number);
            number.and_then(|number| open.remove(&number)).inspect(Open::cut);
        }
        *opened += 1;
        let active = Instant::now();
        open.insert(*opened, Open { socket, closer: None, requests: 0, posts: 0, active });
        Connection { table: self.table.clone(), number: *opened }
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
    let keep_busy = move |error: axum::Error| {
        let _until_the_body_is_dropped = &busy;
        error
    };
    next.run(request).await.map(|body| Body::new(body.map_err(keep_busy)))
}
