//! The driver's functions that cust calls, forwarded to `libcuda.so.1` at run time.
//!
//! Linked the usual way, the library would have to be present for the program to start at all.
//! A function missing from this list is a link error.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::LazyLock,
};

use cust::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUjit_option, CUlimit, CUmodule, CUresult, CUstream, CUuuid,
};
use libloading::Library;

use super::driver_error::for_cust;

static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
    // SAFETY: NVIDIA's library has no initialiser that makes demands of its caller.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });

#[derive(Debug, thiserror::Error)]
#[error("NVIDIA's driver (libcuda.so.1) cannot be loaded: {0}")]
pub struct NoDriver(&'static libloading::Error);

/// Loads the driver, or says why it cannot.
pub fn load() -> Result<(), NoDriver> {
    LIBRARY.as_ref().map(drop).map_err(NoDriver)
}

/// The driver's words for an error code, which need not be one that cust knows.
pub fn error_text(code: c_uint) -> Option<&'static CStr> {
    type Function = unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint;
    let mut text = std::ptr::null();
    // SAFETY: that is the function's type in C. If it succeeds, it gives a string of the library's.
    unsafe {
        let function = LIBRARY.as_ref().ok()?.get::<Function>("cuGetErrorString").ok()?;
        (function(code, &mut text) == 0).then(|| CStr::from_ptr(text))
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            const _: unsafe extern "C" fn($($type),*) -> CUresult = sys::$name;
            // A newer driver has codes that `CUresult` lacks, so the result is taken as a number.
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: the constant above proves that these are the parameters that cust declares,
                // and the library is never unloaded.
                unsafe { LIBRARY.as_ref().ok()?.get::<Function>(stringify!($name)).ok().map(|f| *f) }
            });
            for_cust(match *FUNCTION {
                // SAFETY: the caller upholds the driver's contract for this function.
                Some(function) => unsafe { function($($argument),*) },
                None => CUresult::CUDA_ERROR_NOT_INITIALIZED as c_uint,
            })
        }
    )*};
}

forward! {
    cuInit(flags: c_uint);
    cuGetErrorString(error: CUresult, text: *mut *const c_char);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceGetUuid(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: c_uint);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxSetLimit(limit: CUlimit, value: usize);
    cuModuleLoadDataEx(module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemFreeHost(address: *mut c_void);
    cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
}
