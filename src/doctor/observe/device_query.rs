//! Reads the GPUs and the driver's CUDA version from old and new versions of NVIDIA's deviceQuery
//! sample.
//!
//! Each `read` function stores what it finds in an `ObservedSetup`, the description of a machine or
//! image.

use super::nvidia_smi::add_gpu;
use super::{ObservedSetup, unanimous_version};
use crate::model::pattern;

pub fn read(text: &str, observed: &mut ObservedSetup) {
    // Matches `Device 0: "Tesla T4"`, and the compute capability if one follows within four lines.
    // Old versions print its major and minor numbers on separate lines.
    let gpu_pattern = pattern!(
        r#"Device \d+: "(.+)"\n(?:.*\n){0,3}?.*Major/Minor version number: +(\d+\.\d)"#,
        r#"Device \d+: "(.+)"\n(?:.*\n){0,3}?.*Major revision number: +(\d+)\n.*Minor revision number: +(\d)"#,
        r#"Device \d+: "(.+)""#
    );
    for groups in gpu_pattern.groups(text) {
        add_gpu(observed, groups[0], groups[1..].join(".").parse().ok());
    }
    let count = pattern!(r"(?:Detected|Found) (\d+) CUDA Capable device").value(text);
    observed.gpu_count = observed
        .gpu_count
        .or(count.and_then(|count| count.parse().ok()));
    // Matches the first number of `CUDA Driver Version / Runtime Version  12.9 / 12.4`.
    let driver_cuda =
        pattern!(r"CUDA Driver Version(?: / Runtime Version +| = |: +)([1-9]\d?\.\d)\b");
    observed.driver_cuda = observed
        .driver_cuda
        .take()
        .or_else(|| unanimous_version(driver_cuda.values(text)));
}
