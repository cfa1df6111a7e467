//! Reads the recipe and the lock that an image stores.
