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

pub use as_of::Gather;
pub use frame::{Addressed, Restorable, Stateful, to_addressee};
pub use iterate::{Branch, Hop};
pub use map::superseded;
pub use outputs::{Outputs, Port};
pub use program::Emitter;
pub use window::window_over;
