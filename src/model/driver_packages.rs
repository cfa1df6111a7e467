//! Recognises the apt packages that contain the NVIDIA driver.
//!
//! The driver belongs to the host. A second copy in an image clashes with the one that is mounted
//! into the container.

/// The lines of the Debian control file for an empty package. Ubuntu's and Debian's CUDA toolkit
/// packages depend on the driver's libraries, and the empty package satisfies that dependency.
pub const PLACEHOLDER_CONTROL: [&str; 6] = [
    "Package: cudabox-host-driver",
    "Version: 1",
    "Architecture: all",
    "Maintainer: cudabox",
    "Provides: libcuda.so.1 (= 9999), libnvidia-ml.so.1 (= 9999), libcuda1 (= 9999), \
     libnvidia-ml1 (= 9999)",
    "Description: stands in for the driver, which the host mounts",
];

/// Returns whether the apt package is part of the driver.
pub fn is_driver(name: &str) -> bool {
    const DRIVER_PREFIXES: [&str; 22] = [
        "cuda-drivers",
        "libcuda1",
        "libcudadebugger",
        "libnvidia-",
        "libnvcuvid",
        "libnvoptix",
        "libgles-nvidia",
        "libglx-nvidia",
        "libegl-nvidia",
        "nvidia-compute-utils",
        "nvidia-dkms",
        "nvidia-driver",
        "nvidia-fabricmanager",
        "nvidia-firmware",
        "nvidia-headless",
        "nvidia-kernel",
        "nvidia-modprobe",
        "nvidia-open",
        "nvidia-persistenced",
        "nvidia-utils",
        "nvidia-vulkan",
        "xserver-xorg-video-nvidia",
    ];
    // These packages start with one of the prefixes above, but are not part of the driver.
    const EXEMPT_PREFIXES: [&str; 6] = [
        "libnvidia-ml-dev",
        "libnvidia-container",
        "libnvidia-egl-",
        "nvidia-fabricmanager-dev",
        "nvidia-opencl-dev",
        "nvidia-openjdk",
    ];
    if EXEMPT_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
    {
        return false;
    }
    let is_tesla_or_legacy_driver =
        name.starts_with("nvidia-tesla") || name.starts_with("nvidia-legacy");
    is_tesla_or_legacy_driver
        || name == "nvidia-smi"
        || name.contains("modules-nvidia")
        || DRIVER_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

/// Returns whether the apt package is part of the driver or depends on it, as NVIDIA's `cuda`,
/// `cuda-X-Y` and `cuda-runtime-X-Y` do.
pub fn installs_driver(name: &str) -> bool {
    let is_version_suffix = |rest: &str| {
        rest.trim_start_matches("-runtime")
            .chars()
            .all(|c| c == '-' || c.is_ascii_digit())
    };
    is_driver(name) || name.strip_prefix("cuda").is_some_and(is_version_suffix)
}
