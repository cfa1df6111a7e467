//! Contains one module for each command, with its arguments, its printing and its JSON.
//!
//! The work itself is done in `workflow`, and no command module imports another.

pub mod bisect;
pub mod build;
pub mod cache;
pub mod capture;
pub mod check;
pub mod completions;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod images;
pub mod import;
pub mod init;
pub mod list;
pub mod lock;
pub mod man;
pub mod outdated;
pub mod publish;
pub mod render;
pub mod run;
pub mod schema;
pub mod shell;
pub mod task;
pub mod verify;
pub mod why;
