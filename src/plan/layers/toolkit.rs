//! Describes the toolkit layers. Whatever its install method, a toolkit gets a home folder, a host
//! compiler and an entry in `update-alternatives`.
//!
//! An install method is the source of a toolkit, such as NVIDIA's apt repository or a runfile. The
//! stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. The
//! home folder is the toolkit's root, such as `/usr/local/cuda-12.9`. `cuda-switch` is a script
//! that selects one of several toolkits. A series is a major.minor version, such as 12.9.

use super::install_methods::ToolkitRequest;
use super::{Asset, Component, FILES_DIR, FileSource, LayerFiles, LayerSpec, Publisher};
use crate::check::{Stack, Toolkit};
use crate::model::shell::shell;
use crate::model::version::{CudaVersion, GccVersion};
use crate::recipe::{EnvValue, InstallMethod, Recipe, Tool};

const DEFAULT_HOME: &str = "/usr/local/cuda";
const SWITCH_PROFILE_SCRIPT: &str = "/etc/profile.d/cuda-switch.sh";

/// Returns the folder where a toolkit is installed.
pub fn home(toolkit: &Toolkit) -> String {
    if toolkit.from == InstallMethod::Base {
        DEFAULT_HOME.into()
    } else {
        format!("{DEFAULT_HOME}-{}", toolkit.version.series())
    }
}

/// Returns the layer of the toolkit at `position` in the recipe. The first is the default toolkit.
pub fn toolkit_layer(recipe: &Recipe, stack: &Stack, position: usize) -> LayerSpec {
    let toolkit = &stack.toolkits[position];
    let series = toolkit.version.series();
    let home = home(toolkit);
    let title = format!(
        "CUDA {series} ({}, from {})",
        recipe.cuda.profile, toolkit.from
    );
    let mut spec = LayerSpec {
        provides: Some(Component::Toolkit(position)),
        ..LayerSpec::new(format!("cuda-{series}"), title)
    };
    ToolkitRequest::new(recipe, stack, position).add_to_layer(&mut spec);

    // nvcc looks in its own folder first, so these links choose its host compiler.
    let linked_gcc = toolkit
        .gcc
        .as_ref()
        .filter(|gcc| **gcc != stack.os.gcc_default || stack.toolkits.len() > 1);
    if let Some(gcc) = linked_gcc {
        spec.after_wheels
            .extend(shell!("toolkit.sh", link_host_compiler, gcc = gcc, home = home).commands());
    }
    // The base image has already registered its toolkit and set its variables.
    if toolkit.from == InstallMethod::Base {
        return spec;
    }
    // The priority in `update-alternatives`, such as 129 for CUDA 12.9.
    let priority = series.major() * 10 + series.minor();
    let selected = self::home(stack.toolkit());
    let register_alternative = shell!(
        "toolkit.sh",
        register_toolkit,
        link = DEFAULT_HOME,
        home = home,
        priority = priority,
        selected = selected
    );
    spec.after_wheels.extend(register_alternative.commands());

    if position == 0 {
        spec.env = default_toolkit_variables(recipe, toolkit, linked_gcc);
    }
    spec
}

/// Returns the variables that point build tools at the default toolkit. `linked_gcc` is the host
/// compiler that is linked into its `bin` folder, if there is one.
fn default_toolkit_variables(
    recipe: &Recipe,
    toolkit: &Toolkit,
    linked_gcc: Option<&GccVersion>,
) -> Vec<(String, EnvValue)> {
    let mut variables = Vec::new();
    let mut add_variable = |name: &str, value| variables.push((name.to_owned(), value));
    add_variable("CUDA_HOME", EnvValue::text(DEFAULT_HOME));
    add_variable(
        "PATH",
        EnvValue::prepend_to_path(&format!("{DEFAULT_HOME}/bin")),
    );
    // Only a toolkit with nvcc has a host compiler.
    if toolkit.gcc.is_some() {
        add_variable(
            "LIBRARY_PATH",
            EnvValue::text(format!("{DEFAULT_HOME}/lib64/stubs")),
        );
    }
    if let Some(gcc) = linked_gcc {
        for (name, program) in [("CC", "gcc"), ("CXX", "g++"), ("CUDAHOSTCXX", "g++")] {
            add_variable(
                name,
                EnvValue::text(format!("{DEFAULT_HOME}/bin/{program}")),
            );
        }
        // The distro's nvcc is outside the home folder, so it ignores the links there.
        if toolkit.from == InstallMethod::Distro && recipe.gcc.is_some() {
            add_variable(
                "NVCC_PREPEND_FLAGS",
                EnvValue::text(format!("-ccbin g++-{gcc}")),
            );
        }
    }
    variables
}

/// Returns the layer that installs `cuda-switch`, if the image has several toolkits.
pub fn switch_layer(stack: &Stack) -> Option<LayerSpec> {
    let asset = |path: &str, content: &str, executable| Asset {
        path: path.into(),
        content: content.into(),
        executable,
    };
    (stack.toolkits.len() > 1).then(|| LayerSpec {
        assets: vec![
            asset(
                "/usr/local/bin/cuda-switch",
                include_str!("assets/cuda-switch"),
                true,
            ),
            asset(
                SWITCH_PROFILE_SCRIPT,
                include_str!("assets/cuda-switch.sh"),
                false,
            ),
        ],
        after_wheels: vec![
            shell!("toolkit.sh", load_in_bashrc, script = SWITCH_PROFILE_SCRIPT).text(),
        ],
        env: vec![("BASH_ENV".into(), EnvValue::text(SWITCH_PROFILE_SCRIPT))],
        ..LayerSpec::new("cuda-switch", "cuda-switch")
    })
}

/// Returns the layer of the CUDA samples, if the recipe asks for them. Since CUDA 11.6 the samples
/// are in a git repository, which has tags for only some releases. The newest tag that is not newer
/// than the toolkit is used.
pub fn samples_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    const SAMPLES_TAGS: [[u32; 2]; 12] = [
        [11, 0],
        [11, 6],
        [11, 8],
        [12, 0],
        [12, 1],
        [12, 2],
        [12, 3],
        [12, 4],
        [12, 5],
        [12, 8],
        [12, 9],
        [13, 0],
    ];
    let toolkit = stack.toolkit();
    if !recipe.cuda.tools.contains(&Tool::Samples) {
        return None;
    }
    let mut spec = LayerSpec::new("samples", "CUDA's samples");
    let folder = format!("{}/samples", home(toolkit));
    if toolkit.from == InstallMethod::Distro {
        spec.add_apt_packages(["nvidia-cuda-samples"]);
        spec.after_wheels
            .push(shell!("toolkit.sh", link_distro_samples, folder = folder).text());
    } else {
        let tag = SAMPLES_TAGS
            .iter()
            .map(|tag| CudaVersion::new(tag))
            .rfind(|tag| !toolkit.version.is_below(tag))?;
        spec.files = Some(LayerFiles::Single(FileSource::Published(
            Publisher::Samples,
            format!("v{tag}.tar.gz"),
        )));
        spec.after_wheels.extend(
            shell!(
                "toolkit.sh",
                unpack_samples,
                folder = folder,
                files = FILES_DIR
            )
            .commands(),
        );
    }
    Some(spec)
}
