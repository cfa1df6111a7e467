//! What to do about each cause: on a machine, with its OS's commands, and in an image, through its recipe.

use super::manager::Manager;
use super::observe::{Observed, Os};
use crate::check::rules;
use crate::model::Cause;
use crate::model::Cause::*;
use crate::model::facts::{Family, Framework, Support, ToolkitRelease};
use crate::model::upstream::{NVIDIA_REPOSITORIES, TORCH_INDEX};

pub fn fix_in_image(cause: Cause) -> &'static str {
    match cause {
        StubLibraryLoaded => {
            "take the toolkit's stub of libcuda off LD_LIBRARY_PATH and ld.so.conf: it is only for linking"
        }
        CompatLibraryMismatch => {
            "take the `compat` folder off LD_LIBRARY_PATH and ld.so.conf: it does not suit this card or driver"
        }
        DriverLibraryMismatch => "reboot if the driver was upgraded, and remove any driver package from the image",
        DriverNotLoaded => "the driver did not reach the container: `cudabox doctor` examines this machine",
        FabricManagerMissing => "start nvidia-fabricmanager on this machine",
        GpuHidden => {
            "the driver sees no GPU although one is attached: look for CUDA_VISIBLE_DEVICES in the image's variables"
        }
        DriverTooOld => "upgrade the driver, or name it under the recipe's `targets`, with `cuda: auto`",
        PtxNewerThanDriver => "compile for this card's own architecture, or upgrade the driver",
        NoKernelImage => {
            "the code was compiled for another card: look at NVCC_APPEND_FLAGS, and at `archs` and `targets`"
        }
        GpuTooNewForFramework | GpuTooOldForFramework => {
            "name this card under the recipe's `targets`, and a build that has kernels for it is chosen"
        }
        UvmUnavailable => "load or reload the nvidia_uvm module, and check that /dev/nvidia-uvm exists",
        FrameworkCpuBuild => "install its CUDA build, as the recipe's `frameworks` does",
        FrameworkToolkitMismatch => "set `cuda` to the version that the framework was built with",
        LibraryShadowed => {
            "take that folder off LD_LIBRARY_PATH: libraries in /etc/ld.so.conf.d give way to a wheel's own"
        }
        CudnnVersionMismatch => "set `cudnn` to a release no older than the one that the framework was built with",
        HostCompilerUnsupported => "choose a compiler that this nvcc accepts, as `gcc: auto` does",
        GlibcTooNew => "use a newer CUDA or an older `os`: `cudabox check` names a pair that fits",
        ToolUnavailable => {
            "nsys cannot start its QdstrmImporter: install all of Nsight Systems, and what `ldd` says that it lacks"
        }
        GpuTooNewForToolkit => {
            "this nvcc does not know that architecture: choose another `cuda`, or look at NVCC_APPEND_FLAGS"
        }
        CudaHomeUnset | NvccNotOnPath => "choose a `profile` that has nvcc, and look for an `env` entry that hides it",
        CudnnMissing => "install that cuDNN, and put its folder in /etc/ld.so.conf.d",
        CudaLibraryMissing => "install that library for this CUDA major, and put its folder in /etc/ld.so.conf.d",
        _ => "`--verbose` shows all that it printed, and `cudabox shell` opens the image",
    }
}

/// Only versions, which are numbers, go from the report into these commands.
pub fn fix_on_machine(cause: Cause, seen: &Observed) -> String {
    let manager = Manager::of(seen);
    let windows = manager == Manager::Windows;
    let cuda = seen.toolkits.first().map(|toolkit| toolkit.version.series());
    let home = cuda.as_ref().map_or("/usr/local/cuda".into(), |cuda| format!("/usr/local/cuda-{cuda}"));
    let major = seen.torch_cuda.as_ref().or(cuda.as_ref()).map_or(12, |cuda| cuda.major());
    match cause {
        DriverTooOld => install_driver(seen, "use a build for an older CUDA, or upgrade the driver"),
        PtxNewerThanDriver => install_driver(seen, "compile for the card itself with `nvcc -arch=native`, or upgrade the driver"),
        DriverTooNew => "install the last driver branch that has this card, which `cudabox list gpus` names".into(),
        DriverNotLoaded if windows || seen.wsl => install_driver(seen, "install the driver"),
        DriverNotLoaded => format!(
            "build the module for the running kernel and load it; modprobe says why if it cannot:\n  {}\n  sudo {} && sudo modprobe nvidia\n{}",
            manager.install_headers(),
            if seen.os.as_ref().is_some_and(|os| os.id().starts_with("fedora")) { "akmods --force" } else { "dkms autoinstall" },
            install_driver(seen, "if there is no driver, install one")
        ),
        DriverLibraryMismatch => {
            format!("the old module stays loaded after an upgrade:\n  sudo reboot\nif that does not help, {}", purge(seen))
        }
        MixedInstall => purge(seen),
        FabricManagerMissing => format!(
            "install the fabric manager of exactly the driver's version, and start it:\n  {}\n  sudo systemctl enable --now nvidia-fabricmanager",
            manager.install(&seen.driver.as_ref().map_or("nvidia-fabricmanager".into(), |it| format!("nvidia-fabricmanager-{}", it.major())))
        ),
        UvmUnavailable => "reload the module, or reboot:\n  sudo modprobe -r nvidia_uvm && sudo modprobe nvidia_uvm".into(),
        GpuTooNewForFramework | GpuTooOldForFramework => install_torch(seen, "install a build that has kernels for this card"),
        FrameworkCpuBuild if seen.python_packages.contains_key("jax") && !seen.python_packages.contains_key("torch") => {
            "install its CUDA build:\n  pip install --upgrade 'jax[cuda12]'".into()
        }
        FrameworkCpuBuild | FrameworkConflict => install_torch(seen, "install a CUDA build, with its companions from the same index"),
        NoKernelImage => "compile it again for this card, with `nvcc -arch=native` or TORCH_CUDA_ARCH_LIST set to what this prints:\n  nvidia-smi --query-gpu=compute_cap --format=csv,noheader".into(),
        GpuTooNewForToolkit => {
            let first = seen.gpus.iter().filter_map(|gpu| gpu.first_cuda.clone()).max();
            let wanted = first.filter(|first| cuda.as_ref().is_none_or(|cuda| cuda < first));
            let wanted = wanted.unwrap_or_else(|| ToolkitRelease::newest().cuda.series());
            manager.install_toolkit(&wanted.to_string(), "install a toolkit that knows it")
        }
        GpuTooOldForToolkit => {
            let last = seen.gpus.iter().filter_map(|gpu| gpu.last_cuda.clone()).min();
            let fix = "take that architecture out of the build's `-gencode` flags, CMAKE_CUDA_ARCHITECTURES or TORCH_CUDA_ARCH_LIST";
            last.map_or(fix.into(), |last| manager.install_toolkit(&last.to_string(), "install the last toolkit that has this card"))
        }
        FrameworkToolkitMismatch => match &seen.torch_cuda {
            Some(cuda) => manager.install_toolkit(&cuda.series().to_string(), "compile with the framework's own CUDA"),
            None => "install the toolkit that this prints, and point CUDA_HOME at it:\n  python -c 'import torch; print(torch.version.cuda)'".into(),
        },
        GlibcTooNew => {
            let first = ToolkitRelease::all().iter().find(|release| release.glibc_max.is_none());
            manager.install_toolkit(&first.unwrap_or(ToolkitRelease::newest()).cuda.series().to_string(), "compile in a container of an older OS, or use a newer toolkit")
        }
        HostCompilerUnsupported if windows => "install a newer toolkit, or choose an older MSVC toolset with `vcvars64.bat -vcvars_ver=14.29`".into(),
        HostCompilerUnsupported => match cuda.as_ref().and_then(ToolkitRelease::of).map(|release| &release.gcc_max) {
            Some(gcc) => format!(
                "give nvcc a compiler that it accepts:\n  {}\n  export NVCC_PREPEND_FLAGS='-ccbin g++-{gcc}' CUDAHOSTCXX=g++-{gcc}",
                manager.install(&if manager == Manager::Apt { format!("g++-{gcc}") } else { format!("gcc{gcc}") })
            ),
            None => "install the newest g++ that the message allows, and name it with `nvcc -ccbin`; or use a newer toolkit".into(),
        },
        MsvcMissing => "install Visual Studio's C++ tools, and build from its \"x64 Native Tools Command Prompt\":\n  winget install Microsoft.VisualStudio.2022.BuildTools --override \"--add Microsoft.VisualStudio.Workload.VCTools --includeRecommended --passive\"".into(),
        NvccNotOnPath | WrongNvccOnPath | CudaHomeUnset if windows => {
            "point CUDA_PATH at the toolkit that you mean, then in PowerShell:\n  $env:CUDA_HOME = $env:CUDA_PATH; $env:Path = \"$env:CUDA_PATH\\bin;$env:Path\"".into()
        }
        CudaHomeUnset if cuda.is_none() => manager.install_toolkit(
            &seen.torch_cuda.clone().unwrap_or_else(|| ToolkitRelease::newest().cuda.clone()).series().to_string(),
            "a framework's wheel has no nvcc, so install a toolkit if there is none",
        ),
        NvccNotOnPath | WrongNvccOnPath | CudaHomeUnset => {
            format!("name the toolkit, and build without sudo, which resets PATH:\n  export CUDA_HOME={home} CUDACXX={home}/bin/nvcc PATH={home}/bin:$PATH")
        }
        CudaLibraryMissing | CudnnMissing | CudnnVersionMismatch if windows => {
            "install the version that the message names, and add the folder of its DLLs to Path".into()
        }
        CudaLibraryMissing if seen.python_packages.get("tensorflow").is_some_and(|it| crate::model::version::leading_numbers(&it.version) >= vec![2, 15]) => {
            "let pip install the libraries that it needs:\n  pip install 'tensorflow[and-cuda]'".into()
        }
        CudaLibraryMissing => "install the CUDA whose major is in the file's name, or a build of the program for the CUDA that you have. If the file is there, tell the loader:\n  echo /usr/local/cuda/lib64 | sudo tee /etc/ld.so.conf.d/cuda.conf && sudo ldconfig".into(),
        CudnnMissing | CudnnVersionMismatch => format!(
            "install the cuDNN that the message names, from NVIDIA's repository:\n  {}  # or libcudnn8",
            manager.install(&format!("libcudnn9-cuda-{major}"))
        ),
        LibraryShadowed if windows => "take other copies of CUDA and cuDNN off Path".into(),
        LibraryShadowed => "let the framework load its own libraries, here and in the file that sets the variable:\n  unset LD_LIBRARY_PATH".into(),
        StubLibraryLoaded => "take the `stubs` folder off LD_LIBRARY_PATH, the program's rpath and ld.so.conf, and remove links to it. This shows which is found:\n  echo \"$LD_LIBRARY_PATH\"; ldconfig -p | grep libcuda".into(),
        CompatLibraryMismatch => format!(
            "reboot if the driver was just upgraded. Else remove cuda-compat, in the image if it is a container:\n  {}\n{}",
            manager.remove("'cuda-compat-*'"),
            install_driver(seen, "or upgrade the host's driver")
        ),
        GpuHidden if windows => "clear the variable, here and where it is set:\n  Remove-Item Env:CUDA_VISIBLE_DEVICES".into(),
        GpuHidden => "clear the variable, here and where it is set; cards are numbered from 0:\n  unset CUDA_VISIBLE_DEVICES".into(),
        ContainerRuntimeMissing if windows => "turn on Docker Desktop's WSL 2 engine, then:\n  wsl --update".into(),
        ContainerRuntimeMissing => format!(
            "install it from NVIDIA's repository:\n  {}\n  sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker",
            manager.install("nvidia-container-toolkit")
        ),
        ContainerWithoutGpu => "ask for the GPU when it starts; `docker build` never has one:\n  docker run --gpus all IMAGE".into(),
        AptKeyRotated => {
            let folder = match seen.os {
                Some(Os::Known(distro)) => distro.nvidia_folder(seen.arch.unwrap_or_default()),
                _ => "$(. /etc/os-release; echo $ID$VERSION_ID | tr -d .)/x86_64".into(),
            };
            format!("replace the old entry with NVIDIA's keyring package:\n  sudo rm -f /etc/apt/sources.list.d/cuda.list /etc/apt/sources.list.d/nvidia-ml.list\n  wget {NVIDIA_REPOSITORIES}/{folder}/cuda-keyring_1.1-1_all.deb\n  sudo dpkg -i cuda-keyring_1.1-1_all.deb && sudo apt-get update")
        }
        AptSourceConflict => "delete the entry that has no `signed-by`, usually cuda.list, then run `sudo apt-get update`. This lists them:\n  grep -r nvidia /etc/apt/sources.list /etc/apt/sources.list.d".into(),
        WindowsTensorflowUnsupported => "use WSL 2, or TensorFlow 2.10 with CUDA 11.2 and cuDNN 8.1:\n  wsl --install\n  pip install 'tensorflow[and-cuda]'  # inside WSL".into(),
        MacosUnsupported => "choose the device `mps` or `cpu` in place of `cuda`, or run it on a machine with an NVIDIA card".into(),
        _ => fix_in_image(cause).into(),
    }
}

pub fn install_driver(seen: &Observed, lead: &str) -> String {
    let command = match &seen.os {
        _ if seen.wsl => return format!("{lead} on Windows, never inside WSL, then:\n  wsl --shutdown"),
        Some(Os::Windows) => return format!("{lead}, from https://www.nvidia.com/drivers"),
        Some(Os::Known(distro)) if distro.family == Family::Debian => Manager::Apt.install("nvidia-driver"),
        Some(os) if os.id().starts_with("fedora") => Manager::Dnf.install("akmod-nvidia xorg-x11-drv-nvidia-cuda"),
        _ if Manager::of(seen) == Manager::Apt => "sudo ubuntu-drivers install".into(),
        _ if Manager::of(seen) == Manager::Pacman => Manager::Pacman.install("nvidia-open-dkms"),
        _ => Manager::of(seen).install("cuda-drivers"),
    };
    format!("{lead}:\n  {command} && sudo reboot")
}

fn purge(seen: &Observed) -> String {
    let remove = Manager::of(seen).remove("'nvidia-driver*' 'nvidia-dkms*' 'libnvidia-compute*'");
    let lead = format!(
        "remove every driver:\n  sudo nvidia-uninstall  # if one came from a runfile\n  {remove}\nand install one"
    );
    install_driver(seen, &lead)
}

pub fn module_key(seen: &Observed) -> &'static str {
    match seen.os.as_ref().map(Os::id) {
        Some(id) if id.starts_with("fedora") => "/etc/pki/akmods/certs/public_key.der",
        Some(id) if !id.starts_with("ubuntu") => "/var/lib/dkms/mok.pub",
        _ => "/var/lib/shim-signed/mok/MOK.der",
    }
}

/// Names the newest build that the cards, the driver and Python can all run.
fn install_torch(seen: &Observed, lead: &str) -> String {
    let setting = rules::Setting { arch: seen.arch.unwrap_or_default(), compat: false, machine: "" };
    let target = crate::model::Target { gpu: None, driver: seen.driver.clone() };
    let is_other = !seen.python_packages.contains_key("torch") && seen.python_packages.contains_key("tensorflow");
    let build = Framework::Torch.builds().iter().rev().filter(|_| !is_other).find(|build| {
        seen.gpus.iter().all(|gpu| build.code.support(gpu.sm) == Support::Cubin)
            && rules::floor(setting, &target, &"", &build.cuda).is_none()
            && seen.python.as_ref().is_none_or(|it| (&build.python_min..=&build.python_max).contains(&&it.series()))
    });
    match build {
        Some(build) => format!(
            "{lead}; for torch:\n  pip install --force-reinstall torch=={} torchvision --index-url {TORCH_INDEX}/{}",
            build.version, build.variant
        ),
        None => format!("{lead}: `cudabox list torch` and `cudabox list tensorflow` show what each needs"),
    }
}
