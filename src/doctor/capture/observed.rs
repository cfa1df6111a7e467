//! What a capture's sections state exactly, laid over what its tools' own output says.

use super::Capture;
use crate::doctor::observe::{self, Observed, ObservedToolkit, Os, PythonPackage};
use crate::model::facts::{Distro, Gpu, card};
use crate::model::version::{CudaVersion, CudnnVersion, GlibcVersion, Kind, PythonVersion, Version};

impl Capture<'_> {
    /// `text` is the whole message, which may show an error beside the capture.
    pub fn observed(&self, text: &str) -> Observed {
        let mut seen = observe::read(text);
        seen.os = self.os().or(seen.os);
        seen.arch = self.field("os", "arch:").and_then(|arch| arch.parse().ok()).or(seen.arch);
        seen.glibc = self.field("os", "glibc").and_then(GlibcVersion::leading).or(seen.glibc);
        seen.kernel = self.field("kernel", "Linux").map(String::from).or(seen.kernel);
        seen.wsl = self.field("kernel", "wsl:") == Some("yes");
        self.cards(&mut seen);
        if self.has("toolkits") {
            let toolkits = self.toolkits().into_iter().map(|toolkit| ObservedToolkit {
                has_nvcc: toolkit.holds.contains(&"nvcc"),
                version: toolkit.version,
                home: Some(toolkit.home.into()),
            });
            seen.toolkits = toolkits.collect();
        }
        // Red Hat's has a date and a release after the version.
        let gcc = self.lines("gcc").next().and_then(|line| line.split_once(") ")?.1.split(' ').next());
        seen.gcc = gcc.filter(|it| it.starts_with(char::is_numeric)).map(String::from).or(seen.gcc);
        seen.cudnn = self.system_library("libcudnn.so.").or(self.linked_cudnn()).or(seen.cudnn);
        seen.nccl = self.system_library("libnccl.so.").or(seen.nccl);
        for line in self.lines("debs") {
            if let [_, name, version, _] = line.split_whitespace().collect::<Vec<_>>()[..] {
                seen.debs.insert(name.into(), version.into());
            }
        }
        if self.has("environment") {
            let variables = self.lines("environment").filter_map(|line| line.split_once('='));
            seen.env = variables.map(|(name, value)| (name.into(), value.into())).collect();
        }
        seen.loader_folders = self.lines("ld.so.conf").map(String::from).collect();
        self.python(&mut seen);
        seen
    }

    fn os(&self) -> Option<Os> {
        if self.field("os", "ProductName:").is_some() {
            return Some(Os::Macos);
        }
        let (id, release) = (self.field("os", "ID=")?, self.field("os", "VERSION_ID=").unwrap_or_default());
        // Mint and Pop!_OS are the Ubuntu that they name.
        let known =
            Distro::find(&format!("{id} {release}")).or(self.field("os", "UBUNTU_CODENAME=").and_then(Distro::find));
        let release = if id == "ubuntu" { release } else { release.split('.').next().unwrap_or_default() };
        Some(match known {
            Some(distro) => Os::Known(distro),
            None if id == "windows" => Os::Windows,
            None => Os::OtherLinux(format!("{id} {release}").trim().into()),
        })
    }

    fn cards(&self, seen: &mut Observed) {
        let mut cards: Vec<Gpu> = Vec::new();
        for row in self.lines("gpus") {
            let cells: Vec<_> = row.split(',').map(str::trim).collect();
            let Some(Ok(driver)) = cells.get(1).map(|cell| cell.parse()) else { continue };
            seen.driver = Some(driver);
            let found = card(cells[0], cells.get(8).and_then(|cell| cell.parse().ok()));
            cards.extend(found.filter(|gpu| !cards.contains(gpu)));
        }
        if !cards.is_empty() {
            seen.gpus = cards;
        }
    }

    /// The version of the first copy that the loader finds, a wheel's aside.
    fn system_library<K: Kind>(&self, start: &str) -> Option<Version<K>> {
        let first =
            self.libraries().into_iter().find(|it| it.name.starts_with(start) && !it.real.contains("-packages/"));
        Version::leading(first?.real.rsplit_once(start)?.1)
    }

    /// The version of cuDNN's wheel, if links make it the system's too.
    fn linked_cudnn(&self) -> Option<CudnnVersion> {
        self.libraries().iter().find(|it| {
            it.name.starts_with("libcudnn.so.") && it.real.contains("-packages/") && !it.folder.contains("-packages/")
        })?;
        let (_, version, _) = self.python_packages().find(|(name, ..)| name.starts_with("nvidia-cudnn-cu"))?;
        CudnnVersion::leading(version)
    }

    fn python(&self, seen: &mut Observed) {
        seen.python = self.field("python", "Python ").and_then(PythonVersion::leading).or(seen.python.take());
        if self.has("python-packages") {
            seen.python_packages.clear();
        }
        for (name, version, _) in self.python_packages() {
            seen.python_packages.insert(name, PythonPackage { version: version.into(), conda_build: None });
        }
        for line in self.lines("conda-packages") {
            let [name, version, build] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            let name = if name == "pytorch" { "torch".into() } else { name.replace(['_', '.'], "-") };
            let package = PythonPackage { version: version.into(), conda_build: Some(build.into()) };
            // Where pip has installed another version over conda's, pip's is the one in use.
            if seen.python_packages.get(&name).is_none_or(|known| known.version.starts_with(version)) {
                seen.python_packages.insert(name, package);
            }
        }
        if let (Some(torch), Some(version)) =
            (seen.python_packages.get_mut("torch"), self.field("python", "PyTorch version:"))
        {
            torch.version = version.into();
            seen.torch_cuda = self.field("python", "CUDA used to build PyTorch:").and_then(CudaVersion::leading);
        }
    }
}
