//! Bounds the memory that glibc's allocator keeps after it has been freed.

/// Makes all threads share four arenas. It must be called before other threads start.
///
/// By default each thread gets an arena, which keeps the largest buffers that the thread has used,
/// such as xz's dictionary. A build has dozens of threads, which would add half to its peak memory.
#[expect(unsafe_code, reason = "no safe function sets this")]
pub fn limit_arenas() {
    // SAFETY: The arguments are plain numbers, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 4) };
}
