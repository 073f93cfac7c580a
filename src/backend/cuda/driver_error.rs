//! The driver's error codes, of which cust knows only the older ones.

use std::{
    cell::Cell,
    error::Error,
    ffi::{CStr, c_uint},
    fmt,
};

use cust::{
    error::{CudaError, CudaResult},
    sys::CUresult,
};

use super::driver;

const OUT_OF_MEMORY: c_uint = 2;
const STUB_LIBRARY: c_uint = 34;
const NO_DEVICE: c_uint = 100;

thread_local! {
    /// The code of this thread's last call that failed.
    static LAST: Cell<c_uint> = const { Cell::new(0) };
}

/// A code as the driver gave it.
#[derive(Clone, Copy, Debug)]
pub struct DriverError(c_uint);

/// A code in the form that cust takes. One that its enum lacks becomes `CUDA_ERROR_UNKNOWN`.
pub fn for_cust(code: c_uint) -> CUresult {
    if code != 0 {
        LAST.set(code);
    }
    match code {
        0..=8 | 34 | 100..=102 | 200..=202 | 205..=224 | 300..=304 | 400 | 401 | 500 | 600 => {}
        700..=705 | 708..=720 | 800..=809 | 900..=911 => {}
        _ => return CUresult::CUDA_ERROR_UNKNOWN,
    }
    // SAFETY: the enum is a `u32`, and cust_raw 0.11 has a variant for each code above.
    unsafe { std::mem::transmute::<c_uint, CUresult>(code) }
}

/// For the result of a call that this thread has just made.
pub fn check(result: CUresult) -> anyhow::Result<()> {
    anyhow::ensure!(result == CUresult::CUDA_SUCCESS, DriverError(LAST.get()));
    Ok(())
}

/// The same for a call through cust, which calls most errors of a driver's start unknown.
pub fn coded<T>(result: CudaResult<T>) -> Result<T, DriverError> {
    result.map_err(|_| DriverError(LAST.get()))
}

pub fn is_out_of_memory(error: &(dyn Error + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(CudaError::OutOfMemory))
        || matches!(error.downcast_ref(), Some(DriverError(OUT_OF_MEMORY)))
}

impl DriverError {
    /// Whether a machine with no NVIDIA GPU gives this.
    pub fn may_mean_no_gpu(self) -> bool {
        matches!(self.0, STUB_LIBRARY | NO_DEVICE)
    }

    /// What the operator can do, for the errors that have one usual cause.
    pub fn fix(self) -> Option<&'static str> {
        Some(match self.0 {
            46 => {
                "stop the program that has the GPU to itself, or see its compute mode and state in `nvidia-smi`"
            }
            802 => "start nvidia-fabricmanager",
            803 => "the driver's library and its kernel module differ, as after an upgrade: reboot",
            804 => {
                "reboot if the driver has been upgraded, or else take CUDA's `compat` folder off the library path"
            }
            _ => return None,
        })
    }
}

impl Error for DriverError {}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "CUDA error {}", self.0)?;
        if let Some(text) = driver::error_text(self.0).map(CStr::to_string_lossy) {
            write!(f, " ({text})")?;
        }
        self.fix().map_or(Ok(()), |fix| write!(f, "; {fix}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_cust_lacks_is_unknown_to_it_and_is_still_reported() {
        for code in [46, 203, 402, 810, 912, c_uint::MAX] {
            assert_eq!(for_cust(code), CUresult::CUDA_ERROR_UNKNOWN);
            let error = check(for_cust(code)).unwrap_err();
            assert!(error.to_string().starts_with(&format!("CUDA error {code}")), "{error}");
        }
        assert_eq!(for_cust(803), CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
        assert!(check(for_cust(0)).is_ok());
        assert!(check(for_cust(2)).unwrap_err().chain().any(is_out_of_memory));
    }
}
