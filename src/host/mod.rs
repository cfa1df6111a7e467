//! Talks to everything outside the process: Docker, HTTP, the cache folder, settings and the
//! terminal.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod allocator;
pub mod cache;
pub mod cleanup;
mod condarc;
mod context;
pub mod docker;
pub mod interactive;
pub mod log;
pub mod machine;
pub mod overwrite;
pub mod settings;
pub mod store;
pub mod terminal;

pub use context::Context;
pub use terminal::Terminal;
