//! Sets of JSON types.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Types(u8);

impl Types {
    pub const NONE: Types = Types(0);
    pub const NULL: Types = Types(1);
    pub const BOOLEAN: Types = Types(2);
    /// Whole numbers, `1.0` included.
    pub const INTEGER: Types = Types(4);
    pub const FRACTION: Types = Types(8);
    pub const NUMBER: Types = Types(4 | 8);
    pub const STRING: Types = Types(16);
    pub const ARRAY: Types = Types(32);
    pub const OBJECT: Types = Types(64);
    pub const SCALAR: Types = Types(31);
    pub const ANY: Types = Types(127);

    const NAMES: [(&str, Types); 7] = [
        ("array", Types::ARRAY),
        ("boolean", Types::BOOLEAN),
        ("number", Types::NUMBER),
        ("integer", Types::INTEGER),
        ("object", Types::OBJECT),
        ("string", Types::STRING),
        ("null", Types::NULL),
    ];

    pub fn named(name: &str) -> Option<Types> {
        Types::NAMES.iter().find(|(known, _)| *known == name).map(|(_, types)| *types)
    }

    pub fn names(self) -> Vec<&'static str> {
        let mut left = self;
        let mut take = |types: Types| {
            let present = left.contains(types);
            left = if present { left - types } else { left };
            present
        };
        Types::NAMES.iter().filter(|(_, types)| take(*types)).map(|(name, _)| *name).collect()
    }

    pub fn of(value: &Value) -> Types {
        match value {
            Value::Null => Types::NULL,
            Value::Bool(_) => Types::BOOLEAN,
            Value::Number(number) => Types::of_number(number),
            Value::String(_) => Types::STRING,
            Value::Array(_) => Types::ARRAY,
            Value::Object(_) => Types::OBJECT,
        }
    }

    pub fn of_number(number: &Number) -> Types {
        match number.as_f64() {
            Some(float) if float.fract() != 0.0 => Types::FRACTION,
            _ => Types::INTEGER,
        }
    }

    #[inline]
    pub const fn overlaps(self, other: Types) -> bool {
        self.0 & other.0 != 0
    }

    pub const fn contains(self, other: Types) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Types {
    type Output = Types;

    #[inline]
    fn bitor(self, other: Types) -> Types {
        Types(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Types;

    fn bitand(self, other: Types) -> Types {
        Types(self.0 & other.0)
    }
}

impl Sub for Types {
    type Output = Types;

    fn sub(self, other: Types) -> Types {
        Types(self.0 & !other.0)
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Types::NONE => f.write_str("nothing"),
            Types::ANY => f.write_str("anything"),
            _ => f.write_str(&self.names().join(" or ")),
        }
    }
}
