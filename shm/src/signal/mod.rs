//! How one thread or process tells another that there is work, and wakes it.

pub(crate) mod doorbell;
pub(crate) mod ready;
pub(crate) mod spin;
