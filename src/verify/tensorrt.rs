//! Checks an image's TensorRT by building a TensorRT engine from a small ONNX model and running it.
//! The recipe is the YAML description that the image was built from.

use super::check::Check;
use super::runner::{ProbeRunner, WORK_DIR};
use crate::host::docker::{ContainerFile, Exec};
use crate::model::shell::shell;
use crate::model::{Cause, Result};

const CHECK_NAME: &str = "tensorrt";

/// Runs the `tensorrt` check, or returns `None` if the recipe does not ask for TensorRT.
pub async fn check(runner: &ProbeRunner<'_>) -> Result<Option<Check>> {
    if runner
        .recipe
        .as_ref()
        .is_none_or(|recipe| recipe.tensorrt.is_none())
    {
        return Ok(None);
    }
    let has_trtexec = shell!("commands.sh", has_trtexec).text();
    if !runner
        .run(Exec::script(&has_trtexec, &[]))
        .await?
        .succeeded()
    {
        return Ok(Some(Check::missing_from_image(
            CHECK_NAME,
            Cause::ToolUnavailable,
            "trtexec",
        )));
    }
    if !runner.has_gpu {
        return Ok(Some(Check::without_gpu(CHECK_NAME, "trtexec is installed")));
    }

    let model_path = format!("{WORK_DIR}/product.onnx");
    runner
        .sandbox
        .container
        .copy_in(&[ContainerFile::File(&model_path, &matmul_model())])
        .await?;
    let execution = runner
        .run(Exec::new([
            "trtexec",
            &format!("--onnx={model_path}"),
            "--duration=0",
        ]))
        .await?;
    // trtexec prints `&&&& PASSED` at the end of a successful run.
    if !execution.succeeded() || !execution.output.contains("&&&& PASSED") {
        return Ok(Some(runner.failure(CHECK_NAME, &execution)));
    }
    Ok(Some(Check::passed(
        CHECK_NAME,
        "trtexec built an engine that multiplies, and ran it",
    )))
}

/// Encodes an ONNX model that computes `c = a @ b` on 32 by 32 floats.
///
/// The first argument of each `bytes_field` and `integer_field` call is a field number from
/// `onnx.proto`. The model uses IR version 7 and operator set 13.
fn matmul_model() -> Vec<u8> {
    const ONNX_FLOAT_TYPE: u8 = 1;

    let dimension = bytes_field(1, &[&integer_field(1, 32)]);
    let shape = bytes_field(2, &[&dimension, &dimension]);
    let tensor_type = bytes_field(
        2,
        &[&bytes_field(
            1,
            &[&integer_field(1, ONNX_FLOAT_TYPE), &shape],
        )],
    );
    let input = |name: &[u8]| bytes_field(11, &[&bytes_field(1, &[name]), &tensor_type]);
    let output = bytes_field(12, &[&bytes_field(1, &[b"c"]), &tensor_type]);

    let node_inputs = [bytes_field(1, &[b"a"]), bytes_field(1, &[b"b"])].concat();
    let node_output = bytes_field(2, &[b"c"]);
    let operator = bytes_field(4, &[b"MatMul"]);
    let node = bytes_field(1, &[&node_inputs, &node_output, &operator]);

    let graph_name = bytes_field(2, &[b"probe"]);
    let graph = bytes_field(
        7,
        &[&node, &graph_name, &input(b"a"), &input(b"b"), &output],
    );
    let ir_version = integer_field(1, 7);
    let opset = bytes_field(8, &[&integer_field(2, 13)]);
    [ir_version, graph, opset].concat()
}

/// Encodes a protobuf integer field whose value is below 128.
fn integer_field(field_number: u8, value: u8) -> Vec<u8> {
    vec![field_number << 3, value]
}

/// Encodes a protobuf string or message field that is shorter than 128 bytes.
fn bytes_field(field_number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let payload = parts.concat();
    // Wire type 2 means that a length and that many bytes follow.
    [vec![field_number << 3 | 2, payload.len() as u8], payload].concat()
}
