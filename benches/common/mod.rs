//! What the benchmarks of the GPU have in common.

/// Starts the log that `PROOFD_LOG` asks for.
pub fn start_log() {
    tracing_subscriber::fmt()
        .with_env_filter(std::env::var("PROOFD_LOG").unwrap_or_default())
        .with_ansi(false)
        .init();
}

/// The benchmark's own argument at this place, or else `default`. Cargo adds a `--bench`, which does not count.
pub fn argument(index: usize, default: &str) -> String {
    std::env::args().skip(1).filter(|word| word != "--bench").nth(index).unwrap_or(default.into())
}
