//! `cudabox list` prints the built-in compatibility tables.
//!
//! The tables record which CUDA, cuDNN, GPU, framework and OS versions work together. The JSON keys
//! `oldest-card` and `newest-card` refer to GPUs.

use serde::Serialize;
use serde_json::Value;

use crate::cli::outcome::{Outcome, to_json};
use crate::cli::output::table::print_table;
use crate::host::Terminal;
use crate::model::facts::Framework;
use crate::model::{Cause, Error, Finding, Result};
use crate::workflow::list::{
    CudaListing, CudnnListing, FrameworkListing, GpuListing, ListConstraints, ListFilter, OsListing,
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum ListTopic {
    /// CUDA toolkits, with the drivers, compilers, GPUs and systems that they support
    Cuda,
    /// cuDNN releases, with the CUDA versions and GPUs that they support
    Cudnn,
    /// GPUs, with their compute capability and their CUDA and driver versions
    #[value(alias = "gpu")]
    Gpus,
    /// Builds of PyTorch
    #[value(alias = "pytorch")]
    Torch,
    /// Builds of TensorFlow
    #[value(alias = "tf")]
    Tensorflow,
    /// Builds of JAX
    Jax,
    /// Releases of Ubuntu and Debian
    Os,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// What to list
    #[arg(ignore_case = true)]
    topic: ListTopic,
    /// Show only this GPU, system or version, as in `list gpus 4090` or `list torch 2.9`
    name: Vec<String>,
    /// Show only what runs on these GPUs
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    gpu: Vec<String>,
    /// Show only what runs on this NVIDIA driver
    #[arg(long, value_name = "VERSION")]
    driver: Option<String>,
    /// Show only what is compatible with this CUDA version
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// Show only what is compatible with this operating system and NVIDIA's packages for it
    #[arg(long)]
    os: Option<String>,
    /// Show only the framework builds for this Python version
    #[arg(long, value_name = "VERSION")]
    python: Option<String>,
}

#[derive(Serialize)]
pub struct ListJson {
    rows: ListedRows,
}

#[derive(Serialize)]
#[serde(untagged)]
enum ListedRows {
    Cuda(Vec<CudaListing>),
    Cudnn(Vec<CudnnListing>),
    Gpus(Vec<GpuListing>),
    Framework(Vec<FrameworkListing>),
    Os(Vec<OsListing>),
}

impl ListedRows {
    /// Returns the JSON keys of a row, in the order of the table's columns.
    fn columns(&self) -> &'static [&'static str] {
        match self {
            Self::Cuda(_) => &[
                "cuda",
                "oldest-driver",
                "ptx-driver",
                "newest-gcc",
                "oldest-card",
                "newest-card",
                "os",
            ],
            Self::Cudnn(_) => &["cudnn", "cuda", "oldest-card"],
            Self::Gpus(_) => &[
                "gpu",
                "capability",
                "architecture",
                "first-cuda",
                "last-cuda",
                "last-driver",
            ],
            Self::Framework(_) => &[
                "version",
                "variant",
                "index",
                "cuda",
                "oldest-python",
                "newest-python",
                "kernels",
                "ptx",
            ],
            Self::Os(_) => &[
                "os",
                "codename",
                "first-cuda",
                "last-cuda",
                "own-cuda",
                "python",
                "glibc",
                "gcc",
            ],
        }
    }

    /// Returns the table's cells, which show the same values as the JSON.
    fn cells(&self) -> Vec<Vec<String>> {
        let json = to_json(self);
        let cells_of = |row: &Value| {
            self.columns()
                .iter()
                .map(|key| cell_text(&row[key]))
                .collect()
        };
        json.as_array()
            .expect("the rows are a list")
            .iter()
            .map(cells_of)
            .collect()
    }
}

/// Formats a cell, which is a string, a list of strings, or null for an unknown value.
fn cell_text(cell: &Value) -> String {
    match cell {
        Value::Array(items) => items.iter().map(cell_text).collect::<Vec<_>>().join(" "),
        cell => cell.as_str().unwrap_or("?").to_owned(),
    }
}

pub fn run(args: &ListArgs, terminal: &Terminal) -> Result<Outcome<ListJson>> {
    if args.python.is_some()
        && !matches!(
            args.topic,
            ListTopic::Torch | ListTopic::Tensorflow | ListTopic::Jax
        )
    {
        return Err(Error::input(
            "--python applies only to torch, tensorflow and jax",
            "leave it out",
        ));
    }
    let constraints = ListConstraints {
        gpus: &args.gpu,
        driver: args.driver.as_deref(),
        cuda: args.cuda.as_deref(),
        os: args.os.as_deref(),
        python: args.python.as_deref(),
    };
    let filter = ListFilter::new(args.name.join(" "), &constraints)?;
    let rows = match args.topic {
        ListTopic::Cuda => ListedRows::Cuda(filter.cuda()),
        ListTopic::Cudnn => ListedRows::Cudnn(filter.cudnn()),
        ListTopic::Gpus => ListedRows::Gpus(filter.gpus()),
        ListTopic::Torch => ListedRows::Framework(filter.framework_builds(Framework::Torch)),
        ListTopic::Tensorflow => {
            ListedRows::Framework(filter.framework_builds(Framework::Tensorflow))
        }
        ListTopic::Jax => ListedRows::Framework(filter.framework_builds(Framework::Jax)),
        ListTopic::Os => ListedRows::Os(filter.systems()),
    };

    let cells = rows.cells();
    if cells.is_empty() {
        terminal.emit(
            Finding::note(Cause::NothingFits, "nothing in the tables fits")
                .with_fix("use fewer filters"),
        );
    } else {
        let heading: Vec<_> = rows
            .columns()
            .iter()
            .map(|key| key.to_uppercase())
            .collect();
        print_table(terminal, &heading, &cells);
    }
    Ok(Outcome::yes_or_no(!cells.is_empty(), ListJson { rows }))
}
