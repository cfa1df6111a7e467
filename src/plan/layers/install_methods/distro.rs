//! Installs a toolkit from Debian's or Ubuntu's own packages.
//!
//! The profile says how much of the toolkit is installed, from `runtime` to `full`. The home is the
//! toolkit's root folder, such as `/usr/local/cuda-12.9`.

use super::ToolkitRequest;
use crate::model::shell::shell;
use crate::plan::layers::LayerSpec;
use crate::recipe::{Profile, Tool};

impl ToolkitRequest<'_> {
    pub(super) fn install_from_distro(&self, spec: &mut LayerSpec) {
        let home = &self.home;
        let packages = match (self.profile, self.toolkit.version.major()) {
            (Profile::Runtime, ..=11) => &[
                "libcublas11",
                "libcudart11.0",
                "libcufft10",
                "libcurand10",
                "libcusolver11",
                "libcusparse11",
                "libnvrtc11.2",
            ][..],
            (Profile::Runtime, _) => &[
                "libcublas12",
                "libcudart12",
                "libcufft11",
                "libcurand10",
                "libcusolver11",
                "libcusparse12",
                "libnvrtc12",
            ],
            _ => &["nvidia-cuda-toolkit"],
        };
        spec.add_apt_packages(packages.iter().copied());
        spec.add_apt_packages(self.tools.iter().map(|tool| match tool {
            Tool::Nsys => "nsight-systems",
            Tool::Ncu => "nsight-compute",
            Tool::CudaGdb | Tool::CudaGdbSrc => "nvidia-cuda-gdb",
            Tool::Nvprof => "nvidia-profiler",
            // `Samples` never occurs here, because the samples have their own layer.
            Tool::ComputeSanitizer | Tool::Samples => "nvidia-cuda-toolkit",
        }));

        spec.after_wheels
            .push(shell!("distro.sh", create_home, home = home).text());
        if self.profile.has_nvcc() {
            let machine = self.stack.arch.uname();
            spec.after_wheels.extend(
                shell!("distro.sh", link_compiler, home = home, machine = machine).commands(),
            );
        }
    }
}
