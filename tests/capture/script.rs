//! Tests the capture scripts on a machine that is made of stand-in tools.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::skip;
use crate::support::{
    BASIC_PROGRAMS, Folder, assert_contains, assert_lacks, find_on_path, stdout_of,
};

const TOKEN: &str = "hf_abcdefghijklmnopqrstuvwxyz012345";
const PRIVATE: [&str; 9] = [
    "alice",
    "Bob",
    "carol",
    "lab-box7",
    "corp.example",
    TOKEN,
    "s3cret",
    "3a23c669",
    "train.py",
];

/// Creates a folder whose `bin` serves as the whole `PATH`. It holds the basic programs, and a
/// script for each of `tools`.
fn fake_machine(tools: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    let uname = "case $1 in -n) echo lab-box7.corp.example ;; -m) echo x86_64 ;; *) echo Linux 6.8.0 ;; esac";
    for (name, script) in [("uname", uname)].iter().chain(tools) {
        folder.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
    }
    for name in BASIC_PROGRAMS {
        symlink(find_on_path(name).unwrap(), folder.path("bin").join(name)).unwrap();
    }
    folder
}

/// Runs a command with names, hosts and tokens in its environment, and returns its stdout.
fn run_with_private_variables(folder: &Folder, command: &mut Command) -> String {
    let is_windows = command.get_args().any(|argument| argument == "-File");
    let search =
        "/home/carol/lib:/scratch/alice/alice/lib:/mnt/c/Users/Bob Smith/x:/nfs/lab-box7/lib";
    stdout_of(command.env_clear().env("PATH", folder.path("bin")).envs([
        ("USER", "alice"),
        ("USERNAME", "alice"),
        ("COMPUTERNAME", "lab-box7"),
        ("HOME", folder.path("alice").to_str().unwrap()),
        ("HF_TOKEN", TOKEN),
        ("CUDA_API_SECRET", "s3cret"),
        ("LD_LIBRARY_PATH", search),
        (
            "CUDA_PATH",
            if is_windows {
                r"C:\Users\Bob Smith\cuda;\\corp.example\cuda"
            } else {
                "/cuda"
            },
        ),
        ("CUDA_HOME", &format!("/opt/{TOKEN}/alice/cuda")),
        (
            "CUDA_VISIBLE_DEVICES",
            "GPU-3a23c669-1f69-c64e-cf85-44e9b07e7a2a",
        ),
        (
            "XLA_FLAGS",
            "--dump=https://dave:s3cret@files.corp.example/x?sig=s3cret --token=s3cret",
        ),
        (
            "DOTNET_ROOT",
            &std::env::var("DOTNET_ROOT").unwrap_or_default(),
        ),
        ("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1"),
        ("POWERSHELL_TELEMETRY_OPTOUT", "1"),
    ]))
}

const NVIDIA_SMI: &str = r#"case $1 in
--query*) echo 'NVIDIA L4, 535.183.01, Enabled, Default, 210 MHz, 2040 MHz, 405 MHz, 23034 MiB, 8.9' ;;
*) printf '| NVIDIA-SMI 535.183.01 |\n| Processes: |\n| 0 python train.py |\n' ;; esac"#;

#[test]
fn the_script_alone_gives_what_cudabox_does_and_nothing_private() {
    let folder = fake_machine(&[
        ("nvidia-smi", NVIDIA_SMI),
        ("dkms", "echo 'nvidia/535, built by (erin@corp.example)'"),
    ]);
    folder.write(
        "capture.sh",
        stdout_of(&mut folder.command("capture --script")),
    );
    let alone = run_with_private_variables(
        &folder,
        Command::new("/bin/sh").arg(folder.path("capture.sh")),
    );
    assert_eq!(
        alone,
        run_with_private_variables(&folder, &mut folder.command("capture"))
    );
    assert_lacks(&alone, &PRIVATE);
    assert_lacks(&alone, &["dave", "erin"]);
    assert_contains(
        &alone,
        &[
            "=/home/user/lib:/scratch/user/user/lib:",
            "NVIDIA L4, 535.183.01",
            "(no nvcc)",
            "## end\n",
        ],
    );
    assert_contains(
        &folder.import(alone, ""),
        &[
            "{gpu: L4, driver: 535.183.01}",
            "not carried: the variable CUDA_VISIBLE",
        ],
    );
}

#[test]
fn a_tool_that_hangs_does_not_stop_the_capture() {
    let folder = fake_machine(&[
        ("dkms", "trap '' TERM; sleep 100000"),
        ("mokutil", "echo SecureBoot enabled"),
    ]);
    let capture = stdout_of(
        folder
            .command("capture")
            .env_clear()
            .env("PATH", folder.path("bin")),
    );
    assert_contains(
        &capture,
        &["## secure-boot\nSecureBoot enabled\n", "## end\n"],
    );
}

#[test]
fn a_copy_of_the_stub_is_marked_and_an_empty_variable_kept() {
    let folder = fake_machine(&[]);
    folder.write(
        "cuda/bin/nvcc",
        "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'",
    );
    for (name, text) in [
        ("cuda/lib64/stubs/libcuda.so", "stub"),
        ("a/libcuda.so.1", "stub"),
        ("b/libcuda.so.1", "driver"),
    ] {
        folder.write(name, text);
    }
    let search = format!(
        "{}:{}",
        folder.path("a").display(),
        folder.path("b").display()
    );
    let mut command = folder.command("capture");
    command
        .env_clear()
        .env("PATH", folder.path("bin"))
        .env("CUDA_HOME", folder.path("cuda"));
    let capture = stdout_of(
        command
            .env("LD_LIBRARY_PATH", search)
            .env("CUDA_VISIBLE_DEVICES", ""),
    );
    assert_contains(
        &capture,
        &[
            "/a/libcuda.so.1 (stub)\n",
            "/b/libcuda.so.1\n",
            "/cuda version=12.4 holds=nvcc\n",
        ],
    );
    assert_contains(&capture, &["\nCUDA_VISIBLE_DEVICES=\n"]);
}

#[test]
fn powershell_gives_a_capture_with_nothing_private() {
    let Some(pwsh) = find_on_path("pwsh") else {
        return skip::missing("PowerShell (pwsh)");
    };
    let folder = fake_machine(&[("nvidia-smi", NVIDIA_SMI)]);
    // Some packages start PowerShell through a script.
    symlink(find_on_path("dirname").unwrap(), folder.path("bin/dirname")).unwrap();
    folder.write(
        "cuda/bin/nvcc",
        "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'",
    );
    symlink(folder.path("cuda/bin/nvcc"), folder.path("bin/nvcc")).unwrap();
    folder.write(
        "capture.ps1",
        stdout_of(&mut folder.command("capture --script powershell")),
    );
    let mut command = Command::new(pwsh.canonicalize().unwrap());
    let capture = run_with_private_variables(
        &folder,
        command
            .args(["-NoProfile", "-File"])
            .arg(folder.path("capture.ps1")),
    );
    assert_lacks(&capture, &PRIVATE);
    assert_contains(
        &folder.import(capture, ""),
        &[
            "stands in for windows",
            "version: 12.4",
            "{gpu: L4, driver: 535.183.01}",
        ],
    );
}
