//! Times sppark's G1 MSM and forward NTT over a range of sizes.

use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use blst::{blst_p1, blst_p1_affine, p1_affines};
use blstrs::{G1Projective, Scalar};
use ff::Field;
use group::Group;
use rand::thread_rng;
use rayon::prelude::*;
// Links the part of sppark that finds the GPUs.
use sppark as _;

/// The number of distinct points. Larger MSMs repeat them.
const TABLE_LEN: usize = 1 << 20;
/// One warm-up and three measurements.
const RUNS: usize = 4;

unsafe extern "C" {
    fn time_sppark(
        log: u32,
        table: *const blst_p1_affine,
        table_len: usize,
        scalars: *const Scalar,
        runs: usize,
        msm_ms: *mut f64,
        ntt_ms: *mut f64,
        sum: *mut blst_p1,
    ) -> bool;
}

fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let (first, last): (u32, u32) = match args.as_slice() {
        [] => (20, 27),
        [first, last] => (first.parse().context("FIRST")?, last.parse().context("LAST")?),
        _ => bail!("usage: sppark [FIRST LAST]"),
    };
    ensure!(10 <= first && first <= last && last <= 28, "sizes are 10 <= FIRST <= LAST <= 28");

    // Point i is (i + 1) * base, so one scalar multiplication checks an MSM.
    let base: G1Projective = G1Projective::random(thread_rng());
    let multiples: Vec<blst_p1> = iter::successors(Some(base), |point| Some(point + base))
        .take(TABLE_LEN)
        .map(|point| *point.as_ref())
        .collect();
    let table: p1_affines = p1_affines::from(&multiples);
    let scalars: Vec<Scalar> = (0..1_usize << last)
        .into_par_iter()
        .map_init(thread_rng, |rng, _| Scalar::random(rng))
        .collect();

    for log in first..=last {
        let scalars: &[Scalar] = &scalars[..1 << log];
        let (mut msm_ms, mut ntt_ms): ([f64; RUNS], [f64; RUNS]) = Default::default();
        let mut sum: G1Projective = G1Projective::identity();
        // SAFETY: each buffer has the length passed with it, and sppark's host types have blst's
        // layout, as do blstrs's.
        let ok: bool = unsafe {
            time_sppark(
                log,
                table.as_slice().as_ptr(),
                TABLE_LEN,
                scalars.as_ptr(),
                RUNS,
                msm_ms.as_mut_ptr(),
                ntt_ms.as_mut_ptr(),
                sum.as_mut(),
            )
        };
        ensure!(ok, "sppark failed at 2^{log}");
        println!("msm 2^{log} {:.3}", median(&mut msm_ms[1..]));
        println!("ntt 2^{log} {:.3}", median(&mut ntt_ms[1..]));

        let exponent: Scalar = scalars
            .par_iter()
            .enumerate()
            .map(|(i, scalar)| scalar * Scalar::from((i % TABLE_LEN + 1) as u64))
            .sum();
        ensure!(sum == base * exponent, "the MSM of 2^{log} points is wrong");
    }
    Ok(())
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
