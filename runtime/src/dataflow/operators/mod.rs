//! The operators, each as a method of [`Flow`](super::Flow).

mod as_of;
mod counts;
mod database;
mod frame;
mod history;
mod join;
mod log;
mod map;
mod map_once;
mod outputs;
mod program;
mod python;
mod reduce;
mod rejects;
mod sqlite;
mod sum;
mod timing;
mod versions;

pub use as_of::{Gather, Total, unpack};
pub use frame::{Addressed, Restorable, Stateful, to_addressee};
pub use map::{Keep, superseded};
pub use outputs::{Outputs, Port};
pub use program::{Blame, Emitter, Program};
pub use reduce::{DocumentReducer, Reduce, Reducer};
pub use sqlite::Partitioning;
