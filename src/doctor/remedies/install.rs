//! Builds the advice that installs a driver, a toolkit, a compiler or a framework on a machine.
//!
//! A framework is a library such as PyTorch, TensorFlow or JAX. A CUDA series is a major and minor
//! version, such as 12.9.

use crate::check::rules;
use crate::doctor::observe::{ObservedSetup, Os};
use crate::doctor::package_manager::PackageManager;
use crate::model::Target;
use crate::model::facts::{DistroFamily, Framework, KernelSupport, ToolkitRelease};
use crate::model::upstream::{NVIDIA_REPOSITORIES, TORCH_INDEX};
use crate::model::version::CudaVersion;

/// Returns advice that installs and starts the fabric manager that matches the driver.
pub(super) fn install_fabric_manager(observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let package = match &observed.driver {
        Some(driver) => format!("nvidia-fabricmanager-{}", driver.major()),
        None => "nvidia-fabricmanager".into(),
    };
    format!(
        "install the fabric manager of exactly the driver's version, and start it:\n  \
         {}\n  \
         sudo systemctl enable --now nvidia-fabricmanager",
        package_manager.install(&package)
    )
}

/// Returns advice that installs a toolkit which is new enough for every GPU.
pub(super) fn install_newer_toolkit(observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let installed_cuda = toolkit_series(observed);
    // `first_cuda` is the first toolkit that compiles for a GPU.
    let minimum_cuda = observed
        .gpus
        .iter()
        .filter_map(|gpu| gpu.first_cuda.clone())
        .max();
    let series = minimum_cuda.filter(|minimum_cuda| {
        installed_cuda
            .as_ref()
            .is_none_or(|cuda| cuda < minimum_cuda)
    });
    let series = series.unwrap_or_else(|| ToolkitRelease::newest().cuda.series());
    package_manager.install_toolkit(
        &series.to_string(),
        "install a toolkit that supports this architecture",
    )
}

/// Returns advice that installs the last toolkit which supports every GPU, if that is known.
pub(super) fn install_older_toolkit(observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let last_cuda = observed
        .gpus
        .iter()
        .filter_map(|gpu| gpu.last_cuda.clone())
        .min();
    let fix = "take that architecture out of the build's `-gencode` flags, \
        CMAKE_CUDA_ARCHITECTURES or TORCH_CUDA_ARCH_LIST";
    last_cuda.map_or(fix.into(), |last_cuda| {
        package_manager.install_toolkit(
            &last_cuda.to_string(),
            "install the last toolkit that supports this GPU",
        )
    })
}

/// Returns advice that installs the first toolkit which has no upper limit on glibc.
pub(super) fn install_toolkit_for_new_glibc(observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let first = ToolkitRelease::all()
        .iter()
        .find(|release| release.glibc_max.is_none());
    let series = first.unwrap_or(ToolkitRelease::newest()).cuda.series();
    package_manager.install_toolkit(
        &series.to_string(),
        "compile in a container of an older OS, or use a newer toolkit",
    )
}

/// Returns advice that installs the newest g++ which the toolkit accepts.
pub(super) fn install_supported_gcc(observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let cuda = toolkit_series(observed);
    match cuda
        .as_ref()
        .and_then(ToolkitRelease::of)
        .map(|release| &release.gcc_max)
    {
        Some(gcc) => format!(
            "give nvcc a compiler that it accepts:\n  \
             {}\n  \
             export NVCC_PREPEND_FLAGS='-ccbin g++-{gcc}' CUDAHOSTCXX=g++-{gcc}",
            package_manager.install(&if package_manager == PackageManager::Apt {
                format!("g++-{gcc}")
            } else {
                format!("gcc{gcc}")
            })
        ),
        None => "install the newest g++ that the message allows, and name it with `nvcc -ccbin`; \
            or use a newer toolkit"
            .into(),
    }
}

/// Returns advice that replaces an old apt source with NVIDIA's keyring package.
pub(super) fn install_apt_keyring(observed: &ObservedSetup) -> String {
    // The folder in NVIDIA's repositories, such as `ubuntu2404/x86_64`.
    let folder = match observed.os {
        Some(Os::Known(distro)) => distro.nvidia_folder(observed.arch.unwrap_or_default()),
        _ => "$(. /etc/os-release; echo $ID$VERSION_ID | tr -d .)/x86_64".into(),
    };
    format!(
        "replace the old entry with NVIDIA's keyring package:\n  \
         sudo rm -f /etc/apt/sources.list.d/cuda.list \
         /etc/apt/sources.list.d/nvidia-ml.list\n  \
         wget {NVIDIA_REPOSITORIES}/{folder}/cuda-keyring_1.1-1_all.deb\n  \
         sudo dpkg -i cuda-keyring_1.1-1_all.deb && sudo apt-get update"
    )
}

/// Returns the major and minor version of the toolkit in use.
pub(super) fn toolkit_series(observed: &ObservedSetup) -> Option<CudaVersion> {
    observed
        .toolkits
        .first()
        .map(|toolkit| toolkit.version.series())
}

pub(super) fn is_fedora(observed: &ObservedSetup) -> bool {
    observed
        .os
        .as_ref()
        .is_some_and(|os| os.id().starts_with("fedora"))
}

/// Returns advice that starts with `intro` and installs the NVIDIA driver on this OS.
pub fn install_driver(observed: &ObservedSetup, intro: &str) -> String {
    if observed.wsl {
        return format!("{intro} on Windows, never inside WSL, then:\n  wsl --shutdown");
    }
    let command = match &observed.os {
        Some(Os::Windows) => return format!("{intro}, from https://www.nvidia.com/drivers"),
        Some(Os::Known(distro)) if distro.family == DistroFamily::Debian => {
            PackageManager::Apt.install("nvidia-driver")
        }
        _ if is_fedora(observed) => {
            PackageManager::Dnf.install("akmod-nvidia xorg-x11-drv-nvidia-cuda")
        }
        _ if PackageManager::of(observed) == PackageManager::Apt => {
            "sudo ubuntu-drivers install".into()
        }
        _ if PackageManager::of(observed) == PackageManager::Pacman => {
            PackageManager::Pacman.install("nvidia-open-dkms")
        }
        _ => PackageManager::of(observed).install("cuda-drivers"),
    };
    format!("{intro}:\n  {command} && sudo reboot")
}

/// Returns advice that removes every installed driver and then installs one.
pub(super) fn reinstall_driver(observed: &ObservedSetup) -> String {
    let remove =
        PackageManager::of(observed).remove("'nvidia-driver*' 'nvidia-dkms*' 'libnvidia-compute*'");
    let intro = format!(
        "remove every driver:\n  \
         sudo nvidia-uninstall  # if one came from a runfile\n  \
         {remove}\n\
         and install one"
    );
    install_driver(observed, &intro)
}

/// Returns the path of the key with which this OS signs locally built kernel modules.
pub fn module_key(observed: &ObservedSetup) -> &'static str {
    match observed.os.as_ref().map(Os::id) {
        Some(id) if id.starts_with("fedora") => "/etc/pki/akmods/certs/public_key.der",
        Some(id) if !id.starts_with("ubuntu") => "/var/lib/dkms/mok.pub",
        _ => "/var/lib/shim-signed/mok/MOK.der",
    }
}

/// Returns advice that installs the newest torch build that suits the GPUs, the driver and Python.
pub(super) fn install_torch(observed: &ObservedSetup, intro: &str) -> String {
    // The machine and component names are empty, because only the rule's outcome is used and not
    // its message.
    let context = rules::MachineContext {
        arch: observed.arch.unwrap_or_default(),
        compat: false,
        machine: "",
    };
    let target = Target {
        gpu: None,
        driver: observed.driver.clone(),
    };
    let uses_only_tensorflow = !observed.python_packages.contains_key("torch")
        && observed.python_packages.contains_key("tensorflow");
    let build = Framework::Torch.builds().iter().rev().find(|build| {
        observed
            .gpus
            .iter()
            .all(|gpu| build.code.support(gpu.sm) == KernelSupport::Cubin)
            && rules::check_minimum_driver(context, &target, &"", &build.cuda).is_none()
            && observed.python.as_ref().is_none_or(|python| {
                (&build.python_min..=&build.python_max).contains(&&python.series())
            })
    });
    match build {
        Some(build) if !uses_only_tensorflow => format!(
            "{intro}; for torch:\n  \
             pip install --force-reinstall torch=={} torchvision --index-url {TORCH_INDEX}/{}",
            build.version, build.variant
        ),
        _ => format!(
            "{intro}: `cudabox list torch` and `cudabox list tensorflow` show what each needs"
        ),
    }
}
