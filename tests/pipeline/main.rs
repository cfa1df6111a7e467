//! `lock`, `render` and `build`, against real Docker, real apt and uv, Debian's real archive, and
//! stand-ins for NVIDIA's and PyTorch's servers on loopback.
#![cfg(target_os = "linux")]

mod applications;
mod bases;
mod bisect;
mod building;
mod cudnn;
mod dockerignore;
mod engines;
mod examples;
mod exporting;
mod extensions;
mod faults;
mod layers;
mod leaks;
mod locking;
mod losses;
mod matrix;
mod nvidia;
mod project;
mod publishing;
mod python;
mod registry;
mod routes;
mod sdists;
mod server;
#[path = "../support/skip.rs"]
mod skip;
mod sources;
mod staleness;
mod steps;
mod surroundings;
mod undeclared;
mod uv_project;
