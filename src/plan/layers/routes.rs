//! The six ways that a toolkit comes. Each leaves it in `/usr/local/cuda-X.Y`, with `bin` and `lib64`.

use super::toolkit::home;
use super::{
    FILES, FileSource, Files, LayerSpec, Publisher, Redist, UNPACKED, Wheels, drop_static, link_libraries, requirement,
};
use crate::check::{Stack, Toolkit};
use crate::model::facts::{Arch, ToolkitRelease};
use crate::model::version::{CudaVersion, OfCuda, VersionReq};
use crate::recipe::{InstallMethod, Profile, Recipe, Tool};

/// What a recipe wants of one toolkit.
pub struct Wishes<'a> {
    recipe: &'a Recipe,
    stack: &'a Stack,
    toolkit: &'a Toolkit,
    wanted: &'a VersionReq<OfCuda>,
    home: String,
    profile: Profile,
    tools: Vec<Tool>,
    /// cuDNN loads cuBLAS and NVRTC, which `profile: compiler` lacks.
    for_cudnn: bool,
    compat: bool,
}

impl<'a> Wishes<'a> {
    pub fn new(recipe: &'a Recipe, stack: &'a Stack, position: usize) -> Self {
        let (toolkit, is_default, profile) = (&stack.toolkits[position], position == 0, recipe.cuda.profile);
        let mut tools = if is_default { recipe.cuda.tools.clone() } else { Vec::new() };
        tools.retain(|tool| *tool != Tool::Samples);
        Self {
            recipe,
            stack,
            toolkit,
            wanted: &recipe.cuda.toolkits[position].version,
            home: home(toolkit),
            profile,
            tools,
            for_cudnn: is_default && stack.cudnn.is_some() && !profile.has_libraries(),
            compat: is_default && recipe.cuda.compat,
        }
    }

    pub fn fill(&self, part: &mut LayerSpec) {
        match self.toolkit.from {
            InstallMethod::Nvidia => {
                part.uses_nvidia_repository = true;
                self.nvidia(part);
            }
            InstallMethod::LocalDeb => {
                part.files = Some(Files::Installer(self.installer(self.local_deb_name())));
                self.nvidia(part);
            }
            InstallMethod::Wheels => self.wheels(part),
            InstallMethod::Distro => self.distro(part),
            InstallMethod::Redist => self.redist(part),
            InstallMethod::Runfile => self.runfile(part),
            InstallMethod::Base => {}
        }
    }

    fn dashed(&self) -> String {
        self.toolkit.version.series().to_string().replace('.', "-")
    }

    fn nvidia(&self, part: &mut LayerSpec) {
        let mut names = match self.profile {
            Profile::Runtime => vec!["cuda-libraries"],
            Profile::Compiler => vec!["cuda-compiler", "cuda-cudart-dev"],
            Profile::Devel => vec![
                "cuda-compiler",
                "cuda-cupti-dev",
                "cuda-libraries",
                "cuda-libraries-dev",
                "cuda-nvml-dev",
                "cuda-nvtx",
            ],
            Profile::Full => vec!["cuda-toolkit"],
        };
        names.extend(["cuda-nvrtc", "libcublas"].iter().filter(|_| self.for_cudnn));
        names.extend(self.compat.then_some("cuda-compat"));
        names.extend(self.tools.iter().map(|tool| match tool {
            Tool::Nsys => "cuda-nsight-systems",
            Tool::Ncu => "cuda-nsight-compute",
            Tool::CudaGdb => "cuda-gdb",
            Tool::CudaGdbSrc => "cuda-gdb-src",
            Tool::ComputeSanitizer => "cuda-sanitizer",
            Tool::Nvprof | Tool::Samples => "cuda-nvprof",
        }));
        part.needs(names.iter().map(|name| format!("{name}-{}", self.dashed())));
    }

    fn installer(&self, name: String) -> FileSource {
        let published = || {
            FileSource::Published(Publisher::Nvidia, format!("cuda/{}/local_installers/{name}", self.full_version()))
        };
        self.toolkit.file.clone().map_or_else(published, FileSource::Own)
    }

    /// NVIDIA's paths have all three numbers.
    fn full_version(&self) -> CudaVersion {
        CudaVersion::new(&[self.toolkit.version.parts(), &[0, 0]].concat()[..3])
    }

    /// The release and, up to 13.3, the driver that came with it.
    fn installer_versions(&self, joint: char) -> String {
        let version = self.full_version();
        let driver = ToolkitRelease::of(&version).and_then(|release| release.linux_driver.as_ref());
        driver.map_or_else(|| version.to_string(), |driver| format!("{version}{joint}{driver}"))
    }

    fn local_deb_name(&self) -> String {
        let Stack { os, arch, .. } = self.stack;
        format!("cuda-repo-{}-{}-local_{}-1_{arch}.deb", os.nvidia_repo, self.dashed(), self.installer_versions('-'))
    }

    fn wheels(&self, part: &mut LayerSpec) {
        let (home, version) = (&self.home, &self.toolkit.version);
        let mut extras = vec!["cudart"];
        if self.profile.has_nvcc() {
            extras.extend(["cccl", "crt", "nvcc", "nvvm"]);
        }
        if self.profile.has_libraries() {
            extras.extend(["cublas", "cufft", "curand", "cusolver", "cusparse", "npp", "nvjpeg", "nvrtc"]);
            extras.extend((version.major() > 11).then_some("nvjitlink"));
        }
        if self.profile == Profile::Devel {
            extras.extend(["culibos", "cupti", "nvml", "nvtx", "profiler"]);
        }
        extras.extend(["cublas", "nvrtc"].iter().filter(|_| self.for_cudnn));
        extras.extend(self.tools.contains(&Tool::ComputeSanitizer).then_some("sanitizer"));
        extras.sort_unstable();
        let extras = if self.profile == Profile::Full { "all".into() } else { extras.join(",") };
        // An index may lack the newest update of the series.
        let asked =
            self.wanted.version().filter(|wanted| wanted.parts().len() > 2).cloned().unwrap_or(version.series());
        let requirements = vec![requirement(&format!("cuda-toolkit[{extras}]=={asked}.*"))];
        part.wheels = Some(Wheels { requirements, unpack: true, ..Wheels::default() });
        part.after.extend([
            format!("mkdir -p {home}"),
            format!(r#"for folder in {UNPACKED}/nvidia/*/; do cp -alf "$folder". {home} || exit; done"#),
            format!("ln -s lib {home}/lib64"),
            link_libraries(&format!("{home}/lib/")),
        ]);
        part.after.extend(drop_static(self.recipe, home));
    }

    fn distro(&self, part: &mut LayerSpec) {
        let home = &self.home;
        part.needs(
            match (self.profile, self.toolkit.version.major()) {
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
            }
            .iter()
            .copied(),
        );
        part.needs(self.tools.iter().map(|tool| match tool {
            Tool::Nsys => "nsight-systems",
            Tool::Ncu => "nsight-compute",
            Tool::CudaGdb | Tool::CudaGdbSrc => "nvidia-cuda-gdb",
            Tool::Nvprof => "nvidia-profiler",
            Tool::ComputeSanitizer | Tool::Samples => "nvidia-cuda-toolkit",
        }));
        // Its headers and libraries are in the system's own folders, so its home is little more than a way to nvcc.
        part.after.push(format!("mkdir -p {home}/bin {home}/include {home}/lib64"));
        if self.profile.has_nvcc() {
            part.after.extend([
                format!("ln -s /usr/bin/nvcc /usr/bin/ptxas {home}/bin"),
                format!("ln -s /usr/lib/cuda/nvvm {home}"),
                format!("ln -s /usr/lib/{}-linux-gnu/stubs {home}/lib64", self.stack.arch.machine()),
            ]);
        }
    }

    fn redist(&self, part: &mut LayerSpec) {
        let home = &self.home;
        let (mut required, mut optional) = (vec!["cuda_cudart"], Vec::new());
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
        if self.profile.has_libraries() || self.for_cudnn {
            required.extend(["cuda_nvrtc", "libcublas"]);
        }
        if self.profile.has_libraries() {
            required.extend(["libcufft", "libcurand", "libcusolver", "libcusparse"]);
            optional.extend(["cuda_opencl", "libcufile", "libnpp", "libnvfatbin", "libnvjitlink", "libnvjpeg"]);
        }
        if matches!(self.profile, Profile::Devel | Profile::Full) {
            optional.extend(["cuda_cupti", "cuda_nvml_dev", "cuda_nvtx", "cuda_profiler_api"]);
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
        required.extend(self.compat.then_some("cuda_compat"));
        required.extend(self.tools.iter().flat_map(|tool| match tool {
            Tool::Nsys => &["nsight_systems"][..],
            Tool::Ncu => &["nsight_compute"],
            Tool::CudaGdb | Tool::CudaGdbSrc => &["cuda_gdb", "cuda_nvdisasm"],
            Tool::ComputeSanitizer => &["cuda_sanitizer_api"],
            Tool::Nvprof | Tool::Samples => &["cuda_nvprof"],
        }));
        let has_nsight = required.iter().chain(&optional).any(|name| name.starts_with("nsight"));

        let version = self.full_version();
        let earlier = ToolkitRelease::all().iter().rev().map(|row| &row.cuda);
        let earlier = earlier.filter(|it| it.series() == version.series() && **it < version && self.wanted.admits(it));
        let releases = [&version].into_iter().chain(earlier).map(ToString::to_string).collect();
        let platform = format!("linux-{}", self.stack.arch.nvidia());
        part.files = Some(Files::Redist(Redist {
            product: "cuda",
            releases,
            platform,
            cuda_major: version.major(),
            required,
            optional,
        }));
        part.needs(["xz-utils"]);
        let unpack = r#"tar -xf "$archive" --no-same-owner"#;
        part.after.push(format!("mkdir -p {home}/bin"));
        part.after
            .push(format!("for archive in {FILES}/[cl]*; do {unpack} --strip-components=1 -C {home} || exit; done"));
        if has_nsight {
            part.after.extend([
                format!("for archive in {FILES}/nsight*; do {unpack} -C {home} || exit; done"),
                format!(
                    r"find {home}/nsight* ! -path '*/target/*' \( -name ncu -o -path '*/bin/nsys' \) -exec ln -sf {{}} {home}/bin \;"
                ),
            ]);
        }
        part.after.push(format!("ln -s lib {home}/lib64"));
        part.after.extend(
            (!self.profile.has_nvcc()).then(|| format!("rm -rf {home}/include {home}/lib/stubs {home}/lib/*.a")),
        );
        part.after.extend(drop_static(self.recipe, home));
    }

    fn runfile(&self, part: &mut LayerSpec) {
        let home = &self.home;
        let platform = if self.stack.arch == Arch::Arm64 { "linux_sbsa" } else { "linux" };
        part.files = Some(Files::One(self.installer(format!("cuda_{}_{platform}.run", self.installer_versions('_')))));
        // The installer is linked against it.
        part.needs(["libxml2"]);
        part.after.extend([
            // `--override` skips its test of the default gcc, which is not the one that nvcc will use.
            format!("sh {FILES}/* --silent --toolkit --toolkitpath={home} --no-man-page --override"),
            "rm -f /usr/local/cuda /var/log/cuda-installer.log".into(),
        ]);
        let unwanted: Vec<_> = self.unwanted_in_runfile().iter().map(|path| format!("{home}/{path}")).collect();
        part.after.extend((!unwanted.is_empty()).then(|| format!("rm -rf\n{}", unwanted.join("\n"))));
        part.after.extend(drop_static(self.recipe, home));
    }

    /// The installer has no silent way to choose components, so it installs all and the rest are removed.
    fn unwanted_in_runfile(&self) -> Vec<&'static str> {
        if self.profile == Profile::Full {
            return Vec::new();
        }
        let mut paths = vec!["bin/nvvp", "doc", "extras/demo_suite", "libnvvp", "nsightee_plugins"];
        let tools: [(Tool, &[&str]); 6] = [
            (Tool::Nsys, &["bin/nsys*", "bin/nsight-sys", "nsight-systems-*"]),
            (Tool::Ncu, &["bin/ncu*", "nsight-compute-*"]),
            (Tool::CudaGdb, &["bin/cuda-gdb*"]),
            (Tool::CudaGdbSrc, &["extras/cuda-gdb-*"]),
            (Tool::ComputeSanitizer, &["bin/compute-sanitizer", "compute-sanitizer"]),
            (Tool::Nvprof, &["bin/nvprof"]),
        ];
        paths.extend(tools.iter().filter(|(tool, _)| !self.tools.contains(tool)).flat_map(|(_, paths)| *paths));
        match self.profile {
            Profile::Runtime => paths.extend(["bin/nvcc*", "include/*", "lib64/*.a", "lib64/stubs", "nvvm"]),
            Profile::Compiler => {
                paths.extend([
                    "lib64/libcufft*",
                    "lib64/libcurand*",
                    "lib64/libcusolver*",
                    "lib64/libcusparse*",
                    "lib64/libnpp*",
                ]);
                paths.extend(["lib64/libcublas*", "include/cublas*"].iter().filter(|_| !self.for_cudnn));
            }
            _ => {}
        }
        paths
    }
}
