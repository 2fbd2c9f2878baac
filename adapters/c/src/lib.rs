//! Tidegate's C interface. The doc comments here become those of `tidegate.h`.
//!
//! A handle arrives as an `Option` of a reference or a box, which has the layout of a C pointer. All
//! other memory of the caller is read through `borrowed`. The two places that keep a borrow from one
//! call to the next use `lender`.

mod borrowed;
mod code;
mod event;
mod gate;
mod handle;
mod input;
mod lender;
mod node;
mod options;
mod partition;
mod reader;
mod stage;
mod state;
mod stored;
mod task_events;
mod text;
mod write;
