//! Environment variables, from `env`, `export`, `set`, `echo`, a command's prefix, Python and frameworks' logs.

use super::Observed;
use crate::model::{credentials, pattern};

pub fn read(text: &str, observed: &mut Observed) {
    let forms = [
        pattern!(r"\b(LD_LIBRARY_PATH): (/\S*)", r"^[ \t]*(CUDA_[A-Z_]+|LD_LIBRARY_PATH)[ \t]*: (\S+)$"),
        pattern!(r"\b(CUDA_[A-Z_]+) set to: (\S+)"),
        // In a sentence, a table, JSON, YAML, a Dockerfile, csh or a call, its value is plain by its shape.
        pattern!(
            r#"\b(CUDA_VISIBLE_DEVICES)["']?(?:(?: env\w*)?(?: var\w*)?(?: is| was)?(?: set)?(?: to)? +|[ \t]*[:=,|][ \t]*|\s+value: )("[-\d,]*"|'[-\d,]*'|-?\d+(?:,\d+)*\b)"#
        ),
        pattern!(r#"environ\[["']([A-Z_]+)["']\] *= *("[^"\n]*"|'[^'\n]*')"#),
        pattern!(r#"(?:^|[ \t:("'])([A-Z][A-Z0-9_]+)=("[^"\n]*"|'[^'\n]*'|[^\s"']*)"#),
        pattern!(r#"\$env:([A-Z][A-Z0-9_]+) *= *("[^"\n]*"|'[^'\n]*'|\S*)"#),
        pattern!(r#"(?:echo "?(?:\$env:|\$\{?|%)|printenv )([A-Z][A-Z0-9_]+)[}%]?"?\n(\S*|[A-Z]:\\.*)$"#),
    ];
    for groups in forms.iter().flat_map(|form| form.groups(text)) {
        let [name, value] = groups[..] else { continue };
        let value = value.trim_matches(['"', '\'']);
        // A prompt after `echo` means that it printed nothing.
        if matters(name)
            && !credentials::in_variable(name, value)
            && value != "N/A"
            && !value.ends_with(['$', '#', '>'])
        {
            observed.env.insert(name.into(), value.into());
        }
    }
    // `echo` prints an empty line for a variable that is unset too, which hides no card.
    if pattern!(r#"(echo|printenv) .*CUDA_VISIBLE_DEVICES\S*\n$"#).is_in(text)
        && !text.contains("CUDA_VISIBLE_DEVICES=")
    {
        observed.env.remove("CUDA_VISIBLE_DEVICES");
    }
}

/// Other variables are none of CUDA's business, and may hold secrets.
fn matters(name: &str) -> bool {
    let ours = pattern!(
        r"^(CUDA|CUDNN|CUBLAS|NVIDIA|NVCC|NCCL|TORCH|PYTORCH|TF|XLA|JAX|CUPY)_",
        r"^(PATH|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|CC|CXX|CUDACXX|CUDAHOSTCXX|CUDAARCHS)$",
        r"^(CONDA_PREFIX|VIRTUAL_ENV)$"
    );
    ours.is_in(name) && !pattern!("TOKEN|SECRET|PASSW|_KEY|CREDENTIAL").is_in(name)
}
