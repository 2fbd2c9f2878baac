//! The protocol without sockets: hostile input, a seeded simulation, and recorded bytes.

mod compression;
mod fixtures;
mod hostile;
mod neighbours;
mod parts;
mod properties;
mod repeats;
mod retries;
mod seeds;
mod simulation;
mod socket;
mod stored;
mod turns;
