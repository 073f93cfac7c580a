//! The checks of the driver, the devices and the folders.

use std::{path::Path, thread};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use rustix::fs::{Access, access};

use super::{
    report::{Check, Verdict},
    self_test::{self, CIRCUIT, Passed},
};
#[cfg(feature = "cuda")]
use crate::backend::cuda::{DriverError, Gpu, OldDriver, Release};
use crate::{
    exit::Exit,
    hardware::{Hardware, Shares},
    keys::space::free_bytes,
    worker::Device,
};

/// How many of the largest requests the data folder should have room for.
const WAITING: u64 = 100;

/// What to do about an error that keeps proofs off the GPUs.
#[cfg(feature = "cuda")]
fn get_a_gpu(error: &anyhow::Error) -> String {
    if let Some(fix) = error.downcast_ref::<DriverError>().and_then(|error| error.fix()) {
        return fix.into();
    }
    match error.downcast_ref::<OldDriver>() {
        Some(old) => old.needs.advice(),
        None => format!(
            "{}; give a container its GPUs; check --devices and CUDA_VISIBLE_DEVICES",
            Release::least().advice()
        ),
    }
}

#[cfg(not(feature = "cuda"))]
fn get_a_gpu(_: &anyhow::Error) -> String {
    "for a GPU, build with `cargo build --release --features cuda`".into()
}

#[cfg(feature = "cuda")]
fn release(hardware: &Hardware) -> Result<Check> {
    let (release, gpus) = (Release::of_driver()?, Gpu::all()?);
    let count = if gpus.len() == 1 { "1 GPU".into() } else { format!("{} GPUs", gpus.len()) };
    let detail = format!("it runs {release}, and sees {count}");
    let left_out: Vec<_> = hardware.left_out(&gpus)?.iter().map(|why| format!("{why:#}")).collect();
    if left_out.is_empty() {
        return Ok(Check::ok("driver", detail));
    }
    Ok(Check::ok("driver", format!("{detail}, but {}", left_out.join("; ")))
        .needing(Verdict::Warning, "see `nvidia-smi`, or name only the other GPUs in --devices"))
}

/// Checks the driver, and returns the devices and memory that the service would have: `None` if it
/// would not start.
pub fn driver(hardware: &Hardware, dev_params: bool) -> (Check, Option<Shares>) {
    let mut fallback = None;
    let shares = hardware.share_or(dev_params, |why| fallback = Some(why));
    let check = shares.as_ref().map(|shares| match (shares.devices[0], fallback) {
        #[cfg(feature = "cuda")]
        (Device::Gpu { .. }, _) => release(hardware).unwrap_or_else(|error| unusable(&error)),
        (_, Some(why)) => Check::ok("driver", format!("proofs are made on the CPU, since {why:#}"))
            .needing(Verdict::Warning, get_a_gpu(&why)),
        (_, None) => Check::ok("driver", "none is needed with --backend cpu"),
    });
    (check.unwrap_or_else(unusable), shares.ok())
}

fn unusable(error: &anyhow::Error) -> Check {
    let fix = match Exit::carried_by(error) {
        Some(Exit::Usage) => "correct that setting".into(),
        _ => get_a_gpu(error),
    };
    Check::ok("driver", format!("{error:#}")).needing(Verdict::Failed, fix)
}

fn tested(device: Device, outcome: &Result<Passed>) -> Check {
    let (name, fix) = match device {
        Device::Cpu { .. } => {
            ("CPU".to_owned(), "check the machine's memory, and that TMPDIR can be written")
        }
        #[cfg(feature = "cuda")]
        Device::Gpu { number, .. } => (
            format!("GPU {number}"),
            "look for other users and faults in `nvidia-smi` and `dmesg`, or leave it out of --devices",
        ),
    };
    match outcome {
        Ok(Passed { name: model, memory, methods, seconds }) => {
            let others = memory
                .others
                .map(|bytes| format!(", and other programs hold {} of it", ByteSize(bytes)));
            let (capacity, others) = (ByteSize(memory.capacity), others.unwrap_or_default());
            let methods = methods.as_ref().map(|choice| format!("; it adds points by {choice}"));
            let methods = methods.unwrap_or_default();
            Check::ok(
                name,
                format!(
                    "{model} has {capacity} for keys and work{others}; its {CIRCUIT} key and proof verified, in {seconds:.1} s{methods}"
                ),
            )
        }
        Err(error) => Check::ok(name, format!("the self-test failed: {error:#}"))
            .needing(Verdict::Failed, fix),
    }
}

/// Tests the devices side by side, and returns those that pass.
pub fn devices(devices: &[Device], data_dir: &Path) -> (Vec<Check>, Vec<Passed>) {
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |&device: &Device| scope.spawn(move || self_test::run(device, data_dir));
        let tests: Vec<_> = devices.iter().map(start).collect();
        tests.into_iter().map(|test| test.join().expect("a self-test's thread panicked")).collect()
    });
    let checks = devices.iter().zip(&outcomes).map(|(&device, outcome)| tested(device, outcome));
    (checks.collect(), outcomes.into_iter().flatten().collect())
}

/// Checks that a folder can be written, or made, and returns the free bytes of its disk.
pub fn writable(dir: &Path) -> Result<u64> {
    let dir = std::path::absolute(dir)?;
    let there = dir.ancestors().find(|above| above.exists()).expect("the root exists");
    ensure!(there.is_dir(), "{} is not a folder", there.display());
    access(there, Access::WRITE_OK | Access::EXEC_OK)
        .with_context(|| format!("cannot write in {}", there.display()))?;
    free_bytes(there)
}

pub fn data_folder(dir: &Path, body_bytes: u64) -> Check {
    const FIX: &str = "make room, or choose another --data-dir";
    match writable(dir) {
        Ok(free) => {
            let (dir, room) = (dir.display(), free / body_bytes);
            let check = Check::ok(
                "data folder",
                format!("{dir} has {} free: room for {room} waiting jobs", ByteSize(free)),
            );
            match room {
                0 => check.needing(Verdict::Failed, FIX),
                1..WAITING => check.needing(Verdict::Warning, FIX),
                _ => check,
            }
        }
        Err(error) => Check::ok("data folder", format!("{error:#}"))
            .needing(Verdict::Failed, "choose another --data-dir"),
    }
}

/// Checks the key folder, which need not be writable if it has its keys.
pub fn key_folder(dir: &Path) -> Check {
    let state = match writable(dir) {
        Ok(free) if dir.exists() => format!("has {} free", ByteSize(free)),
        Ok(free) => format!("does not exist yet; its disk has {} free", ByteSize(free)),
        Err(_) if dir.is_dir() => "is read-only".into(),
        Err(error) => {
            return Check::ok("key folder", format!("{error:#}"))
                .needing(Verdict::Failed, "choose another --params-dir");
        }
    };
    Check::ok("key folder", format!("{} {state}", dir.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Memory;

    #[test]
    fn a_devices_check_says_what_others_hold_of_it() {
        let memory = Memory { others: Some(5 << 30), ..Memory::private(23 << 30) };
        let passed = Passed { name: "GPU 0".into(), memory, methods: None, seconds: 1.0 };
        let detail = tested(Device::Cpu { capacity: 0 }, &Ok(passed)).detail;
        assert!(
            detail.contains("23.0 GiB for keys and work, and other programs hold 5.0 GiB"),
            "{detail}"
        );
    }
}
