//! A capture: one readable text about a machine or an image. `docs/reference/capture.md` gives its format.
//!
//! One script writes it, whether cudabox runs that script or a colleague does, so the two never differ.

mod format;
mod observed;

pub use format::{Capture, Library};

/// The shell that a capture script is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shell {
    Sh,
    Powershell,
}

pub fn script(shell: Shell) -> String {
    let frame = match shell {
        Shell::Sh => include_str!("capture.sh"),
        Shell::Powershell => include_str!("capture.ps1"),
    };
    // A checkout on Windows may have changed the line ends.
    frame.replace("@PACKAGES@", include_str!("packages.py").trim_end()).replace('\r', "")
}
