//! The jobs of other kinds that are posted beside the main ones.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use rayon::prelude::*;

use super::prove;
use crate::{
    client::Client,
    exit::Exit,
    filecoin::{Circuit, Kind, ProofType, sample::Sample},
    values::duration,
};

/// The chain's epoch.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(30);
/// How many different WinningPoSts are posted. Other kinds' samples are large and slow to make, so each
/// of them has only one.
const WINNING_SAMPLES: u64 = 16;

/// One item of `--also`.
#[derive(Clone, Copy)]
pub struct Also {
    kind: Kind,
    every: Duration,
}

impl Also {
    pub fn parse(text: &str) -> Result<Self> {
        let (kind, every) = match text.split_once(':') {
            Some((kind, every)) => (kind, duration(every)?),
            None => (text, DEFAULT_INTERVAL),
        };
        let kind = Kind::from_str(&kind.trim().replace('-', "_"), true).ok();
        let kind = kind.context("its kind is not porep, snap, window_post or winning_post")?;
        Ok(Self { kind, every })
    }
}

/// The requests of one further kind, and how often one is posted.
pub struct Stream {
    pub kind: Kind,
    every: Duration,
    requests: Vec<Vec<u8>>,
}

impl Stream {
    /// Makes the samples of each kind, at the sector size of the `main` jobs.
    pub fn all(also: &[Also], main: Circuit) -> Result<Vec<Self>> {
        for (index, &Also { kind, .. }) in also.iter().enumerate() {
            if kind == main.kind || also[..index].iter().any(|earlier| earlier.kind == kind) {
                let why =
                    anyhow!("--also repeats {kind}: name each kind once, and not the main one");
                return Err(Exit::Usage.with(why));
            }
        }
        let stream = |&Also { kind, every }: &Also| {
            let proof_type = ProofType::current(Circuit { kind, ..main });
            let seeds = 0..if kind == Kind::WinningPost { WINNING_SAMPLES } else { 1 };
            let requests =
                seeds.into_par_iter().map(|seed| Sample::new(proof_type, seed).request());
            Ok(Self { kind, every, requests: requests.collect::<Result<_>>()? })
        };
        also.par_iter().map(stream).collect()
    }

    /// Proves one job at a time until `stop`'s sender is dropped, and returns their latencies in
    /// seconds. The first is posted at once, and each other an interval after the POST before it,
    /// or as soon as that job has ended.
    pub fn post_until(&self, client: &Client, stop: Receiver<()>) -> Result<Vec<f64>> {
        let mut latencies = Vec::new();
        loop {
            let (request, start) =
                (&self.requests[latencies.len() % self.requests.len()], Instant::now());
            prove(client, request, |_| ()).with_context(|| format!("a {} of --also", self.kind))?;
            latencies.push(start.elapsed().as_secs_f64());
            let pause = self.every.saturating_sub(start.elapsed());
            if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return Ok(latencies);
            }
        }
    }
}
