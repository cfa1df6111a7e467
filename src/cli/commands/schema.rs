//! `cudabox schema` prints the JSON Schema of recipes.
//!
//! A recipe is the YAML file that describes an image.

use serde::Serialize;

use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::recipe;

#[derive(Serialize)]
pub struct SchemaJson {
    schema: String,
}

pub fn run(terminal: &Terminal) -> Outcome<SchemaJson> {
    let schema = recipe::schema();
    terminal.print_result(&schema);
    Outcome::success(SchemaJson { schema })
}
