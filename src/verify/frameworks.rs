//! The checks of Python frameworks, which `probes/frameworks.py` carries out.

use std::time::Duration;

use super::bench::{Bench, FOLDER};
use super::check::{Check, Status, labelled};
use crate::doctor::fix_in_image;
use crate::host::docker::Exec;
use crate::model::facts::{Framework, ToolkitNeed};
use crate::model::{Cause, Finding, Result};

/// On a card that it has no cubin for, TensorFlow spends minutes compiling its PTX.
const LIMIT: Duration = Duration::from_secs(900);

pub async fn check(bench: &Bench<'_>, framework: Framework) -> Result<Check> {
    let name = framework.to_string();
    let Some(python) = bench.survey.python.as_ref().filter(|_| bench.survey.frameworks.contains(&framework)) else {
        return Ok(Check::broken_promise(&name, Cause::FrameworkUnavailable, &name));
    };
    let device = if bench.has_gpu { "gpu" } else { "cpu" };
    let mut exec = Exec::new([python, &format!("{FOLDER}/frameworks.py"), &name, device]).limit(LIMIT);
    // The image's user may have no home to write in.
    exec = exec.env("CUPY_CACHE_DIR", FOLDER).env("PYTHONUNBUFFERED", "1");
    if framework.spec().needs.contains(&ToolkitNeed::DriverStub) && !bench.has_gpu {
        // It is linked against the driver's library, for which the toolkit's stub can stand in.
        let Some(stub) = &bench.survey.stub else {
            return Ok(Check::without_gpu(&name, "it cannot be imported without a driver or the toolkit's stub"));
        };
        exec = exec.env("LD_PRELOAD", stub).env("CUDABOX_STUB", stub);
    }

    let (mut check, ran) = bench.probe(&name, exec).await?;
    if check.status == Status::Failed {
        return Ok(check);
    }
    check.finding = labelled(&ran.output, "shadowed").next().map(|which| {
        Finding::warning(Cause::LibraryShadowed, format!("{name} loads {which}"))
            .fix(fix_in_image(Cause::LibraryShadowed))
    });
    if !bench.has_gpu {
        check = Check { loaded: check.loaded, finding: check.finding, ..Check::without_gpu(&name, &check.summary) };
    }
    Ok(check)
}
