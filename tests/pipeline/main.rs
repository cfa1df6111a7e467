//! Tests `lock`, `render`, `build`, `publish` and `export` against real Docker, apt and uv,
//! Debian's real archive, and stand-ins for NVIDIA's and PyTorch's servers on loopback.
#![cfg(target_os = "linux")]

mod applications;
mod apt_sources;
mod architectures;
mod audit;
mod bases;
mod bisect;
mod building;
mod certificates;
mod conda_channel;
mod conda_image;
mod conda_import;
mod conda_lock;
mod conda_setup;
mod cudnn;
mod data_loss;
#[path = "../support/deadline.rs"]
mod deadline;
mod docker_hosts;
mod dockerignore;
mod engines;
mod environment_errors;
mod examples;
mod exporting;
mod extensions;
mod faults;
mod install_methods;
mod layer_order;
mod layers;
mod leaks;
mod licences;
mod locking;
mod matrix;
mod nvidia;
mod outdated;
mod own_code;
mod prebuilt_wheels;
mod project;
mod published;
mod publishing;
mod python;
mod registry;
mod reproducing;
mod sdists;
mod server;
mod shared_cache;
#[path = "../support/skip.rs"]
mod skip;
mod staleness;
mod steps;
mod tasks;
mod undeclared_dependencies;
mod updates;
mod upkeep;
mod uv_project;
mod why;
