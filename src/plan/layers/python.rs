//! Describes the layer that installs Python and creates the virtual environment.
//!
//! A standalone build is a prebuilt Python that does not come from the distribution. The stack is
//! the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. The profile
//! says how much of the toolkit is installed, from `runtime` to `full`.

use super::{Asset, FILES_DIR, LayerFiles, LayerSpec, WheelRequirements, requirement};
use crate::check::Stack;
use crate::model::facts::JitCompiler;
use crate::model::shell::shell;
use crate::model::version::PythonVersion;
use crate::recipe::{EnvValue, Recipe};

/// The path of the image's only Python environment.
pub const VENV_DIR: &str = "/opt/venv";
/// The name of the layer that holds the frameworks and the recipe's `pip` packages.
pub const VENV_LAYER: &str = "pip";
/// The name of the layer that holds the wheels that a build compiles. Locks do not list it.
pub const EXTENSIONS_LAYER: &str = "extensions";
/// The name of the layer with the dependency groups for `run`. Locks do not list it.
pub const GROUPS_LAYER: &str = "groups";
/// The name of the layer with the packages in local folders. Locks do not list it.
pub const LOCAL_LAYER: &str = "local";
/// The script that makes the base image's Python usable as the image's environment.
const ADOPT_SCRIPT: &str = "/tmp/adopt.py";
/// The script that adapts a standalone build to the folder where it is installed.
const RELOCATE_SCRIPT: &str = "/tmp/relocate.py";

/// Returns the layer that provides the base image's Python, a standalone build or the distro's.
pub fn interpreter_layer(recipe: &Recipe, stack: &Stack) -> LayerSpec {
    let standalone = stack
        .python
        .as_ref()
        .filter(|python| python.standalone)
        .map(|python| &python.version);
    let mut spec = LayerSpec::new(
        "python",
        format!("Python {}", standalone.unwrap_or(&stack.os.python_default)),
    );
    if recipe.python_from_base {
        spec.title = "The base's Python".into();
        spec.assets.push(Asset {
            path: ADOPT_SCRIPT.into(),
            content: include_str!("adopt.py").into(),
            executable: false,
        });
        spec.after_debs.extend(
            shell!(
                "python.sh",
                adopt_base_python,
                venv = VENV_DIR,
                script = ADOPT_SCRIPT
            )
            .commands(),
        );
    } else if let Some(version) = standalone {
        spec.files = Some(LayerFiles::Python(version.clone()));
        let content = include_str!("relocate.py").into();
        spec.assets.push(Asset {
            path: RELOCATE_SCRIPT.into(),
            content,
            executable: false,
        });
        let install = shell!(
            "python.sh",
            install_standalone_python,
            files = FILES_DIR,
            script = RELOCATE_SCRIPT,
            venv = VENV_DIR
        );
        spec.after_debs.extend(install.commands());
    } else {
        spec.add_apt_packages(["python3-venv"]);
        if stack.python.is_some() && recipe.cuda.profile.has_nvcc() {
            spec.add_apt_packages(["python3-dev"]);
        }
        spec.after_debs.push(create_venv_command());
        // The pip of Python 3.8 and older does not recognise the platform tags of current wheels.
        if stack.os.python_default < PythonVersion::new(&[3, 9]) {
            spec.wheels = Some(WheelRequirements {
                requirements: vec![requirement("pip>=24")],
                ..WheelRequirements::default()
            });
        }
    }
    spec.env.extend([
        ("VIRTUAL_ENV".into(), EnvValue::text(VENV_DIR)),
        (
            "PATH".into(),
            EnvValue::prepend_to_path(&format!("{VENV_DIR}/bin")),
        ),
    ]);
    spec
}

/// Returns the command that creates the environment with the distribution's Python.
pub fn create_venv_command() -> String {
    shell!("python.sh", create_venv, venv = VENV_DIR).text()
}

/// Returns the layer with what Triton needs at run time, unless the profile has that already.
/// Triton compiles a Python module in C to launch each kernel, and `torch.compile` generates C++.
pub fn triton_layer(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    if !stack.jit.contains(&JitCompiler::Triton) || recipe.cuda.profile.has_nvcc() {
        return None;
    }
    let mut spec = LayerSpec::new("jit", "The compilers that torch.compile needs");
    spec.add_apt_packages(["g++"]);
    // A standalone build and conda's have their headers, and a base's Python may be any version.
    let is_from_distro = !recipe.python_from_base && !recipe.has_python_from_conda();
    if !stack.python.as_ref()?.standalone && is_from_distro {
        spec.add_apt_packages(["python3-dev"]);
    }
    Some(spec)
}
