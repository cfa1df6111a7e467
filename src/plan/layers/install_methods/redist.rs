//! Installs a toolkit from NVIDIA's redistributable archives.
//!
//! Each release has a JSON manifest that lists one archive for each component. The profile says how
//! much of the toolkit is installed, from `runtime` to `full`. A series is a major.minor version,
//! such as 12.9. The home is the toolkit's root folder, such as `/usr/local/cuda-12.9`.

use super::ToolkitRequest;
use crate::model::facts::ToolkitRelease;
use crate::model::shell::shell;
use crate::plan::layers::{FILES_DIR, LayerFiles, LayerSpec, Redist, remove_static_libraries};
use crate::recipe::{Profile, Tool};

impl ToolkitRequest<'_> {
    pub(super) fn install_from_redist(&self, spec: &mut LayerSpec) {
        let home = &self.home;
        let (required, optional) = self.redist_components();
        let has_nsight = required
            .iter()
            .chain(&optional)
            .any(|name| name.starts_with("nsight"));

        let version = self.full_version();
        // These are fallbacks, in case the chosen release has no manifest.
        let earlier_patch_releases = ToolkitRelease::all()
            .iter()
            .rev()
            .map(|release| &release.cuda)
            .filter(|other| {
                other.series() == version.series()
                    && **other < version
                    && self.requested_version.matches(other)
            });
        let releases = [&version]
            .into_iter()
            .chain(earlier_patch_releases)
            .map(ToString::to_string)
            .collect();
        let platform = format!("linux-{}", self.stack.arch.nvidia_name());
        spec.files = Some(LayerFiles::Redist(Redist {
            product: "cuda",
            releases,
            platform,
            cuda_major: version.major(),
            required,
            optional,
        }));
        spec.add_apt_packages(["xz-utils"]);

        let commands = &mut spec.after_wheels;
        commands.extend(
            shell!(
                "redist.sh",
                unpack_components,
                home = home,
                files = FILES_DIR
            )
            .commands(),
        );
        if has_nsight {
            commands.extend(
                shell!("redist.sh", unpack_nsight, home = home, files = FILES_DIR).commands(),
            );
        }
        commands.push(shell!("redist.sh", link_lib64, home = home).text());
        if !self.profile.has_nvcc() {
            commands.push(shell!("redist.sh", remove_development_files, home = home).text());
        }
        commands.extend(remove_static_libraries(self.recipe, home));
    }

    /// Returns the manifest components that are required, and those that only some releases have.
    fn redist_components(&self) -> (Vec<&'static str>, Vec<&'static str>) {
        let mut required = vec!["cuda_cudart"];
        let mut optional = Vec::new();
        if self.profile.has_nvcc() {
            required.push("cuda_nvcc");
            optional.extend([
                "cccl",
                "cuda_cccl",
                "cuda_crt",
                "cuda_culibos",
                "cuda_cuobjdump",
                "cuda_cuxxfilt",
                "cuda_nvprune",
            ]);
            optional.extend(["libnvptxcompiler", "libnvvm"]);
        }
        if self.profile.has_libraries() || self.adds_cudnn_dependencies {
            required.extend(["cuda_nvrtc", "libcublas"]);
        }
        if self.profile.has_libraries() {
            required.extend(["libcufft", "libcurand", "libcusolver", "libcusparse"]);
            optional.extend([
                "cuda_opencl",
                "libcufile",
                "libnpp",
                "libnvfatbin",
                "libnvjitlink",
                "libnvjpeg",
            ]);
        }
        if matches!(self.profile, Profile::Devel | Profile::Full) {
            optional.extend([
                "cuda_cupti",
                "cuda_nvml_dev",
                "cuda_nvtx",
                "cuda_profiler_api",
            ]);
        }
        if self.profile == Profile::Full {
            optional.extend([
                "cuda_gdb",
                "cuda_nvdisasm",
                "cuda_nvprof",
                "cuda_sanitizer_api",
                "nsight_compute",
                "nsight_systems",
            ]);
        }
        if self.compat {
            required.push("cuda_compat");
        }
        required.extend(self.tools.iter().flat_map(|tool| match tool {
            Tool::Nsys => &["nsight_systems"][..],
            Tool::Ncu => &["nsight_compute"],
            Tool::CudaGdb | Tool::CudaGdbSrc => &["cuda_gdb", "cuda_nvdisasm"],
            Tool::ComputeSanitizer => &["cuda_sanitizer_api"],
            // `Samples` never occurs here, because the samples have their own layer.
            Tool::Nvprof | Tool::Samples => &["cuda_nvprof"],
        }));
        (required, optional)
    }
}
