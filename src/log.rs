//! Standard error for a service, which must go on when nothing reads its log.

use std::{
    io::{self, BufRead, BufReader, PipeWriter, Write},
    sync::{OnceLock, mpsc},
    thread,
    time::Duration,
};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

/// How many lines may wait for the log's reader. Later ones are dropped and counted.
const BUFFERED_LINES: usize = 8192;
const FLUSH_TIME: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();

/// A guard that writes the log's queued lines when it is dropped, waiting at most [`FLUSH_TIME`].
pub struct Flush(Option<WorkerGuard>);

impl Drop for Flush {
    fn drop(&mut self) {
        // With a full queue the guard complains on standard output, which may be stalled too.
        let (guard, (done, flushed)) = (self.0.take(), mpsc::channel::<()>());
        let _ = thread::Builder::new().spawn(move || drop((guard, done)));
        let _ = flushed.recv_timeout(FLUSH_TIME);
    }
}

/// Makes the log non-blocking: from now on, lines wait in a queue, and are dropped when it is full.
pub fn never_block() -> Flush {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES);
    let (queue, guard) = builder.thread_name("log").finish(io::stderr());
    QUEUE.get_or_init(|| queue);
    Flush(Some(guard))
}

/// The log's writer: the queue, if there is one, or else standard error. Each write must be a whole line.
pub fn writer() -> Box<dyn Write> {
    match QUEUE.get() {
        Some(queue) => Box::new(queue.clone()),
        None => Box::new(io::stderr()),
    }
}

/// Makes a standard error for a child process, whose lines then go through this process's own [`writer`].
pub fn relay() -> io::Result<PipeWriter> {
    let (lines, theirs) = io::pipe()?;
    thread::Builder::new().name("log-relay".into()).spawn(|| {
        for mut line in BufReader::new(lines).split(b'\n').map_while(Result::ok) {
            line.push(b'\n');
            let _ = writer().write_all(&line);
        }
    })?;
    Ok(theirs)
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
}
