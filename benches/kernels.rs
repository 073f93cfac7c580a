//! Times a dense MSM and an NTT on one back end, with every operand already loaded.
//!
//! `cargo bench --features cuda --bench kernels -- cuda 20 27` sweeps 2^20 to 2^27. The back end is
//! `cpu`, `cuda`, or `consumer` for the kernels of `--kernels consumer`. A fourth argument is the share
//! of the scalars that are not zero: 0.69 in a derived PoRep's MSM over H.

mod common;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use blstrs::{G1Projective, G2Projective, Scalar};
use ff::Field;
use group::Group;
#[cfg(feature = "cuda")]
use proofd::unstable::{Allotment, Card, Cuda};
use proofd::unstable::{Backend, Cpu, Demand, PointSource, Stay, Transform, twiddle_bytes};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use self::common::{argument, start_log};

/// About this `share` of them are not zero.
fn random_scalars(count: usize, share: f64, seed: u64) -> Vec<Scalar> {
    let mut scalars = vec![Scalar::ZERO; count];
    scalars.par_chunks_mut(1 << 16).enumerate().for_each(|(chunk, scalars)| {
        let mut rng = ChaCha8Rng::seed_from_u64(seed << 32 | chunk as u64);
        scalars.fill_with(|| {
            if rng.gen_bool(share) { Scalar::random(&mut rng) } else { Scalar::ZERO }
        });
    });
    scalars
}

fn dot(a: &[Scalar], b: &[Scalar]) -> Scalar {
    a.par_iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The median of three runs after a first, in milliseconds.
fn time(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = [0.0; 4];
    for time in &mut times {
        let start = Instant::now();
        run()?;
        *time = 1e3 * start.elapsed().as_secs_f64();
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[2])
}

fn sweep(device: impl Backend, (from, to): (u32, u32), share: f64) -> Result<()> {
    println!("{}", device.describe());
    // As much as a prover takes on a card that holds its whole key.
    let work_bytes = (160 << to).max(3 << 30);
    let backend = device.lane(Demand {
        twiddle_bytes: twiddle_bytes(1 << to),
        work_bytes,
        ..Demand::default()
    })?;
    let (logs, scalars) = (random_scalars(1 << to, 1.0, 0), random_scalars(1 << to, share, 1));
    let mut file = tempfile::tempfile()?;
    backend.write_multiples::<G1Projective>(&logs, &mut file)?;
    for log_n in from..=to {
        let count = 1 << log_n;
        let points = backend
            .load_points::<G1Projective>(PointSource::new(&file, 0, count), Stay::Resident)?;
        let mut vector = backend.vector(&scalars[..count]);
        let expected = G1Projective::generator() * dot(&logs[..count], &scalars);
        let msm = time(|| {
            ensure!(
                backend.msm::<G1Projective>(&points, &vector, 0)? == expected,
                "the MSM is wrong"
            );
            Ok(())
        })?;
        let mut ntt = |transform: Transform| {
            time(|| backend.ntt(&mut vector, transform).and_then(|()| backend.finish_spinning()))
        };
        let (forward, inverse) = (ntt(Transform::ToCoset)?, ntt(Transform::FromDomain)?);
        println!("2^{log_n}  msm {msm:9.2} ms  ntt {forward:8.3} ms  inverse ntt {inverse:8.3} ms");
    }
    // A PoRep's query B has a quarter as many points as its domain.
    let log_n = to.saturating_sub(2);
    msm_in_g2(&backend, log_n, &logs[..1 << log_n], &scalars[..1 << log_n])
}

fn msm_in_g2(
    backend: &impl Backend,
    log_n: u32,
    logs: &[Scalar],
    scalars: &[Scalar],
) -> Result<()> {
    let (count, vector) = (1 << log_n, backend.vector(scalars));
    let mut file = tempfile::tempfile()?;
    backend.write_multiples::<G2Projective>(logs, &mut file)?;
    let points =
        backend.load_points::<G2Projective>(PointSource::new(&file, 0, count), Stay::Resident)?;
    let expected = G2Projective::generator() * dot(logs, scalars);
    let msm = time(|| {
        ensure!(backend.msm::<G2Projective>(&points, &vector, 0)? == expected, "the MSM is wrong");
        Ok(())
    })?;
    println!("2^{log_n}  msm in G2 {msm:9.2} ms");
    Ok(())
}

fn main() -> Result<()> {
    start_log();
    let sizes = (argument(1, "14").parse()?, argument(2, "18").parse()?);
    let share = argument(3, "1").parse()?;
    ensure!((0.0..=1.0).contains(&share), "a share is from 0 to 1");
    match argument(0, "cpu").as_str() {
        "cpu" => sweep(Cpu::new(u64::MAX)?, sizes, share),
        #[cfg(feature = "cuda")]
        "cuda" => sweep(Cuda::new(Card::first()?)?, sizes, share),
        #[cfg(feature = "cuda")]
        "consumer" => sweep(Cuda::new(Card::open(0, 0, Allotment::ALL, true)?)?, sizes, share),
        other => bail!("this build has no back end named {other}"),
    }
}
