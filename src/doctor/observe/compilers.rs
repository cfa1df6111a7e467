//! Toolkits and the host compiler, from `nvcc -V`, `gcc --version`, CMake, collect_env and build logs.

use super::{Observed, ObservedToolkit, agreed};
use crate::model::pattern;
use crate::model::version::CudaVersion;

pub fn read(text: &str, observed: &mut Observed) {
    toolkits(text, observed);
    let gcc = pattern!(
        r"^[ \t]*GCC version *: \(.*?\) (\d+\.\d+\.\d+)",
        r"^[ \t]*(?:\S*-)?(?:gcc|g\+\+|cc|c\+\+)(?:-\d+)? \(.*?\) (\d+\.\d+\.\d+)",
        r"^gcc version (\d+\.\d+\.\d+)",
        r"The C(?:XX)? compiler identification is GNU (\d+\.\d+\.\d+)",
        r"(?i)^[ \t#*|-]*gcc(?:/compiler)?(?: version)?(?: \(if .*\))?<is>(?:gcc )?(\d+\.\d+(?:\.\d+)?)"
    );
    observed.gcc = agreed(gcc.values(text)).map(String::from);
}

fn toolkits(text: &str, observed: &mut Observed) {
    // Surest first. The numbers after nvcc's series are its build's, not the release's.
    let in_use =
        pattern!(r"The CUDA compiler identification is NVIDIA <version>", r"The detected CUDA version \(<version>\)");
    let nvcc = pattern!(
        r"Cuda compilation tools, release <version>",
        r"Build cuda_<version>\.r",
        r"CUDA runtime version *: <version>",
        r"(?i)\bnvcc(?: version| -V| --version)?(?:: *| +)(?:release )?(\d\d?\.\d)\b"
    );
    let called = pattern!(r"/cuda-(\d+\.\d)/bin/", r"CUDA[\\/]+v(\d+\.\d)");
    let found = pattern!(r#"Found CUDA(?:Toolkit)?: .*version "<version>"#);
    // `CUDA Version:`, spelt just so, is nvidia-smi's.
    let stated = pattern!(
        r"(?i)\bcuda[ -]toolkit(?: version)?<is>v?(\d\d?\.\d)\b",
        r"^[ \t#*|-]*(?:CUDA|Cuda|cuda)(?: version)?(?: *[:|] *| *\n\s*)v?(\d\d?\.\d)\b",
        r"^[ \t#*|-]*(?:Cuda|cuda) Version: *(\d\d?\.\d)\b"
    );
    let packaged = pattern!(r"^[ih]i +cuda-(?:nvcc|toolkit)-(\d+-\d) ", r"^[ih]i +nvidia-cuda-toolkit +(\d+\.\d)");
    for (source, has_nvcc) in
        [(in_use, true), (nvcc, true), (called, true), (found, true), (packaged, true), (stated, false)]
    {
        for version in source.values(text).filter_map(|it| CudaVersion::leading(&it.replace('-', "."))) {
            add(observed, version.series(), has_nvcc);
        }
    }
    // deviceQuery is linked with the runtime of the toolkit that built it.
    if observed.toolkits.is_empty() {
        let runtime =
            pattern!(r"/ Runtime Version +[\d.]+ / (\d+\.\d)", r"CUDA Runtime Version = (\d+\.\d)").value(text);
        runtime.and_then(CudaVersion::leading).into_iter().for_each(|version| add(observed, version, false));
    }
    for toolkit in &mut observed.toolkits {
        toolkit.home = Some(format!("/usr/local/cuda-{}", toolkit.version)).filter(|home| text.contains(home));
    }
}

fn add(observed: &mut Observed, version: CudaVersion, has_nvcc: bool) {
    /// More than have been released.
    const MOST: usize = 100;
    if observed.toolkits.len() < MOST && observed.toolkits.iter().all(|known| known.version != version) {
        observed.toolkits.push(ObservedToolkit { version, home: None, has_nvcc });
    }
}
