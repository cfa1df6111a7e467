//! The checks of debuggers, profilers and sources. Each must show that it saw the probe's kernel.

use super::bench::{Bench, FOLDER};
use super::check::{Check, last_line};
use super::nvcc::{Probes, Programs};
use crate::host::docker::{Ending, Exec, Ran};
use crate::model::{Cause, Finding, Result};
use crate::recipe::Tool;

const KERNEL: &str = "add_vectors";

/// How a tool is tried on the GPU.
struct Trial {
    command: Exec,
    /// What it prints if it works.
    signs: &'static [&'static str],
    claim: &'static str,
}

pub async fn check(bench: &Bench<'_>, tool: Tool, probes: Option<&Probes>) -> Result<Check> {
    let name = tool.to_string();
    if !bench.survey.tools.contains(&tool) {
        return Ok(Check::broken_promise(&name, Cause::ToolUnavailable, &name));
    }
    let trial: fn(&Programs) -> Trial = match tool {
        Tool::CudaGdbSrc => return debugger_source(bench, &name).await,
        Tool::Samples => return samples(bench, &name).await,
        Tool::CudaGdb => debugger,
        Tool::ComputeSanitizer => sanitizer,
        Tool::Ncu => ncu,
        Tool::Nsys => nsys,
        Tool::Nvprof => nvprof,
    };
    let ready = match probes {
        _ if !bench.has_gpu => Err("no GPU"),
        _ if tool == Tool::Nvprof && bench.survey.outgrew_nvprof() => Err("nvprof ends at sm_75: use nsys and ncu"),
        Some(probes) => probes.as_ref().map_err(String::as_str),
        None => Err("the image has no toolkit to compile the probe"),
    };
    let programs = match ready {
        Ok(programs) => programs,
        Err(why) => {
            let ran = bench.run(Exec::new([&name, "--version"]).env("HOME", FOLDER)).await?;
            return Ok(match ran.succeeded() {
                true => Check::not_tested(&name, format!("{why}; {name} starts")),
                false => bench.failure(&name, &ran),
            });
        }
    };
    let Trial { command, signs, claim } = trial(programs);
    let ran = bench.run(command.env("HOME", FOLDER).env("TMPDIR", FOLDER)).await?;
    Ok(if matches!(ran.ending, Ending::Exited(_)) && signs.iter().all(|sign| ran.output.contains(sign)) {
        Check::passed(&name, claim)
    } else {
        forbidden(&name, &ran).unwrap_or_else(|| bench.failure(&name, &ran))
    })
}

fn debugger(programs: &Programs) -> Trial {
    // Only code on the GPU has a blockDim.
    let steps = [&format!("break {KERNEL}"), "run", r#"printf "threads in the block: %d\n", blockDim.x"#];
    let command = Exec::new(["cuda-gdb", "-nx", "-batch"])
        .args(steps.into_iter().flat_map(|step| ["-ex", step]))
        .args(["--args", programs.debug.as_ref().unwrap_or(&programs.plain), "hello"]);
    Trial {
        command,
        signs: &["threads in the block: 256"],
        claim: "stopped at a breakpoint in a kernel built with -g -G",
    }
}

fn sanitizer(programs: &Programs) -> Trial {
    Trial {
        command: Exec::script(r#"compute-sanitizer "$1" hello && compute-sanitizer "$1" fault"#, &[&programs.plain]),
        signs: &["ERROR SUMMARY: 0 errors", "Invalid __global__ write"],
        claim: "passed a sound kernel, and found a write past the end of an array",
    }
}

fn ncu(programs: &Programs) -> Trial {
    Trial {
        // Left to itself, ncu would lock the GPU's clocks.
        command: Exec::new(["ncu", "--clock-control", "none", "--metrics", "sm__cycles_elapsed.max"])
            .args([&programs.plain, "hello"]),
        signs: &[KERNEL, "sm__cycles_elapsed.max", "result: "],
        claim: "read a kernel's performance counters",
    }
}

fn nsys(programs: &Programs) -> Trial {
    Trial {
        command: Exec::new(["nsys", "profile", "--trace=cuda", "--sample=none", "--stats=true"]).args([
            &format!("--output={FOLDER}/trace"),
            &programs.plain,
            "hello",
        ]),
        signs: &["result: ", "Instances", KERNEL],
        claim: "traced a kernel",
    }
}

fn nvprof(programs: &Programs) -> Trial {
    let command = Exec::new(["nvprof", &programs.plain, "hello"]);
    Trial { command, signs: &["GPU activities", KERNEL], claim: "timed a kernel" }
}

/// The host's refusal says nothing about the image.
fn forbidden(name: &str, ran: &Ran) -> Option<Check> {
    const REFUSALS: [(&str, &str, &str); 2] = [
        (
            "ERR_NVGPUCTRPERM",
            "this machine keeps the GPU's performance counters for administrators (ERR_NVGPUCTRPERM)",
            "profile with `cudabox run --root --cap-add SYS_ADMIN`, or load the nvidia module with \
             NVreg_RestrictProfilingToAdminUsers=0",
        ),
        (
            "a driver resource was unavailable",
            "another program holds the GPU's performance counters",
            "pause the other profiler, such as DCGM, and verify again",
        ),
    ];
    let (_, why, remedy) = REFUSALS.iter().find(|(sign, ..)| ran.output.contains(sign))?;
    Some(Check {
        finding: Some(Finding::note(Cause::NotTested, format!("{name} was not tested: {why}")).fix(*remedy)),
        ..Check::not_tested(name, format!("{why}; {remedy}"))
    })
}

async fn debugger_source(bench: &Bench<'_>, name: &str) -> Result<Check> {
    let script = r#"
        for archive in /usr/local/cuda/extras/cuda-gdb-*.src.tar.gz; do tar -tzf "$archive" >"$1/sources" || exit; done
        count=$(grep -c 'gdb/.*\.c$' "$1/sources") || { echo "error: $archive holds none of gdb's sources"; exit 1; }
        echo "result: $archive holds $count C files""#;
    Ok(bench.probe(name, Exec::script(script, &[FOLDER])).await?.0)
}

/// Compiles NVIDIA's own deviceQuery, and runs it.
async fn samples(bench: &Bench<'_>, name: &str) -> Result<Check> {
    let Some(nvcc) = bench.survey.toolkits.first().and_then(|toolkit| toolkit.nvcc.as_ref()) else {
        return Ok(Check::not_tested(name, "the image has no nvcc to compile them"));
    };
    let script = r#"
        named() { find -L /usr/local/cuda/samples/ -name "$1" | head -n 1; }
        source=$(named deviceQuery.cpp) helper=$(named helper_cuda.h)
        [ -n "$source" ] || { echo "error: /usr/local/cuda/samples has no deviceQuery.cpp"; exit 1; }
        "$1" -I "${helper%/*}" "$source" -o "$2""#;
    let program = format!("{FOLDER}/deviceQuery");
    let compiled = bench.run(Exec::script(script, &[nvcc, &program]).env("TMPDIR", FOLDER)).await?;
    if !compiled.succeeded() {
        return Ok(bench.failure(name, &compiled));
    }
    if !bench.has_gpu {
        return Ok(Check::without_gpu(name, "NVIDIA's deviceQuery compiles"));
    }
    let ran = bench.run(Exec::new([program])).await?;
    Ok(match last_line(&ran.output).is_some_and(|line| line == "Result = PASS") {
        true => Check::passed(name, "NVIDIA's deviceQuery compiled and ran: Result = PASS"),
        false => bench.failure(name, &ran),
    })
}
