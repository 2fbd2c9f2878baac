//! Sends the bytes of a shared subpartition once, however many of its subscribers a connection carries.
//!
//! Each subscriber has a channel of its own, with its own credit, so one that stalls stops no other. The first
//! to come to some bytes sends them in a *shared* frame, which the receiver retains. Each subscriber then gets a
//! *repeat* frame that points into that. One that is too far behind finds nothing retained, and sends its own.
//!
//! ```text
//! sender                                      receiver
//!   a second subscriber:  retain, up to N ──►   borrows from its budget
//!                                         ◄──   retaining, M
//!   shared, repeat, repeat, ... forget    ──►   holds at most M
//!   no two are left:      retain, 0       ──►   gives all back
//! ```

mod received;
mod sent;

pub(super) use received::RetainedBodies;
pub(super) use sent::{Repeat, SentBodies};
