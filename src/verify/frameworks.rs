//! Checks that an image's Python frameworks, such as torch and jax, can compute. The test program
//! is `probes/frameworks.py`, which runs in a container of the image. The inventory lists what was
//! found in that container.

use std::time::Duration;

use super::check::{Check, CheckStatus, labelled_values};
use super::runner::{ProbeRunner, WORK_DIR};
use crate::doctor::fix_in_image;
use crate::host::docker::Exec;
use crate::model::facts::{Framework, ToolkitNeed};
use crate::model::{Cause, Finding, Result};

/// TensorFlow spends minutes compiling its PTX on a GPU for which it has no cubin.
const TIMEOUT: Duration = Duration::from_secs(900);

/// Checks one framework. Without a GPU, it computes on the CPU and is reported as `not-tested`.
pub async fn check(runner: &ProbeRunner<'_>, framework: Framework) -> Result<Check> {
    let name = framework.to_string();
    let python = match &runner.inventory.python {
        Some(python) if runner.inventory.frameworks.contains(&framework) => python,
        _ => {
            return Ok(Check::missing_from_image(
                &name,
                Cause::FrameworkUnavailable,
                &name,
            ));
        }
    };

    let device = if runner.has_gpu { "gpu" } else { "cpu" };
    let mut exec =
        Exec::new([python, &format!("{WORK_DIR}/frameworks.py"), &name, device]).timeout(TIMEOUT);
    // The image's user may have no writable home directory.
    exec = exec
        .env("CUPY_CACHE_DIR", WORK_DIR)
        .env("PYTHONUNBUFFERED", "1");
    if framework.spec().needs.contains(&ToolkitNeed::DriverStub) && !runner.has_gpu {
        // The framework links against the driver's library. The toolkit's stub is enough to
        // import it.
        let Some(stub) = &runner.inventory.driver_stub else {
            return Ok(Check::without_gpu(
                &name,
                "it cannot be imported without a driver or the toolkit's stub",
            ));
        };
        // `CUDABOX_STUB` tells the program not to report the stub as a loaded library.
        exec = exec.env("LD_PRELOAD", stub).env("CUDABOX_STUB", stub);
    }

    let (mut check, execution) = runner.probe(&name, exec).await?;
    if check.status == CheckStatus::Failed {
        return Ok(check);
    }
    // The program prints `shadowed: A in place of B` if it loaded another copy of a library instead
    // of the framework's own copy.
    check.finding = labelled_values(&execution.output, "shadowed")
        .next()
        .map(|library| {
            Finding::warning(Cause::LibraryShadowed, format!("{name} loads {library}"))
                .with_fix(fix_in_image(Cause::LibraryShadowed))
        });
    if !runner.has_gpu {
        check = Check {
            loaded_libraries: check.loaded_libraries,
            finding: check.finding,
            ..Check::without_gpu(&name, &check.summary)
        };
    }
    Ok(check)
}
