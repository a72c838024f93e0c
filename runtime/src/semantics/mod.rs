//! The rules that both engines follow: keys, clocks, the order of reads, and what a change does.

pub mod arrival;
pub mod change;
pub mod clock;
pub mod key;
pub mod publish;
pub(crate) mod schedule;
