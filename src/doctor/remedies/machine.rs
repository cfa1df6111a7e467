//! Gives the fix for each cause on a machine, with the commands of that machine's OS. The commands
//! are only shown to the user, and are never run.
//!
//! A cause is the id of a kind of problem. A report is the text that is diagnosed: pasted output,
//! or a capture. A capture is the output of cudabox's script that describes a machine or an image.
//!
//! A series is a `major.minor` version, such as 12.9.

use super::fix_in_image;
use super::install::{
    install_apt_keyring, install_driver, install_fabric_manager, install_newer_toolkit,
    install_older_toolkit, install_supported_gcc, install_toolkit_for_new_glibc, install_torch,
    is_fedora, reinstall_driver, toolkit_series,
};
use crate::doctor::observe::ObservedSetup;
use crate::doctor::package_manager::PackageManager;
use crate::model::Cause;
use crate::model::Cause::*;
use crate::model::facts::ToolkitRelease;
use crate::model::version::leading_numbers;

/// Returns the fix for a cause that was found on a machine. Only version numbers are copied from
/// the report into the commands, so a report cannot inject a command.
pub fn fix_on_machine(cause: Cause, observed: &ObservedSetup) -> String {
    let package_manager = PackageManager::of(observed);
    let is_windows = package_manager == PackageManager::Windows;
    let cuda = toolkit_series(observed);
    let cuda_home = cuda.as_ref().map_or("/usr/local/cuda".into(), |cuda| {
        format!("/usr/local/cuda-{cuda}")
    });
    // CUDA 12 is assumed if neither torch nor a toolkit shows a version.
    let cuda_major = observed
        .torch_cuda
        .as_ref()
        .or(cuda.as_ref())
        .map_or(12, |cuda| cuda.major());
    match cause {
        DriverTooOld => install_driver(
            observed,
            "use a build for an older CUDA, or upgrade the driver",
        ),
        PtxNewerThanDriver => install_driver(
            observed,
            "compile for the GPU itself with `nvcc -arch=native`, or upgrade the driver",
        ),
        DriverTooNew => {
            "install the last driver branch that supports this GPU, which `cudabox list \
            gpus` names"
                .into()
        }
        DriverNotLoaded if is_windows || observed.wsl => {
            install_driver(observed, "install the driver")
        }
        DriverNotLoaded => format!(
            "build the module for the running kernel and load it; modprobe says why if it \
             cannot:\n  \
             {}\n  \
             sudo {} && sudo modprobe nvidia\n\
             {}",
            package_manager.install_headers(),
            if is_fedora(observed) {
                "akmods --force"
            } else {
                "dkms autoinstall"
            },
            install_driver(observed, "if there is no driver, install one")
        ),
        DriverLibraryMismatch => {
            format!(
                "the old module stays loaded after an upgrade:\n  \
                 sudo reboot\n\
                 if that does not help, {}",
                reinstall_driver(observed)
            )
        }
        MixedInstall => reinstall_driver(observed),
        FabricManagerMissing => install_fabric_manager(observed),
        UvmUnavailable => "reload the module, or reboot:\n  \
            sudo modprobe -r nvidia_uvm && sudo modprobe nvidia_uvm"
            .into(),
        GpuTooNewForFramework | GpuTooOldForFramework => {
            install_torch(observed, "install a build that has kernels for this GPU")
        }
        FrameworkCpuBuild
            if observed.python_packages.contains_key("jax")
                && !observed.python_packages.contains_key("torch") =>
        {
            "install its CUDA build:\n  pip install --upgrade 'jax[cuda12]'".into()
        }
        FrameworkCpuBuild | FrameworkConflict => install_torch(
            observed,
            "install a CUDA build, with its companion packages from the same index",
        ),
        NoKernelImage => {
            "compile it again for this GPU, with `nvcc -arch=native` or TORCH_CUDA_ARCH_LIST \
            set to what this prints:\n  \
            nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
                .into()
        }
        GpuTooNewForToolkit => install_newer_toolkit(observed),
        GpuTooOldForToolkit => install_older_toolkit(observed),
        FrameworkToolkitMismatch => match &observed.torch_cuda {
            Some(cuda) => package_manager.install_toolkit(
                &cuda.series().to_string(),
                "compile with the framework's own CUDA",
            ),
            None => "install the toolkit that this prints, and point CUDA_HOME at it:\n  \
                python -c 'import torch; print(torch.version.cuda)'"
                .into(),
        },
        GlibcTooNew => install_toolkit_for_new_glibc(observed),
        HostCompilerUnsupported if is_windows => {
            "install a newer toolkit, or choose an older MSVC toolset with `vcvars64.bat \
             -vcvars_ver=14.29`"
                .into()
        }
        HostCompilerUnsupported => install_supported_gcc(observed),
        MsvcMissing => "install Visual Studio's C++ tools, and build from its \"x64 Native Tools \
            Command Prompt\":\n  \
            winget install Microsoft.VisualStudio.2022.BuildTools --override \"--add \
            Microsoft.VisualStudio.Workload.VCTools --includeRecommended --passive\""
            .into(),
        NvccNotOnPath | WrongNvccOnPath | CudaHomeUnset if is_windows => {
            "point CUDA_PATH at the intended toolkit, then in PowerShell:\n  \
             $env:CUDA_HOME = $env:CUDA_PATH; $env:Path = \"$env:CUDA_PATH\\bin;$env:Path\""
                .into()
        }
        CudaHomeUnset if cuda.is_none() => {
            let version = observed
                .torch_cuda
                .as_ref()
                .unwrap_or(&ToolkitRelease::newest().cuda);
            package_manager.install_toolkit(
                &version.series().to_string(),
                "a framework's wheel has no nvcc, so install a toolkit if there is none",
            )
        }
        NvccNotOnPath | WrongNvccOnPath | CudaHomeUnset => {
            format!(
                "set the toolkit's path, and build without sudo, which resets PATH:\n  \
                 export CUDA_HOME={cuda_home} CUDACXX={cuda_home}/bin/nvcc PATH={cuda_home}/bin:$PATH"
            )
        }
        CudaLibraryMissing | CudnnMissing | CudnnVersionMismatch if is_windows => {
            "install the version that the message names, and add the folder of its DLLs to \
             Path"
                .into()
        }
        CudaLibraryMissing if tensorflow_has_cuda_extra(observed) => {
            "let pip install the libraries that it needs:\n  \
            pip install 'tensorflow[and-cuda]'"
                .into()
        }
        CudaLibraryMissing => {
            "install the CUDA whose major version is in the file's name, or a build of the \
            program for the CUDA that you have. If the file is there, tell the loader:\n  \
            echo /usr/local/cuda/lib64 | sudo tee /etc/ld.so.conf.d/cuda.conf && sudo \
            ldconfig"
                .into()
        }
        CudnnMissing | CudnnVersionMismatch => format!(
            "install the cuDNN that the message names, from NVIDIA's repository:\n  \
             {}  # or libcudnn8",
            package_manager.install(&format!("libcudnn9-cuda-{cuda_major}"))
        ),
        LibraryShadowed if is_windows => "take other copies of CUDA and cuDNN off Path".into(),
        LibraryShadowed => {
            "let the framework load its own libraries, in this shell and in the file that \
            sets the variable:\n  \
            unset LD_LIBRARY_PATH"
                .into()
        }
        StubLibraryLoaded => {
            "take the `stubs` folder off LD_LIBRARY_PATH, the program's rpath and \
            ld.so.conf, and remove links to it. This shows which libcuda is found:\n  \
            echo \"$LD_LIBRARY_PATH\"; ldconfig -p | grep libcuda"
                .into()
        }
        CompatLibraryMismatch => format!(
            "reboot if the driver was just upgraded. Otherwise remove cuda-compat, in the \
             image if it is a container:\n  \
             {}\n\
             {}",
            package_manager.remove("'cuda-compat-*'"),
            install_driver(observed, "or upgrade the host's driver")
        ),
        GpuHidden if is_windows => {
            "clear CUDA_VISIBLE_DEVICES, in this shell and wherever it is set:\n  \
            Remove-Item Env:CUDA_VISIBLE_DEVICES"
                .into()
        }
        GpuHidden => "clear CUDA_VISIBLE_DEVICES, in this shell and wherever it is set; GPUs are \
            numbered from 0:\n  \
            unset CUDA_VISIBLE_DEVICES"
            .into(),
        ContainerRuntimeMissing if is_windows => {
            "turn on Docker Desktop's WSL 2 engine, then:\n  wsl --update".into()
        }
        ContainerRuntimeMissing => format!(
            "install the NVIDIA Container Toolkit from NVIDIA's repository:\n  \
             {}\n  \
             sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart \
             docker",
            package_manager.install("nvidia-container-toolkit")
        ),
        ContainerWithoutGpu => {
            "request the GPU when you start the container; `docker build` never has one:\n  \
            docker run --gpus all IMAGE"
                .into()
        }
        AptKeyRotated => install_apt_keyring(observed),
        AptSourceConflict => {
            "delete the entry that has no `signed-by`, usually cuda.list, then run `sudo \
            apt-get update`. This lists them:\n  \
            grep -r nvidia /etc/apt/sources.list /etc/apt/sources.list.d"
                .into()
        }
        WindowsTensorflowUnsupported => {
            "use WSL 2, or TensorFlow 2.10 with CUDA 11.2 and cuDNN 8.1:\n  \
            wsl --install\n  \
            pip install 'tensorflow[and-cuda]'  # inside WSL"
                .into()
        }
        MacosUnsupported => {
            "choose the device `mps` or `cpu` in place of `cuda`, or run it on a machine \
            with an NVIDIA GPU"
                .into()
        }
        _ => fix_in_image(cause).into(),
    }
}

/// Returns whether TensorFlow is installed in a release whose `and-cuda` extra can be used.
fn tensorflow_has_cuda_extra(observed: &ObservedSetup) -> bool {
    observed
        .python_packages
        .get("tensorflow")
        .is_some_and(|package| leading_numbers(&package.version) >= vec![2, 15])
}
