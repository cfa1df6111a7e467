//! Implements cudabox's commands, each as a sequence of calls into modules such as `resolve`,
//! `build` and `verify`.
//!
//! These functions do not parse the command line. `cli` parses the arguments and prints the
//! results.

pub mod bisect;
pub mod bisect_setups;
pub mod build;
pub mod bundle;
pub mod cache;
pub mod capture;
pub mod diff;
pub mod docker_hosts;
pub mod doctor;
pub mod export;
pub mod file_or_image;
mod flag_recipe;
mod history;
pub mod images;
pub mod import;
mod import_folder;
pub mod init;
pub mod list;
pub mod locking;
pub mod matrix;
pub mod outdated;
mod pipeline;
mod probe_compiler;
pub mod publish;
mod pull;
pub mod recipe_file;
pub mod render;
pub mod session;
pub mod setup;
mod shared_cache;
pub mod stored_recipe;
pub mod subject;
pub mod verification;
pub mod why;
pub mod work;
mod work_image;
