//! The unit tests' allocator, which notes each thread's largest request.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// What does not depend on the input, such as the block that shows whether a sector is bad.
const FIXED_BYTES: usize = 128 << 10;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

fn note(bytes: usize) {
    LARGEST.set(LARGEST.get().max(bytes));
}

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        note(bytes);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs a parser. A buffer that doubles as it fills may come to twice the input, and none to more.
pub fn frugally<T>(input: &[u8], parse: impl FnOnce() -> T) -> T {
    LARGEST.set(0);
    let value = parse();
    assert!(
        LARGEST.get() <= 2 * input.len() + FIXED_BYTES,
        "{} bytes for {}",
        LARGEST.get(),
        input.len()
    );
    value
}
