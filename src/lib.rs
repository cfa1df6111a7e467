//! cudabox turns a short recipe into a locked CUDA Docker image, proven on a GPU.
//!
//! Its interface is the command line. The modules are private, and are the steps of the pipeline
//! in `docs/architecture.md`.

mod apt;
mod bisect;
mod build;
mod cache;
mod capture;
mod check;
mod cli;
mod context;
mod credentials;
mod diff;
mod docker;
mod doctor;
mod export;
mod facts;
mod files;
#[cfg(test)]
mod fuzz;
mod git;
mod import;
mod install;
mod lock;
mod machine;
mod matrix;
mod observe;
mod overwrite;
mod plan;
mod publish;
mod python;
mod recipe;
mod render;
mod report;
mod run;
mod sbom;
#[cfg(test)]
mod seeded;
mod settings;
mod store;
mod trust;
mod verify;
mod version;

/// Runs the `cudabox` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
