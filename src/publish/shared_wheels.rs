//! Stores compiled wheels in a registry.
