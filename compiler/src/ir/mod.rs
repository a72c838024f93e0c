//! The bound IR: what a statement means, with every name, affinity and collation resolved.
//!
//! A relation is a list of [`Step`]s, each applied to every row of those before it, starting from
//! one row with no columns. Column ids are unique, so a correlated subquery is just one that uses
//! a column from outside.

mod check;
mod definitions;
mod display;
mod facts;
mod unsupported;
mod visit;
mod window;
mod write;

use flowc_runtime::json::{Format, Types};
use flowc_runtime::spec::dataflow::Header;
use flowc_runtime::spec::{Coercion, CollectionId};
use flowc_runtime::sql::{Affinity, Aggregate, Collation, Rules, SortKey, Value};

pub use check::{Check, asserts};
pub use definitions::{ColumnClasses, Definitions};
pub use display::show_reducer;
pub use facts::{Classes, is_ordered};
pub use unsupported::{Lowered, Unsupported, unsupported};
pub use visit::{ColumnSet, defined, substitute};
pub use window::WindowCalls;
pub use write::{Present, Write};

/// The terms of an ORDER BY.
pub type Order = Vec<(Scalar, SortKey)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ColumnId(usize);

/// A part of a collection's document that a derivation reads. A row has them in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attribute {
    /// The document's key, or its line if the collection is a log.
    Identity,
    Arrival,
    Clock,
    Member(String),
    /// A member as the number or the text that it is bound as.
    Decoded(String, Coercion),
    Document,
}

impl Attribute {
    pub const HEADER: Header<Attribute> = Header {
        identity: Attribute::Identity,
        arrival: Attribute::Arrival,
        clock: Attribute::Clock,
    };

    pub fn member(&self) -> Option<&str> {
        match self {
            Attribute::Member(name) | Attribute::Decoded(name, _) => Some(name),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// Which part of a document the column holds, if it comes straight from a collection.
    pub attribute: Option<Attribute>,
    /// What validation has established about the field, if the column holds one.
    pub facts: Option<Facts>,
    /// What its values can be, as far as its definition does not show that.
    pub classes: Classes,
}

impl Column {
    pub fn named(name: &str) -> Column {
        Column { name: name.to_owned(), attribute: None, facts: None, classes: Classes::ANY }
    }
}

#[derive(Default)]
pub struct Columns(Vec<Column>);

impl Columns {
    pub fn add(&mut self, name: &str) -> ColumnId {
        self.add_column(Column::named(name))
    }

    pub fn add_attribute(&mut self, attribute: Attribute, facts: Option<Facts>) -> ColumnId {
        let named = Column::named(match &attribute {
            Attribute::Identity => "identity",
            Attribute::Arrival => "arrival",
            Attribute::Clock => "clock",
            Attribute::Document => "source",
            Attribute::Member(name) | Attribute::Decoded(name, _) => name,
        });
        self.add_column(Column { attribute: Some(attribute), facts, ..named })
    }

    pub fn narrow(&mut self, column: ColumnId, classes: Classes) {
        self.0[column.0].classes = classes;
    }

    pub fn add_column(&mut self, column: Column) -> ColumnId {
        self.0.push(column);
        ColumnId(self.0.len() - 1)
    }
}

impl std::ops::Index<ColumnId> for Columns {
    type Output = Column;

    fn index(&self, id: ColumnId) -> &Column {
        &self.0[id.0]
    }
}

/// What validation has established about a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Facts {
    pub types: Types,
    pub format: Option<Format>,
    /// True if the field is never absent.
    pub certain: bool,
    /// The types of its items, if it is an array.
    pub items: Types,
    /// True if the field allows no fractions, and so a whole number in it is never written as
    /// `1.0`.
    pub settled: bool,
}

impl Facts {
    pub const NONE: Facts = Facts {
        types: Types::ANY,
        format: None,
        certain: false,
        items: Types::ANY,
        settled: false,
    };
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Literal {
    Null,
    Integer(i64),
    /// A float's bits, so that literals can be compared and hashed.
    Real(u64),
    Text(Vec<u8>),
    Json(Vec<u8>),
    Blob(Vec<u8>),
}

impl Literal {
    pub fn value(&self) -> Value<'_> {
        match self {
            Literal::Null => Value::Null,
            Literal::Integer(integer) => Value::Integer(*integer),
            Literal::Real(bits) => Value::Real(f64::from_bits(*bits)),
            Literal::Text(text) => Value::Text(text),
            Literal::Json(text) => Value::Json(text),
            Literal::Blob(blob) => Value::Blob(blob),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scalar {
    Literal(Literal),
    Column(ColumnId),
    Call(Function, Vec<Scalar>),
    /// The one output of the query's first row, or NULL.
    Subquery(Box<Query>),
}

impl From<Value<'_>> for Scalar {
    fn from(value: Value<'_>) -> Scalar {
        Scalar::Literal(value.into())
    }
}

impl From<Value<'_>> for Literal {
    fn from(value: Value<'_>) -> Literal {
        match value {
            Value::Null => Literal::Null,
            Value::Integer(integer) => Literal::Integer(integer),
            Value::Real(real) => Literal::Real(real.to_bits()),
            Value::Text(text) => Literal::Text(text.to_vec()),
            Value::Json(text) => Literal::Json(text.to_vec()),
            Value::Blob(blob) => Literal::Blob(blob.to_vec()),
        }
    }
}

impl From<ColumnId> for Scalar {
    fn from(column: ColumnId) -> Scalar {
        Scalar::Column(column)
    }
}

impl Scalar {
    pub const NULL: Scalar = Scalar::Literal(Literal::Null);
    pub const FALSE: Scalar = Scalar::integer(0);
    pub const TRUE: Scalar = Scalar::integer(1);

    pub const fn integer(integer: i64) -> Scalar {
        Scalar::Literal(Literal::Integer(integer))
    }

    pub fn json(value: &serde_json::Value) -> Scalar {
        Value::Json(&flowc_runtime::json::to_text(value)).into()
    }

    #[must_use]
    pub fn apply(self, function: Function) -> Scalar {
        Scalar::Call(function, vec![self])
    }

    #[must_use]
    pub fn with(self, function: Function, other: Scalar) -> Scalar {
        Scalar::Call(function, vec![self, other])
    }

    #[must_use]
    pub fn equals(self, other: Scalar) -> Scalar {
        self.with(Function::Compare(Comparison::Equal, Rules::PLAIN), other)
    }

    #[must_use]
    pub fn not_null(self) -> Scalar {
        self.apply(Function::IsNull).apply(Function::Not)
    }

    pub fn all(conditions: impl IntoIterator<Item = Scalar>) -> Scalar {
        conditions
            .into_iter()
            .reduce(|all, next| all.with(Function::And, next))
            .unwrap_or(Scalar::TRUE)
    }

    pub fn any(conditions: impl IntoIterator<Item = Scalar>) -> Scalar {
        conditions
            .into_iter()
            .reduce(|any, next| any.with(Function::Or, next))
            .unwrap_or(Scalar::FALSE)
    }

    pub fn choose(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar {
        Scalar::Call(Function::Case, vec![condition, then, otherwise])
    }

    /// Bytes that sort as rows do by `order`.
    pub fn sort_key(order: impl IntoIterator<Item = (Scalar, SortKey)>) -> Scalar {
        let (values, keys) = order.into_iter().unzip();
        Scalar::Call(Function::SortKey(keys), values)
    }

    pub fn exists(steps: Vec<Step>) -> Scalar {
        Scalar::Subquery(Box::new(Query { steps, outputs: vec![Scalar::TRUE] }))
            .with(Function::Coalesce, Scalar::FALSE)
    }

    /// The arguments, if this is a call of `function`.
    pub fn call_of(&self, function: &Function) -> Option<&[Scalar]> {
        if let Scalar::Call(called, arguments) = self
            && called == function
        {
            Some(arguments)
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    BitAnd,
    BitOr,
    BitNot,
    ShiftLeft,
    ShiftRight,
    Concatenate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Is,
}

/// How a field becomes a parameter's value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Binding {
    pub coercion: Coercion,
    /// The field's JSON pointer, for error messages.
    pub pointer: String,
    pub facts: Facts,
}

/// One part of a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Number,
    Time,
    Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Function {
    Operator(Operator),
    Compare(Comparison, Rules),
    And,
    /// The AND of the two comparisons of a BETWEEN, which SQLite evaluates in their own way.
    Between,
    Or,
    Not,
    IsNull,
    /// `IS TRUE` or `IS FALSE`.
    Is(bool),
    /// Conditions and results in pairs, then the result otherwise.
    Case,
    Coalesce,
    Cast(Affinity),
    /// The value as a column of this affinity holds it.
    Store(Affinity),
    /// The value without the JSON subtype.
    Plain,
    NullIf(Collation),
    Least(Collation),
    Greatest(Collation),
    /// One of SQLite's functions.
    Sql(String),
    /// A function whose result may differ from call to call, such as `random()`.
    Volatile(String),
    /// Stops the run with this message.
    Fail(String),

    /// Its argument, which is known to have one of these classes.
    Within(Classes),
    /// Its argument, which has this affinity in some of SQLite's plans and none in others. A view that
    /// could show the difference is not lowered.
    Mixed(Affinity),
    /// Evaluates its argument, in case that fails, and gives true.
    Evaluate,
    /// Bytes that are equal exactly when the arguments are, or NULL if any is.
    MatchKey(Vec<Collation>),
    /// Bytes that sort as the arguments do.
    SortKey(Vec<SortKey>),
    /// A list of one row, for a [`Step::Unpack`]. Two are equal only if their values are the very same.
    List,
    /// The number that a sum adds for a value.
    Summand,
    /// An operator's `sum`, which fails here if it has overflowed.
    Summed,
    /// Gives true, or fails if a view has more than one row for a key.
    OnlyRow,

    // A member or an item of a field. This function and those below it work on fields, which are
    // JSON values as canonical text, or NULL if absent.
    Child(String),
    /// What a typed slot holds for a field. Either kind of binding takes that in place of the field.
    Decode(Coercion),
    Bind(Binding),
    /// Binding as the document argument of a JSON function.
    BindJson(Binding),
    /// Gives true, or fails if the field cannot be bound as a parameter.
    Bindable(String),
    PublishedAt,
    /// The field that a result column becomes.
    Publish,
    /// The document that a statement's only column becomes.
    PublishDocument,
    /// A field as binding and publishing leave it: a number with too many digits becomes a float.
    Rounded,
    /// The field that a value inside `json_object` becomes.
    Embed,
    UnlessNull,
    /// An object, with these members set to the other arguments.
    Splice(Vec<String>),
    Key,
    /// Whether a field is absent, or plainly has one of these types.
    HasType(Types),
    /// Whether a field passes the plan's check with this number.
    Passes(CollectionId, usize),
    /// These give their document, or stop the run if it is invalid.
    Accept(CollectionId),
    CheckReduced(CollectionId),
    CheckReadable(CollectionId),
    /// Bytes that sort as the arguments do.
    Position(Vec<Part>),
    RowArrival,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    pub steps: Vec<Step>,
    pub outputs: Vec<Scalar>,
}

impl Step {
    /// Adds a column whose failure counts only if it is used.
    pub fn lazy(column: ColumnId, value: Scalar) -> Step {
        Step::Let { column, value, eager: false }
    }
}

/// One step of a query within a single document. No step keeps state from one document to the next.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Keeps the rows for which it is true. As in SQLite, NULL drops the row.
    Filter(Scalar),
    /// Adds a column. Unless it is `eager`, a failure counts only if the column is used.
    Let {
        column: ColumnId,
        value: Scalar,
        eager: bool,
    },
    /// The rows of `json_each`, or of `json_tree`.
    Each {
        tree: bool,
        arguments: Vec<Scalar>,
        columns: Vec<ColumnId>,
        /// Each item as a field, if the argument is known to be a document's array or NULL.
        item: Option<ColumnId>,
    },
    /// The rows of a derivation's table, in an order that SQL leaves open. Lowering removes it.
    Scan {
        table: usize,
        columns: Vec<ColumnId>,
    },
    /// The rows of a list that a stateful operator attached. If they are not `ordered`, their order
    /// need not be SQLite's, even after a Sort around them.
    Unpack {
        list: Scalar,
        columns: Vec<ColumnId>,
        ordered: bool,
    },
    /// The rows of the steps, or else one row of NULLs: the right side of a left join.
    Optional(Vec<Step>),
    Union {
        branches: Vec<Query>,
        columns: Vec<ColumnId>,
    },
    /// One row for each group, in key order. With no keys, exactly one row.
    Aggregate {
        input: Vec<Step>,
        keys: Vec<(ColumnId, Scalar, SortKey)>,
        calls: Vec<AggregateCall>,
    },
    /// The first row with each combination of values.
    Distinct {
        input: Vec<Step>,
        values: Vec<(Scalar, SortKey)>,
    },
    /// Ties keep their order.
    Sort {
        input: Vec<Step>,
        keys: Vec<(Scalar, SortKey)>,
    },
    Limit {
        input: Vec<Step>,
        count: Scalar,
        offset: Scalar,
    },
    /// Adds the results of window functions. It leaves the rows in no order that SQL promises.
    Window {
        input: Vec<Step>,
        partition: Order,
        order: Order,
        calls: WindowCalls,
    },
    /// The rows of `initial`, and those that `branches` make of each row so far, which they see as
    /// `columns`. Under UNION a row counts once, and is compared by these `distinct` keys.
    Recursive {
        initial: Vec<Query>,
        branches: Vec<Query>,
        columns: Vec<ColumnId>,
        distinct: Option<Vec<SortKey>>,
    },
    /// Adds each row's place, from zero.
    Number {
        input: Vec<Step>,
        column: ColumnId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AggregateCall {
    pub column: ColumnId,
    pub function: Aggregate,
    pub arguments: Vec<Scalar>,
    pub distinct: Option<Collation>,
    pub filter: Scalar,
    /// The call's own ORDER BY. Only a view's call over a table keeps one. For any other call, the
    /// input is sorted instead.
    pub order: Order,
}

impl AggregateCall {
    /// A call on every row.
    pub fn new(column: ColumnId, function: Aggregate, arguments: Vec<Scalar>) -> AggregateCall {
        AggregateCall {
            column,
            function,
            arguments,
            distinct: None,
            filter: Scalar::TRUE,
            order: Vec::new(),
        }
    }

    /// Whether its result has the rows in the order in which they come.
    pub fn lists_rows(&self) -> bool {
        matches!(
            self.function,
            Aggregate::GroupConcat | Aggregate::JsonArray | Aggregate::JsonObject
        )
    }

    /// What a row gives an operator that keeps the result up to date, and passes over NULL.
    pub fn term(&self) -> Scalar {
        let value = self.arguments.first().cloned().unwrap_or(Scalar::TRUE);
        let term = match self.function {
            Aggregate::Sum | Aggregate::Total | Aggregate::Average => {
                value.apply(Function::Summand)
            }
            Aggregate::DecimalSum => value.with(Function::Coalesce, Scalar::integer(0)),
            _ if self.lists_rows() => Scalar::Call(Function::List, self.arguments.clone()),
            _ => value,
        };
        if self.filter == Scalar::TRUE {
            term
        } else {
            Scalar::choose(self.filter.clone(), term, Scalar::NULL)
        }
    }
}
