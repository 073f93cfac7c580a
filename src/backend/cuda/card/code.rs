//! The kernels that this build holds, and the driver that they need.
//!
//! A compute capability is written as nvcc writes it: 86 is 8.6.

use std::fmt;

use anyhow::{Result, ensure};

use super::driver;

static KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
static TURING_PTX: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/turing.fatbin"));
const BUILD: Build = include!(concat!(env!("OUT_DIR"), "/build.rs"));

const TURING: u32 = 75;

/// The first of NVIDIA's drivers to run each release.
const DRIVERS: [(Release, u32); 11] = [
    (Release(12, 0), 525),
    (Release(12, 1), 530),
    (Release(12, 2), 535),
    (Release(12, 3), 545),
    (Release(12, 4), 550),
    (Release(12, 5), 555),
    (Release(12, 6), 560),
    (Release(12, 8), 570),
    (Release(12, 9), 575),
    (Release(13, 0), 580),
    (Release(13, 1), 590),
];

/// A release of CUDA, as its major and minor numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(i32, i32);

impl Release {
    /// The latest that the driver runs.
    pub fn of_driver() -> Result<Self> {
        driver::load()?;
        let version = cust::CudaApiVersion::get()?;
        Ok(Self(version.major(), version.minor()))
    }

    /// The earliest that runs any of this build's kernels.
    pub fn least() -> Self {
        BUILD.least()
    }

    /// Tells the user which driver runs this release.
    pub fn advice(self) -> String {
        match DRIVERS.iter().find(|(release, _)| *release == self) {
            Some((_, driver)) => format!("install NVIDIA's driver, {driver} or later"),
            None => format!("install an NVIDIA driver that runs {self} or later"),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "CUDA {}.{}", self.0, self.1)
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "NVIDIA's driver is too old: it runs {runs}, and this build needs {needs}{purpose}; {}",
    needs.advice()
)]
pub struct OldDriver {
    runs: Release,
    pub needs: Release,
    purpose: &'static str,
}

/// What build.rs made.
struct Build {
    toolkit: Release,
    /// The capabilities that have machine code in [`KERNELS`].
    cubins: &'static [u32],
    /// The capability of the PTX in [`KERNELS`].
    ptx: Option<u32>,
}

/// The form in which a card gets the kernels.
#[derive(Debug, PartialEq, Eq)]
enum Form {
    Cubin,
    Ptx,
    TuringPtx,
}

impl Build {
    /// Machine code runs on every driver of the toolkit's major release.
    fn least(&self) -> Release {
        Release(self.toolkit.0, 0)
    }

    fn form(&self, capability: u32, consumer: bool, runs: Release) -> Result<Form> {
        ensure!(
            capability >= TURING,
            "its compute capability is {}.{}, and the kernels need 7.5 (Turing) or later",
            capability / 10,
            capability % 10
        );
        // Machine code also runs on the later cards of the same major capability.
        let fits = |&cubin: &u32| cubin / 10 == capability / 10 && cubin <= capability;
        // A driver compiles only the PTX of toolkits that are no later than itself.
        let (form, needs, purpose) = if consumer {
            (Form::TuringPtx, self.toolkit, " for --kernels consumer")
        } else if self.cubins.iter().any(fits) {
            (Form::Cubin, self.least(), "")
        } else {
            let later = self.ptx.is_some_and(|ptx| ptx <= capability);
            let form = if later { Form::Ptx } else { Form::TuringPtx };
            (form, self.toolkit, " for a GPU that it has no machine code for")
        };
        ensure!(runs >= needs, OldDriver { runs, needs, purpose });
        Ok(form)
    }
}

/// The fat binary for a card, or why the card or the driver cannot run one. With `consumer` it has
/// only Turing's instructions.
pub fn fatbin(capability: u32, consumer: bool) -> Result<&'static [u8]> {
    Ok(match BUILD.form(capability, consumer, Release::of_driver()?)? {
        Form::Cubin | Form::Ptx => KERNELS,
        Form::TuringPtx => TURING_PTX,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGE: Build =
        Build { toolkit: Release(12, 8), cubins: &[75, 80, 90, 100, 120], ptx: Some(80) };
    const HOPPER: Build = Build { toolkit: Release(13, 0), cubins: &[90], ptx: Some(90) };

    #[test]
    fn every_card_from_turing_on_has_kernels() {
        let form = |build: Build, capability| build.form(capability, false, Release(13, 0));
        for capability in [75, 86, 89, 103, 121] {
            assert_eq!(form(IMAGE, capability).unwrap(), Form::Cubin);
        }
        assert_eq!(form(IMAGE, 110).unwrap(), Form::Ptx);
        assert_eq!(form(HOPPER, 120).unwrap(), Form::Ptx);
        assert_eq!(form(HOPPER, 86).unwrap(), Form::TuringPtx);
        assert_eq!(HOPPER.form(90, true, Release(13, 0)).unwrap(), Form::TuringPtx);
        assert!(form(IMAGE, 61).unwrap_err().to_string().contains("capability is 6.1"));
    }

    #[test]
    fn machine_code_needs_the_major_release_and_ptx_the_minor_one_too() {
        let said = |form: Result<Form>| form.unwrap_err().to_string();
        assert!(IMAGE.form(90, false, Release(12, 0)).is_ok());
        assert!(IMAGE.form(90, true, Release(12, 8)).is_ok());
        assert_eq!(
            said(HOPPER.form(90, false, Release(12, 8))),
            "NVIDIA's driver is too old: it runs CUDA 12.8, and this build needs CUDA 13.0; \
             install NVIDIA's driver, 580 or later"
        );
        assert!(said(IMAGE.form(90, false, Release(11, 8))).ends_with("525 or later"));
        assert!(said(IMAGE.form(90, true, Release(12, 4))).ends_with("570 or later"));
        assert!(said(IMAGE.form(110, false, Release(12, 4))).ends_with("570 or later"));
        assert!(Release(99, 1).advice().ends_with("that runs CUDA 99.1 or later"));
    }
}
