//! Installs a toolkit from NVIDIA's `.run` installer.
//!
//! The profile says how much of the toolkit is installed, from `runtime` to `full`. The home is the
//! toolkit's root folder, such as `/usr/local/cuda-12.9`.

use super::ToolkitRequest;
use crate::model::facts::Arch;
use crate::model::shell::shell;
use crate::plan::layers::{FILES_DIR, LayerFiles, LayerSpec, remove_static_libraries};
use crate::recipe::{Profile, Tool};

impl ToolkitRequest<'_> {
    pub(super) fn install_from_runfile(&self, spec: &mut LayerSpec) {
        let home = &self.home;
        let platform = if self.stack.arch == Arch::Arm64 {
            // SBSA is NVIDIA's name for Arm servers.
            "linux_sbsa"
        } else {
            "linux"
        };
        spec.files = Some(LayerFiles::Single(self.installer(format!(
            "cuda_{}_{platform}.run",
            self.installer_versions('_')
        ))));
        // The installer is linked against libxml2.
        spec.add_apt_packages(["libxml2"]);
        spec.after_wheels
            .extend(shell!("runfile.sh", run_installer, home = home, files = FILES_DIR).commands());

        let unwanted: Vec<_> = self
            .unwanted_runfile_paths()
            .iter()
            .map(|path| format!("{home}/{path}"))
            .collect();
        if !unwanted.is_empty() {
            spec.after_wheels
                .push(format!("rm -rf\n{}", unwanted.join("\n")));
        }
        spec.after_wheels
            .extend(remove_static_libraries(self.recipe, home));
    }

    /// Returns the paths to remove after installing. The installer cannot select components in
    /// silent mode, so it installs all of them.
    fn unwanted_runfile_paths(&self) -> Vec<&'static str> {
        if self.profile == Profile::Full {
            return Vec::new();
        }
        let mut paths = vec![
            "bin/nvvp",
            "doc",
            "extras/demo_suite",
            "libnvvp",
            "nsightee_plugins",
        ];
        let tools: [(Tool, &[&str]); 6] = [
            (
                Tool::Nsys,
                &["bin/nsys*", "bin/nsight-sys", "nsight-systems-*"],
            ),
            (Tool::Ncu, &["bin/ncu*", "nsight-compute-*"]),
            (Tool::CudaGdb, &["bin/cuda-gdb*"]),
            (Tool::CudaGdbSrc, &["extras/cuda-gdb-*"]),
            (
                Tool::ComputeSanitizer,
                &["bin/compute-sanitizer", "compute-sanitizer"],
            ),
            (Tool::Nvprof, &["bin/nvprof"]),
        ];
        paths.extend(
            tools
                .iter()
                .filter(|(tool, _)| !self.tools.contains(tool))
                .flat_map(|(_, paths)| *paths),
        );
        match self.profile {
            Profile::Runtime => {
                paths.extend(["bin/nvcc*", "include/*", "lib64/*.a", "lib64/stubs", "nvvm"])
            }
            Profile::Compiler => {
                paths.extend([
                    "lib64/libcufft*",
                    "lib64/libcurand*",
                    "lib64/libcusolver*",
                    "lib64/libcusparse*",
                    "lib64/libnpp*",
                ]);
                if !self.adds_cudnn_dependencies {
                    paths.extend(["lib64/libcublas*", "include/cublas*"]);
                }
            }
            _ => {}
        }
        paths
    }
}
