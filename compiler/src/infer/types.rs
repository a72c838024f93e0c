//! The JSON types of a view's fields.

use std::collections::BTreeMap;
use std::ops::BitOr;

use flowc_runtime::json::{Format, Types};
use flowc_runtime::spec::FieldForm;
use flowc_runtime::sql::Affinity;

use super::Inference;
use crate::ir::{Classes, ColumnId, Definitions, Function, Literal, Operator, Query, Scalar, Step};

/// What a value would be published as. Only one that is passed through can be a boolean.
#[derive(Clone, Copy, PartialEq)]
pub struct FieldType {
    pub types: Types,
    pub format: Option<Format>,
    /// The types of its items, if it is an array.
    pub items: Types,
    /// Its affinity depends on SQLite's plan.
    is_mixed: bool,
}

/// Text that is computed is published as an array or an object if it reads as one.
fn any_text() -> Types {
    Types::STRING | Types::ARRAY | Types::OBJECT
}

impl From<Types> for FieldType {
    fn from(types: Types) -> FieldType {
        let items = if types.overlaps(any_text()) { Types::ANY } else { Types::NONE };
        FieldType { types, format: None, items, is_mixed: false }
    }
}

impl BitOr for FieldType {
    type Output = FieldType;

    fn bitor(self, other: FieldType) -> FieldType {
        let format = match [self, other].map(|each| each.types.overlaps(Types::STRING)) {
            [true, true] => self.format.filter(|_| self.format == other.format),
            _ => self.format.or(other.format),
        };
        FieldType {
            types: self.types | other.types,
            format,
            items: self.items | other.items,
            is_mixed: self.is_mixed || other.is_mixed,
        }
    }
}

impl FieldType {
    pub fn new(types: Types, format: Option<Format>, items: Types) -> FieldType {
        FieldType {
            format: format.filter(|_| types.overlaps(Types::STRING)),
            items,
            ..types.into()
        }
    }

    /// Whether it is always NULL or one of `types`.
    pub fn is(self, types: Types) -> bool {
        (types | Types::NULL).contains(self.types)
    }

    pub fn form(self) -> FieldForm {
        match self.types - Types::NULL {
            Types::BOOLEAN => FieldForm::Boolean,
            Types::STRING => FieldForm::Text,
            _ => FieldForm::Computed,
        }
    }

    /// The type that remains when the value is computed, rather than passed through from a source.
    #[must_use]
    pub fn computed(self) -> FieldType {
        let is_text = self.types.overlaps(Types::STRING) && self.format.is_none();
        if is_text { self.without_booleans() | any_text().into() } else { self.without_booleans() }
    }

    fn without_booleans(self) -> FieldType {
        let integer =
            if self.types.overlaps(Types::BOOLEAN) { Types::INTEGER } else { Types::NONE };
        FieldType { types: (self.types - Types::BOOLEAN) | integer, ..self }
    }

    /// The type of the field, which is published in its [`form`](Self::form).
    #[must_use]
    pub fn published(self) -> FieldType {
        if self.form() == FieldForm::Computed { self.computed() } else { self }
    }
}

/// The result of one of SQLite's functions, unless it is NULL.
fn of_function(name: &str, arguments: &[FieldType]) -> FieldType {
    let is_among = |names: &str| names.split(' ').any(|known| known == name);
    match name {
        "abs" => arithmetic(arguments).into(),
        "unixepoch" if arguments.len() <= 1 => Types::INTEGER.into(),
        "json_array" => Types::ARRAY.into(),
        "json_object" => Types::OBJECT.into(),
        _ if is_among("decimal_add decimal_mul decimal_sub") => {
            FieldType::new(Types::STRING, Some(Format::Number), Types::NONE)
        }
        _ if is_among(
            "decimal_cmp glob instr json_array_length json_valid length like octet_length random sign unicode",
        ) =>
        {
            Types::INTEGER.into()
        }
        _ if is_among("julianday round unixepoch") => Types::NUMBER.into(),
        _ if is_among("date datetime hex json_type quote time timediff typeof") => {
            Types::STRING.into()
        }
        _ if is_among(
            "-> char concat concat_ws format json json_insert json_patch json_remove json_replace json_set",
        ) || is_among(
            "lower ltrim printf replace rtrim strftime substr substring trim upper",
        ) =>
        {
            any_text().into()
        }
        _ => (Types::ANY - Types::BOOLEAN).into(),
    }
}

/// Integers that overflow become floats, but whole ones, which JSON takes for integers.
fn arithmetic(operands: &[FieldType]) -> Types {
    let are_whole = operands.iter().all(|operand| operand.is(Types::INTEGER | Types::BOOLEAN));
    if are_whole { Types::INTEGER } else { Types::NUMBER | Types::NULL }
}

fn type_of(scalar: &Scalar, columns: &BTreeMap<ColumnId, FieldType>) -> FieldType {
    let (function, arguments) = match scalar {
        Scalar::Literal(Literal::Null) => return Types::NULL.into(),
        Scalar::Literal(Literal::Integer(_)) => return Types::INTEGER.into(),
        Scalar::Literal(Literal::Real(_)) => return Types::NUMBER.into(),
        Scalar::Literal(Literal::Text(text)) if !matches!(text[..], [b'[' | b'{', ..]) => {
            return Types::STRING.into();
        }
        Scalar::Literal(Literal::Text(_)) => return any_text().into(),
        Scalar::Literal(_) => return Types::ANY.into(),
        Scalar::Column(column) => {
            return columns.get(column).copied().unwrap_or(Types::NONE.into());
        }
        Scalar::Subquery(query) => {
            let has_row =
                matches!(&query.steps[..], [Step::Aggregate { keys, .. }] if keys.is_empty());
            return type_of(&query.outputs[0], columns)
                | if has_row { Types::NONE } else { Types::NULL }.into();
        }
        Scalar::Call(function, arguments) => (function, arguments),
    };
    let each: Vec<_> = arguments.iter().map(|argument| type_of(argument, columns)).collect();
    let any_of = |options: &mut dyn Iterator<Item = &FieldType>| {
        options.fold(Types::NONE.into(), |all: FieldType, own| all | *own)
    };
    let all = any_of(&mut each.iter());
    let strict = |types: Types| FieldType::from(types | all.types & Types::NULL);
    let own = match function {
        Function::Plain | Function::Summed => return all,
        Function::Mixed(_) => return FieldType { is_mixed: true, ..all },
        Function::Case => any_of(&mut each.iter().skip(1).step_by(2).chain(each.last())),
        Function::Coalesce if each.iter().any(|own| !own.types.overlaps(Types::NULL)) => {
            FieldType { types: all.types - Types::NULL, ..all }
        }
        Function::Coalesce => all,
        Function::NullIf(_) => each[0] | Types::NULL.into(),
        Function::Least(_) | Function::Greatest(_) => all.without_booleans(),
        // This stands for a `value` of `json_each`.
        Function::Child(_) if all.is(Types::ARRAY) => FieldType::from(all.items),
        Function::Operator(Operator::Concatenate) | Function::Cast(Affinity::Text) => {
            strict(any_text())
        }
        Function::Operator(Operator::Divide | Operator::Remainder)
            if !matches!(arguments[1], Scalar::Literal(Literal::Integer(1..))) =>
        {
            (arithmetic(&each) | Types::NULL).into()
        }
        Function::Operator(
            Operator::Add
            | Operator::Subtract
            | Operator::Multiply
            | Operator::Divide
            | Operator::Remainder,
        )
        | Function::Summand => strict(arithmetic(&each)),
        Function::IsNull | Function::Is(_) => Types::INTEGER.into(),
        Function::Operator(_)
        | Function::Compare(..)
        | Function::And
        | Function::Between
        | Function::Or
        | Function::Not
        | Function::Cast(Affinity::Integer) => strict(Types::INTEGER),
        Function::Cast(Affinity::Real | Affinity::Numeric) => strict(Types::NUMBER),
        Function::Sql(name) | Function::Volatile(name) => {
            of_function(name, &each) | Types::NULL.into()
        }
        _ => Types::ANY.into(),
    };
    FieldType { is_mixed: false, ..own }
}

pub fn of_columns(
    query: &Query,
    mut given: BTreeMap<ColumnId, FieldType>,
) -> BTreeMap<ColumnId, FieldType> {
    let (mut definitions, mut mixed) = (Definitions::of(query), Vec::new());
    let mut on_step = |step: &Step| match step {
        Step::Each { tree: false, arguments, columns, .. } if arguments.len() == 1 => {
            definitions.add(columns[1], arguments[0].clone().apply(Function::Child(String::new())));
            given.extend(columns.iter().map(|column| {
                (*column, if *column == columns[1] { Types::NONE } else { Types::ANY }.into())
            }));
        }
        Step::Each { columns, .. } | Step::Unpack { columns, .. } => {
            given.extend(columns.iter().map(|column| (*column, Types::ANY.into())))
        }
        _ => {}
    };
    query.walk(&mut on_step, &mut |scalar| {
        mixed.extend(if let Scalar::Call(Function::Mixed(_), value) = scalar {
            value[0].column()
        } else {
            None
        })
    });
    // A recursive SELECT uses a column before it is known to be mixed.
    for column in mixed {
        given.entry(column).or_insert(Types::NONE.into()).is_mixed = true;
    }
    definitions.solve(given, |own, value, all| {
        own.copied().unwrap_or(Types::NONE.into()) | type_of(value, all)
    })
}

impl Inference<'_> {
    pub(super) fn type_of(&self, scalar: &Scalar) -> FieldType {
        type_of(scalar, &self.types)
    }

    pub fn output_types(&self) -> Vec<FieldType> {
        self.query.outputs.iter().map(|output| self.type_of(output)).collect()
    }

    /// Whether an affinity that depends on SQLite's plan could change a value, or a comparison.
    pub fn shows_mixed_affinity(&self) -> bool {
        let are_all =
            |values: &[Scalar], types| values.iter().all(|value| self.type_of(value).is(types));
        self.query.has(|part| match part {
            Scalar::Call(Function::Mixed(Affinity::Text), value) => !are_all(value, any_text()),
            Scalar::Call(Function::Mixed(Affinity::Real), value) => {
                !self.classes.of(&value[0]).within(Classes::REAL)
            }
            Scalar::Call(Function::Mixed(_), value) => {
                !are_all(value, Types::INTEGER | Types::BOOLEAN)
            }
            Scalar::Call(Function::Compare(..), sides)
                if sides.iter().any(|side| self.type_of(side).is_mixed) =>
            {
                !are_all(sides, any_text()) && !are_all(sides, Types::NUMBER | Types::BOOLEAN)
            }
            _ => false,
        })
    }
}
