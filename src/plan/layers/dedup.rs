//! Deduplicates the CUDA libraries that are both in the toolkit and in a framework's wheels.
//!
//! The wheel's copy becomes a symlink to the toolkit's file of the same name, such as
//! `libcublas.so.12`. A link to the fully versioned file would break when the toolkit's package is
//! upgraded. The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and
//! frameworks.

use super::VENV_DIR;
use super::toolkit::home;
use crate::check::Stack;
use crate::model::shell::shell;

/// The folders that may hold an identical copy of a wheel's library, in order of preference.
#[derive(Clone, Debug, serde::Serialize)]
pub struct DuplicateLibraries {
    pub folders: Vec<String>,
}

impl DuplicateLibraries {
    pub fn of(stack: &Stack) -> Self {
        let toolkits = stack
            .toolkits
            .iter()
            .map(|toolkit| format!("{}/lib64", home(toolkit)));
        let system = [
            format!("/usr/lib/{}-linux-gnu", stack.arch.uname()),
            "/usr/local/lib".into(),
        ];
        Self {
            folders: toolkits.chain(system).collect(),
        }
    }

    /// Returns the file name for a path in a wheel, if [`Self::command`] would examine that path.
    pub fn library_name(path: &str) -> Option<&str> {
        match path.split('/').collect::<Vec<_>>()[..] {
            ["nvidia", _, "lib", name] if name.contains(".so") => Some(name),
            _ => None,
        }
    }

    /// Returns the shell command that replaces the duplicates with symlinks.
    pub fn command(&self) -> String {
        shell!(
            "dedup.sh",
            link_duplicates,
            venv = VENV_DIR,
            folders = self.folders.join(" ")
        )
        .text()
    }
}
