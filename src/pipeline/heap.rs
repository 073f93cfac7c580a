//! Makes glibc's allocator give freed memory back, without which a budget of memory does not hold.
//!
//! By default glibc keeps the memory that a thread has freed for that thread, and in time keeps blocks of
//! up to 32 MiB. musl's allocator does neither.

#![allow(unsafe_code)]

/// Blocks of this size and more are mapped and unmapped on their own.
#[cfg(target_env = "gnu")]
const LARGE_BYTES: i32 = 1 << 20;

pub fn keep_little() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: the allocator takes its own lock.
        unsafe { libc::mallopt(setting, LARGE_BYTES) };
    }
}

/// Gives back the pages that small blocks have left free.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the allocator takes its own locks.
    unsafe {
        libc::malloc_trim(0)
    };
}
