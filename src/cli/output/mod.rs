//! Prints the results that several commands share, and defines their JSON.

pub mod checks;
pub mod matrix;
pub mod table;
