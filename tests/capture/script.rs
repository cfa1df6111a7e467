//! The scripts, on a machine made of stand-in tools.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::skip;
use crate::support::{BASICS, Folder, assert_has, assert_lacks, on_path, printed};

const TOKEN: &str = "hf_abcdefghijklmnopqrstuvwxyz012345";
const PRIVATE: [&str; 9] =
    ["alice", "Bob", "carol", "lab-box7", "corp.example", TOKEN, "s3cret", "3a23c669", "train.py"];

/// `bin` is its whole `PATH`.
fn machine(tools: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    let uname = "case $1 in -n) echo lab-box7.corp.example ;; -m) echo x86_64 ;; *) echo Linux 6.8.0 ;; esac";
    for (name, script) in [("uname", uname)].iter().chain(tools) {
        folder.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
    }
    for name in BASICS {
        symlink(on_path(name).unwrap(), folder.path("bin").join(name)).unwrap();
    }
    folder
}

fn with_private_things(folder: &Folder, command: &mut Command) -> String {
    let is_windows = command.get_args().any(|argument| argument == "-File");
    let search = "/home/carol/lib:/scratch/alice/alice/lib:/mnt/c/Users/Bob Smith/x:/nfs/lab-box7/lib";
    printed(command.env_clear().env("PATH", folder.path("bin")).envs([
        ("USER", "alice"),
        ("USERNAME", "alice"),
        ("COMPUTERNAME", "lab-box7"),
        ("HOME", folder.path("alice").to_str().unwrap()),
        ("HF_TOKEN", TOKEN),
        ("CUDA_API_SECRET", "s3cret"),
        ("LD_LIBRARY_PATH", search),
        ("CUDA_PATH", if is_windows { r"C:\Users\Bob Smith\cuda;\\corp.example\cuda" } else { "/cuda" }),
        ("CUDA_HOME", &format!("/opt/{TOKEN}/alice/cuda")),
        ("CUDA_VISIBLE_DEVICES", "GPU-3a23c669-1f69-c64e-cf85-44e9b07e7a2a"),
        ("XLA_FLAGS", "--dump=https://dave:s3cret@files.corp.example/x?sig=s3cret --token=s3cret"),
        ("DOTNET_ROOT", &std::env::var("DOTNET_ROOT").unwrap_or_default()),
        ("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1"),
        ("POWERSHELL_TELEMETRY_OPTOUT", "1"),
    ]))
}

const SMI: &str = r#"case $1 in
--query*) echo 'NVIDIA L4, 535.183.01, Enabled, Default, 210 MHz, 2040 MHz, 405 MHz, 23034 MiB, 8.9' ;;
*) printf '| NVIDIA-SMI 535.183.01 |\n| Processes: |\n| 0 python train.py |\n' ;; esac"#;

#[test]
fn the_script_alone_gives_what_cudabox_does_and_nothing_private() {
    let folder = machine(&[("nvidia-smi", SMI), ("dkms", "echo 'nvidia/535, built by (erin@corp.example)'")]);
    folder.write("capture.sh", printed(&mut folder.command("capture --script")));
    let alone = with_private_things(&folder, Command::new("/bin/sh").arg(folder.path("capture.sh")));
    assert_eq!(alone, with_private_things(&folder, &mut folder.command("capture")));
    assert_lacks(&alone, &PRIVATE);
    assert_lacks(&alone, &["dave", "erin"]);
    assert_has(&alone, &["=/home/user/lib:/scratch/user/user/lib:", "NVIDIA L4, 535.183.01", "(no nvcc)", "## end\n"]);
    assert_has(&folder.import(alone, ""), &["{gpu: L4, driver: 535.183.01}", "not carried: the variable CUDA_VISIBLE"]);
}

#[test]
fn a_tool_that_hangs_is_left_behind() {
    let folder = machine(&[("dkms", "trap '' TERM; sleep 100000"), ("mokutil", "echo SecureBoot enabled")]);
    let capture = printed(folder.command("capture").env_clear().env("PATH", folder.path("bin")));
    assert_has(&capture, &["## secure-boot\nSecureBoot enabled\n", "## end\n"]);
}

#[test]
fn a_copy_of_the_stub_is_marked_and_an_empty_variable_kept() {
    let folder = machine(&[]);
    folder.write("cuda/bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'");
    for (name, text) in
        [("cuda/lib64/stubs/libcuda.so", "stub"), ("a/libcuda.so.1", "stub"), ("b/libcuda.so.1", "driver")]
    {
        folder.write(name, text);
    }
    let search = format!("{}:{}", folder.path("a").display(), folder.path("b").display());
    let mut command = folder.command("capture");
    command.env_clear().env("PATH", folder.path("bin")).env("CUDA_HOME", folder.path("cuda"));
    let capture = printed(command.env("LD_LIBRARY_PATH", search).env("CUDA_VISIBLE_DEVICES", ""));
    assert_has(&capture, &["/a/libcuda.so.1 (stub)\n", "/b/libcuda.so.1\n", "/cuda version=12.4 holds=nvcc\n"]);
    assert_has(&capture, &["\nCUDA_VISIBLE_DEVICES=\n"]);
}

#[test]
fn powershell_gives_a_capture_with_nothing_private() {
    let Some(pwsh) = on_path("pwsh") else { return skip::missing("PowerShell (pwsh)") };
    let folder = machine(&[("nvidia-smi", SMI)]);
    // Some packages start PowerShell through a script.
    symlink(on_path("dirname").unwrap(), folder.path("bin/dirname")).unwrap();
    folder.write("cuda/bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'");
    symlink(folder.path("cuda/bin/nvcc"), folder.path("bin/nvcc")).unwrap();
    folder.write("capture.ps1", printed(&mut folder.command("capture --script powershell")));
    let mut command = Command::new(pwsh.canonicalize().unwrap());
    let capture = with_private_things(&folder, command.args(["-NoProfile", "-File"]).arg(folder.path("capture.ps1")));
    assert_lacks(&capture, &PRIVATE);
    assert_has(
        &folder.import(capture, ""),
        &["stands in for windows", "version: 12.4", "{gpu: L4, driver: 535.183.01}"],
    );
}
