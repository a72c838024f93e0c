//! The slots that operators read and write by name. The compiler lays its rows out with the same types.

use smallvec::SmallVec;

use super::Row;
use crate::sql::Value;

macro_rules! layout {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name<T> {
            $($(#[$field_meta])* pub $field: T,)*
        }

        impl<T> $name<T> {
            /// How many slots it takes, at the start of a row.
            pub const WIDTH: usize = [$(stringify!($field)),*].len();

            /// Makes each slot from its name, in order.
            #[inline(always)]
            pub fn from_fn(mut slot: impl FnMut(&'static str) -> T) -> Self {
                $name { $($field: slot(stringify!($field)),)* }
            }

            pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> $name<U> {
                $name { $($field: change(self.$field),)* }
            }

            #[inline(always)]
            pub fn slots(self) -> [T; $name::<()>::WIDTH] {
                [$(self.$field),*]
            }
        }

        impl<'a> $name<Value<'a>> {
            #[inline(always)]
            pub fn of(row: Row<'a>) -> Self {
                let mut next = 0;
                $name::from_fn(|_| {
                    next += 1;
                    row.get(next - 1)
                })
            }
        }
    };
}

layout! {
    /// The start of a collection's row, as other derivations read it. Its members follow.
    Header {
        /// The row's key, or its line if it comes from a log.
        identity,
        arrival,
        clock,
    }
}

impl<'a> Header<Value<'a>> {
    /// The slots of `row`, which has `width` of them, with this header in place of its own.
    #[inline]
    pub(crate) fn before(self, row: Row<'a>, width: usize) -> SmallVec<[Value<'a>; 16]> {
        let members = (Self::WIDTH..width).map(|index| row.get(index));
        self.slots().into_iter().chain(members).collect()
    }
}

layout! {
    /// A read by a table derivation that SQLite or a module runs.
    OpaqueRead {
        transform,
        identity,
        arrival,
        time,
        /// The value that confines the read to some rows of the tables, if one does.
        partition,
    }
}

layout! {
    /// What goes with a document that SQLite or a module has published.
    Publication {
        /// The arrival and the time of the read. A log's document has an arrival of its own.
        arrival,
        clock,
        key,
        position,
    }
}

layout! {
    /// The start of a row that enters a table or leaves it. The version that was written follows.
    TableChange {
        position,
        /// 1 as the row enters, and -1 as it leaves.
        sign,
    }
}
