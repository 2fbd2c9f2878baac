//! The targets' bodies. They live with the tests, which run them on seeded input.

#[path = "../../transport/tests/protocol/hostile/mod.rs"]
pub mod hostile;
#[path = "../../transport/tests/protocol/parts.rs"]
pub mod parts;
#[path = "../../transport/tests/protocol/stored"]
pub mod stored {
    pub mod disk;
    pub mod rig;
    pub mod script;
}
