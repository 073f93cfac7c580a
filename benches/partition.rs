//! Times one partition's quotient on a GPU, with random points in the place of a key: its scalars, and
//! the MSM over H. It takes a sector of data and then an empty one.
//!
//! `cargo bench --features cuda --bench partition -- porep consumer 8576` has the kind, the kernels and
//! the MiB of working memory. The last run with data is marked for a profiler, so that
//! `ncu --profile-from-start off` sees the kernels of exactly one partition.

mod common;

use std::{sync::Arc, time::Instant};

use anyhow::{Context, Result, anyhow, ensure};
use blstrs::{G1Projective as G1, Scalar};
use clap::ValueEnum;
use ff::Field;
use proofd::unstable::{
    Allotment, Card, Circuit, Cuda, Demand, DeviceBackend, KeyBackend, Kind, LaneBackend, Order,
    PointSource, ProofType, Request, Sample, SectorSize, Stay, twiddle_bytes,
};
use rayon::prelude::*;

use self::common::{argument, start_log};

const RUNS: usize = 3;

/// Calls `cuProfilerStart` or `cuProfilerStop`.
#[allow(unsafe_code)]
fn profiler(function: &str) -> Result<()> {
    // SAFETY: the driver is loaded already, and both functions take nothing and return a code.
    let code = unsafe {
        let driver = libloading::Library::new("libcuda.so.1")?;
        driver.get::<unsafe extern "C" fn() -> u32>(function)?()
    };
    ensure!(code == 0, "{function} failed with {code}");
    Ok(())
}

fn random_points(gpu: &Cuda, count: usize) -> Result<<Cuda as DeviceBackend>::Points<G1>> {
    let random = |rng: &mut _, _| Scalar::random(rng);
    let logs: Vec<Scalar> = (0..count).into_par_iter().map_init(rand::thread_rng, random).collect();
    let mut file = tempfile::tempfile()?;
    gpu.write_multiples::<G1>(&logs, &mut file)?;
    gpu.load_points::<G1>(PointSource::new(&file, 0, count), Stay::Resident)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() -> Result<()> {
    start_log();
    let kind = Kind::from_str(&argument(0, "porep"), true).map_err(|why| anyhow!(why))?;
    let circuit = Circuit { kind, size: SectorSize::GiB32 };
    let device = Cuda::new(Card::open(0, 0, Allotment::ALL, argument(1, "auto") == "consumer")?)?;
    println!("{}", device.describe());

    let matrices = Arc::new(circuit.matrices()?.shortened());
    let points = random_points(&device, matrices.rows)?;
    let baseline = circuit.hints()?.baseline.context("only a sealing circuit has a baseline")?;
    let demand = |work_bytes: u64| Demand {
        twiddle_bytes: twiddle_bytes(matrices.domain()),
        work_bytes,
        witness_bytes: 1 << 28,
        piece_bytes: 0,
    };
    let loaded = device.load_matrices(&matrices, Some(&baseline.into()))?;
    let plain = device.lane(demand(100 * matrices.domain() as u64))?;
    let gpu = device.lane(demand(argument(2, "20480").parse::<u64>()? << 20))?;

    for empty in [false, true] {
        let request = Sample { empty, ..Sample::new(ProofType::current(circuit), 1) }.request()?;
        let witness = Request::parse(&request)?.statement.witnesses(0..1, 0..1)??.remove(0);
        let z = plain.load_witness(&witness, 0..matrices.variables)?;
        let [a, b] = plain.evaluate(&loaded, &z, Order::Natural, None)?;
        let expected = plain.msm::<G1>(&points, &plain.product_slopes(a, b)?, 0)?;

        let (mut scalar_times, mut msm_times) = (Vec::new(), Vec::new());
        for run in 1..=RUNS {
            let is_profiled = run == RUNS && !empty;
            if is_profiled {
                profiler("cuProfilerStart")?;
            }
            let start = Instant::now();
            let scalars = gpu.narrow_product_slopes(&loaded, &z)?.context("too little memory")?;
            gpu.finish_spinning()?;
            let middle = Instant::now();
            ensure!(gpu.msm::<G1>(&points, &scalars, 0)? == expected, "the quotient is wrong");
            scalar_times.push(1e3 * (middle - start).as_secs_f64());
            msm_times.push(1e3 * middle.elapsed().as_secs_f64());
            if is_profiled {
                profiler("cuProfilerStop")?;
            }
        }
        let (sector, scalars, msm) =
            (if empty { "empty" } else { "data" }, median(scalar_times), median(msm_times));
        println!("{sector:5}  scalars {scalars:6.1} ms  MSM over H {msm:6.1} ms");
    }
    Ok(())
}
