//! Checks an image's debuggers, profilers and source packages.
//!
//! Each debugger or profiler runs the probe, a small CUDA program whose `hello` subcommand launches
//! one kernel. The tool passes only if its output shows that it saw the kernel.

use super::check::{Check, last_line};
use super::nvcc::{ProbeBinaries, ProbesOrReason};
use super::runner::{ProbeRunner, WORK_DIR};
use crate::host::docker::{Exec, ExecOutput, ExecStatus};
use crate::model::shell::shell;
use crate::model::{Cause, Finding, Result};
use crate::recipe::Tool;

const PROBE_KERNEL_NAME: &str = "add_vectors";

/// A command that tests a tool on the GPU.
struct ToolTest {
    command: Exec,
    /// The texts that the output must contain.
    expected_output: &'static [&'static str],
    /// The summary of the check if it passes.
    summary: &'static str,
}

/// Checks one tool. `probes` belong to the default toolkit, if the image has one.
pub async fn check(
    runner: &ProbeRunner<'_>,
    tool: Tool,
    probes: Option<&ProbesOrReason>,
) -> Result<Check> {
    let name = tool.to_string();
    if !runner.inventory.tools.contains(&tool) {
        return Ok(Check::missing_from_image(
            &name,
            Cause::ToolUnavailable,
            &name,
        ));
    }
    let make_test: fn(&ProbeBinaries) -> ToolTest = match tool {
        Tool::CudaGdbSrc => return check_debugger_source(runner, &name).await,
        Tool::Samples => return check_samples(runner, &name).await,
        Tool::CudaGdb => cuda_gdb_test,
        Tool::ComputeSanitizer => sanitizer_test,
        Tool::Ncu => ncu_test,
        Tool::Nsys => nsys_test,
        Tool::Nvprof => nvprof_test,
    };
    // If the tool cannot be tested on the GPU, check at least that it starts.
    let binaries = match usable_probes(runner, tool, probes) {
        Ok(binaries) => binaries,
        Err(reason) => {
            let execution = runner
                .run(Exec::new([&name, "--version"]).env("HOME", WORK_DIR))
                .await?;
            if !execution.succeeded() {
                return Ok(runner.failure(&name, &execution));
            }
            return Ok(Check::not_tested(&name, format!("{reason}; {name} starts")));
        }
    };

    let ToolTest {
        command,
        expected_output,
        summary,
    } = make_test(binaries);
    let execution = runner
        .run(command.env("HOME", WORK_DIR).env("TMPDIR", WORK_DIR))
        .await?;
    // The exit status is ignored, and the output decides. A timeout still fails.
    let has_exited = matches!(execution.status, ExecStatus::Exited(_));
    if has_exited
        && expected_output
            .iter()
            .all(|text| execution.output.contains(text))
    {
        return Ok(Check::passed(&name, summary));
    }
    Ok(not_tested_if_host_denied(&name, &execution)
        .unwrap_or_else(|| runner.failure(&name, &execution)))
}

/// Returns the probes to run under `tool`, or the reason why it cannot be tested on the GPU.
fn usable_probes<'a>(
    runner: &ProbeRunner,
    tool: Tool,
    probes: Option<&'a ProbesOrReason>,
) -> Result<&'a ProbeBinaries, &'a str> {
    if !runner.has_gpu {
        return Err("no GPU");
    }
    if tool == Tool::Nvprof && runner.inventory.has_gpu_too_new_for_nvprof() {
        return Err("nvprof supports no GPU after sm_75: use nsys and ncu");
    }
    let probes = probes.ok_or("the image has no toolkit to compile the probe")?;
    probes.as_ref().map_err(String::as_str)
}

fn cuda_gdb_test(binaries: &ProbeBinaries) -> ToolTest {
    // Only GPU code has a `blockDim`, so printing it proves that the debugger stopped there.
    let gdb_commands = [
        &format!("break {PROBE_KERNEL_NAME}"),
        "run",
        r#"printf "threads in the block: %d\n", blockDim.x"#,
    ];
    let command = Exec::new(["cuda-gdb", "-nx", "-batch"])
        .args(
            gdb_commands
                .into_iter()
                .flat_map(|command| ["-ex", command]),
        )
        .args([
            "--args",
            binaries.debug.as_ref().unwrap_or(&binaries.normal),
            "hello",
        ]);
    ToolTest {
        command,
        // The probe launches its kernel with 256 threads in each block.
        expected_output: &["threads in the block: 256"],
        summary: "stopped at a breakpoint in a kernel built with -g -G",
    }
}

fn sanitizer_test(binaries: &ProbeBinaries) -> ToolTest {
    ToolTest {
        command: Exec::script(
            &shell!("commands.sh", run_sanitizer).text(),
            &[&binaries.normal],
        ),
        // The script runs a correct kernel, and then one that writes out of bounds.
        expected_output: &["ERROR SUMMARY: 0 errors", "Invalid __global__ write"],
        summary: "passed a correct kernel, and found a write past the end of an array",
    }
}

fn ncu_test(binaries: &ProbeBinaries) -> ToolTest {
    ToolTest {
        // By default, ncu locks the GPU's clocks.
        command: Exec::new([
            "ncu",
            "--clock-control",
            "none",
            "--metrics",
            "sm__cycles_elapsed.max",
        ])
        .args([&binaries.normal, "hello"]),
        expected_output: &[PROBE_KERNEL_NAME, "sm__cycles_elapsed.max", "result: "],
        summary: "read a kernel's performance counters",
    }
}

fn nsys_test(binaries: &ProbeBinaries) -> ToolTest {
    ToolTest {
        command: Exec::new([
            "nsys",
            "profile",
            "--trace=cuda",
            "--sample=none",
            "--stats=true",
        ])
        .args([
            &format!("--output={WORK_DIR}/trace"),
            &binaries.normal,
            "hello",
        ]),
        // The probe prints `result: `, and `Instances` is a column of nsys's table of kernels.
        expected_output: &["result: ", "Instances", PROBE_KERNEL_NAME],
        summary: "traced a kernel",
    }
}

fn nvprof_test(binaries: &ProbeBinaries) -> ToolTest {
    let command = Exec::new(["nvprof", &binaries.normal, "hello"]);
    ToolTest {
        command,
        expected_output: &["GPU activities", PROBE_KERNEL_NAME],
        summary: "timed a kernel",
    }
}

/// Returns a `not-tested` result if the host denied access to the performance counters. Such a
/// failure says nothing about the image.
fn not_tested_if_host_denied(name: &str, execution: &ExecOutput) -> Option<Check> {
    // Each tuple has the text in the output, its explanation and the fix.
    const DENIALS: [(&str, &str, &str); 2] = [
        (
            "ERR_NVGPUCTRPERM",
            "this machine restricts the GPU's performance counters to administrators \
             (ERR_NVGPUCTRPERM)",
            "profile with `cudabox run --root --cap-add SYS_ADMIN`, or load the nvidia module with \
             NVreg_RestrictProfilingToAdminUsers=0",
        ),
        (
            "a driver resource was unavailable",
            "another program holds the GPU's performance counters",
            "pause the other profiler, such as DCGM, and verify again",
        ),
    ];
    let (_, reason, fix) = DENIALS
        .iter()
        .find(|(text, ..)| execution.output.contains(text))?;
    Some(Check {
        finding: Some(
            Finding::note(Cause::NotTested, format!("{name} was not tested: {reason}"))
                .with_fix(*fix),
        ),
        ..Check::not_tested(name, format!("{reason}; {fix}"))
    })
}

async fn check_debugger_source(runner: &ProbeRunner<'_>, name: &str) -> Result<Check> {
    let script = shell!("commands.sh", count_debugger_sources).text();
    let (check, _) = runner
        .probe(name, Exec::script(&script, &[WORK_DIR]))
        .await?;
    Ok(check)
}

/// Compiles and runs NVIDIA's deviceQuery sample.
async fn check_samples(runner: &ProbeRunner<'_>, name: &str) -> Result<Check> {
    let Some(nvcc) = runner
        .inventory
        .toolkits
        .first()
        .and_then(|toolkit| toolkit.nvcc.as_ref())
    else {
        return Ok(Check::not_tested(
            name,
            "the image has no nvcc to compile them",
        ));
    };
    let script = shell!("commands.sh", compile_device_query).text();
    let program = format!("{WORK_DIR}/deviceQuery");
    let compiled = runner
        .run(Exec::script(&script, &[nvcc, &program]).env("TMPDIR", WORK_DIR))
        .await?;
    if !compiled.succeeded() {
        return Ok(runner.failure(name, &compiled));
    }
    if !runner.has_gpu {
        return Ok(Check::without_gpu(name, "NVIDIA's deviceQuery compiles"));
    }
    let execution = runner.run(Exec::new([program])).await?;
    if last_line(&execution.output).as_deref() != Some("Result = PASS") {
        return Ok(runner.failure(name, &execution));
    }
    Ok(Check::passed(
        name,
        "NVIDIA's deviceQuery compiled and ran: Result = PASS",
    ))
}
