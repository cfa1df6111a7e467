//! Imports the OpenGL support of a Dockerfile whose base image is `nvidia/cudagl`. That image is
//! `nvidia/cuda` plus libglvnd, which dispatches OpenGL and EGL calls to the host's driver.

use std::rc::Rc;

use super::stage::DockerfileStage;
use super::steps::ImportedStep;

const OPENGL_RUNTIME_PACKAGES: [&str; 7] = [
    "libglvnd0",
    "libgl1",
    "libglx0",
    "libegl1",
    "libgles2",
    "libx11-6",
    "libxext6",
];
const OPENGL_DEV_PACKAGES: [&str; 5] = [
    "pkg-config",
    "libglvnd-dev",
    "libgl1-mesa-dev",
    "libegl1-mesa-dev",
    "libgles2-mesa-dev",
];
const EGL_VENDOR_DIR: &str = "/usr/share/glvnd/egl_vendor.d";
const NVIDIA_EGL_CONFIG: &str =
    r#"{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}"#;

impl DockerfileStage {
    /// Installs libglvnd, and registers NVIDIA's EGL library with it.
    pub fn add_opengl(&mut self, with_headers: bool, line: usize) {
        let headers: &[_] = if with_headers {
            &OPENGL_DEV_PACKAGES
        } else {
            &[]
        };
        for package in OPENGL_RUNTIME_PACKAGES.iter().chain(headers) {
            self.packages.add_apt_package(package, line);
        }
        Rc::make_mut(&mut self.env).insert(
            "NVIDIA_DRIVER_CAPABILITIES".into(),
            "compute,graphics,utility".into(),
        );
        self.steps.push(ImportedStep::Generated(format!(
            "mkdir -p {EGL_VENDOR_DIR} && echo '{NVIDIA_EGL_CONFIG}' \
             > {EGL_VENDOR_DIR}/10_nvidia.json"
        )));
        self.draft.note_guess(format!(
            "line {line}: libglvnd, EGL and the `graphics` capability stand in for cudagl's \
             OpenGL, without its 32-bit libraries"
        ));
    }
}
