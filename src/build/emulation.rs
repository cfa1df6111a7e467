//! Finds out whether a Docker host can run the programs of another CPU architecture.
//!
//! Docker's API does not say, so a tiny program for that architecture is run.

use std::io::Write;

use serde_json::json;

use super::contents::{ImageContents, load_image};
use crate::host::Context;
use crate::host::docker::helper_tag;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, Finding, IoContext, LogError, Result};

/// The status with which the program exits. Docker gives no failure this status.
const EXIT_STATUS: u8 = 42;

/// Fails unless the Docker host runs `arch`, natively or under emulation.
pub(super) async fn require_arch(context: &Context, arch: Arch) -> Result<()> {
    let host_arch = context.engine().await?.arch();
    let Some(host_arch) = host_arch.filter(|host_arch| *host_arch != arch) else {
        return Ok(());
    };
    let message = format!("the recipe is for {arch}, but Docker runs on {host_arch}");
    if !can_run(context, arch).await? {
        return Err(Error::refused(
            Cause::BaseMismatch,
            message,
            format!(
                "use an {arch} Docker host, with --host or DOCKER_HOST, or install QEMU's \
                 emulators on this one, as with `sudo apt install qemu-user-static`"
            ),
        ));
    }
    let message = format!("{message}, so its programs are emulated, which is slow");
    (context.terminal).emit(Finding::note(Cause::ArchMismatch, message));
    Ok(())
}

async fn can_run(context: &Context, arch: Arch) -> Result<bool> {
    let mut writer = context.store.writer()?;
    (writer.write_all(&layer_with(&program(arch)))).io_context("write to", context.store.root())?;
    let layer = writer.finish()?;
    let config = json!({
        "architecture": arch,
        "os": "linux",
        "config": {"Env": ["PATH=/"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", layer.sha256)]},
    });
    let contents = ImageContents {
        config: config.to_string().into(),
        layers: vec![layer],
    };
    let tag = helper_tag("cudabox-base", &format!("emulation-{arch}"));
    let image = load_image(context, &contents, &tag).await?;
    context.record_image(&image.id, &tag).await?;

    // This container's command is `true`.
    let container = context.engine().await?.create_unstarted(&image.id).await?;
    let status = container.status();
    // Some engines refuse to start a program that they cannot run, and others let it fail.
    let Some(_streams) = container.start().await.ok_or_log("run a foreign program") else {
        return Ok(false);
    };
    Ok(status.await? == EXIT_STATUS)
}

/// Returns a tar that holds `program` as `/true`.
fn layer_with(program: &[u8]) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(program.len() as u64);
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_data(&mut header, "true", program)
        .and_then(|()| tar.into_inner())
        .expect("writing a tar to memory cannot fail")
}

/// Returns a static ELF executable that only exits with [`EXIT_STATUS`].
fn program(arch: Arch) -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADER_BYTES: u16 = 64;
    const SEGMENT_HEADER_BYTES: u16 = 56;
    let (machine, code) = match arch {
        // mov edi, STATUS; mov eax, 60; syscall
        Arch::Amd64 => (
            62,
            vec![0xbf, EXIT_STATUS, 0, 0, 0, 0xb8, 60, 0, 0, 0, 0x0f, 0x05],
        ),
        // mov x0, STATUS; mov x8, 93; svc 0
        Arch::Arm64 => {
            let words = [
                0xd280_0000 | (u32::from(EXIT_STATUS) << 5),
                0xd280_0ba8,
                0xd400_0001,
            ];
            (183, words.map(u32::to_le_bytes).concat())
        }
    };
    let code_offset = u64::from(HEADER_BYTES + SEGMENT_HEADER_BYTES);
    let size = code_offset + code.len() as u64;
    let halves = |values: &[u16]| values.iter().flat_map(|it| it.to_le_bytes()).collect();
    let words = |values: &[u32]| values.iter().flat_map(|it| it.to_le_bytes()).collect();
    let addresses = |values: &[u64]| values.iter().flat_map(|it| it.to_le_bytes()).collect();
    let fields: [Vec<u8>; 9] = [
        // A 64-bit, little-endian executable of version 1.
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".into(),
        halves(&[2, machine]),
        words(&[1]),
        // The entry point, and the offsets of the segment table and of the absent section table.
        addresses(&[ADDRESS + code_offset, HEADER_BYTES.into(), 0]),
        words(&[0]),
        halves(&[HEADER_BYTES, SEGMENT_HEADER_BYTES, 1, 0, 0, 0]),
        // One readable and executable segment, which maps the whole file.
        words(&[1, 5]),
        addresses(&[0, ADDRESS, ADDRESS, size, size, 0x1_0000]),
        code,
    ];
    fields.concat()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_program_for_this_machine_runs() {
        let folder = tempfile::tempdir().unwrap();
        let layer = folder.path().join("layer.tar");
        std::fs::write(
            &layer,
            layer_with(&program(Arch::of_this_machine().unwrap())),
        )
        .unwrap();
        let mut unpack_and_run = std::process::Command::new("sh");
        unpack_and_run.args(["-c", "tar xf layer.tar 2>/dev/null; ./true"]);
        let status = unpack_and_run.current_dir(&folder).status().unwrap();
        assert_eq!(status.code(), Some(EXIT_STATUS.into()));
    }
}
