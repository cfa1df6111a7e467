//! TensorRT builds an engine from a small model, and runs it.

use super::bench::{Bench, FOLDER};
use super::check::Check;
use crate::host::docker::{Entry, Exec};
use crate::model::{Cause, Result};

const NAME: &str = "tensorrt";

pub async fn check(bench: &Bench<'_>) -> Result<Option<Check>> {
    if bench.recipe.as_ref().is_none_or(|recipe| recipe.tensorrt.is_none()) {
        return Ok(None);
    }
    if !bench.run(Exec::script(r#"test -x "$(command -v trtexec)""#, &[])).await?.succeeded() {
        return Ok(Some(Check::broken_promise(NAME, Cause::ToolUnavailable, "trtexec")));
    }
    if !bench.has_gpu {
        return Ok(Some(Check::without_gpu(NAME, "trtexec is there")));
    }
    let path = format!("{FOLDER}/product.onnx");
    bench.sandbox.container.put(&[Entry::File(&path, &model())]).await?;
    let ran = bench.run(Exec::new(["trtexec", &format!("--onnx={path}"), "--duration=0"])).await?;
    Ok(Some(match ran.succeeded() && ran.output.contains("&&&& PASSED") {
        true => Check::passed(NAME, "trtexec built an engine that multiplies, and ran it"),
        false => bench.failure(NAME, &ran),
    }))
}

/// The protobuf of an ONNX model in which `c` is the product of `a` and `b`, all 32 by 32 floats.
fn model() -> Vec<u8> {
    let field =
        |number: u8, parts: &[&[u8]]| [&[number << 3 | 2, parts.concat().len() as u8], &parts.concat()[..]].concat();
    let side = field(1, &[&[8, 32]]);
    let kind = field(2, &[&field(1, &[&[8, 1], &field(2, &[&side, &side])])]);
    let end = |number, name: &[u8]| field(number, &[&field(1, &[name]), &kind]);
    let node = field(1, &[&field(1, &[b"a"]), &field(1, &[b"b"]), &field(2, &[b"c"]), &field(4, &[b"MatMul"])]);
    let graph = field(7, &[&node, &field(2, &[b"probe"]), &end(11, b"a"), &end(11, b"b"), &end(12, b"c")]);
    [&[8, 7], &graph[..], &field(8, &[&[16, 13]])].concat()
}
