//! The operators, each as a method of [`Flow`](super::Flow).

mod as_of;
mod counts;
mod database;
mod frame;
mod history;
mod iterate;
mod join;
mod left_join;
mod log;
mod map;
mod map_once;
mod module;
mod outputs;
mod program;
mod range_join;
mod reduce;
mod rejects;
mod saved_points;
mod sqlite;
mod sum;
mod timing;
mod top_k;
mod unit;
mod versions;
mod window;

pub use as_of::{Gather, Total};
pub use frame::{Addressed, Restorable, Stateful, to_addressee};
pub use iterate::{Branch, Hop};
pub use map::{Keep, superseded};
pub use outputs::{Outputs, Port};
pub use program::{Blame, Emitter, Program};
pub use reduce::{DocumentReducer, Reduce, Reducer};
pub use sqlite::{PartitionedTable, Partitioning};
pub use top_k::Cut;
pub use window::{Bound, Framed, WindowCall, window_over};
