//! Bounds the memory that glibc's allocator keeps after it has been freed.

/// Makes all threads share four arenas. It must be called before other threads start.
///
/// By default each thread gets an arena, which keeps the largest buffers that the thread has used,
/// such as xz's dictionary. With a build's dozens of threads, peak memory is then 50% higher.
#[expect(unsafe_code, reason = "no safe function sets this")]
pub fn limit_arenas() {
    // SAFETY: The arguments are plain numbers, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 4) };
}
