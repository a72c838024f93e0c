//! Folds constants, and removes conversions that the types make needless.

use std::cmp::Ordering;

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::{self, Affinity, Context, Value, document};

use crate::ir::{Binding, Classes, Comparison, Function, Literal, Operator, Scalar};

/// Simplifies one node, whose arguments have been simplified.
pub fn fold(scalar: &mut Scalar, cx: &Context) {
    let folded = match scalar {
        Scalar::Call(function, arguments) => {
            trust_bound_json(function, arguments);
            constant(function, arguments, cx)
                .or_else(|| logic(function, arguments, cx))
                .or_else(|| conversion(function, arguments))
                .or_else(|| constant_arms(function, arguments, cx))
        }
        Scalar::Subquery(query) if query.steps.is_empty() => query.outputs.pop(),
        _ => None,
    };
    if let Some(folded) = folded {
        *scalar = folded;
    }
}

fn literal(scalar: &Scalar) -> Option<Value<'_>> {
    if let Scalar::Literal(literal) = scalar { Some(literal.value()) } else { None }
}

fn constant(function: &Function, arguments: &[Scalar], cx: &Context) -> Option<Scalar> {
    let values: Vec<_> = arguments.iter().map(literal).collect::<Option<_>>()?;
    let value = match (function, &values[..]) {
        (Function::Compare(Comparison::Is, rules), &[a, b]) => rules.is(cx, a, b),
        (Function::Compare(comparison, rules), &[a, b]) => {
            rules.compare(cx, a, test_of(*comparison), b)
        }
        (Function::And, &[a, b]) => sql::and(cx, a, b),
        (Function::Or, &[a, b]) => sql::or(cx, a, b),
        (Function::Not, &[a]) => sql::not(cx, a),
        (Function::Is(truth), &[a]) => (sql::truth(cx, a) == Some(*truth)).into(),
        (Function::Operator(Operator::Add), &[a, b]) => sql::add(cx, a, b),
        (Function::Operator(Operator::Subtract), &[a, b]) => sql::subtract(cx, a, b),
        (Function::Operator(Operator::Multiply), &[a, b]) => sql::multiply(cx, a, b),
        (Function::Cast(to), &[a]) => sql::cast(cx, a, *to),
        (Function::Store(affinity), &[a]) => sql::store(cx, a, *affinity),
        (Function::Child(token), &[a]) => {
            a.bytes().and_then(|json| Pointer::step(json, token)).map_or(Value::Null, Value::Json)
        }
        (Function::Bind(binding), &[a]) => document::bind(cx, a, binding.coercion, "").ok()?,
        (Function::Publish, &[a]) => document::publish(cx, a).ok()?,
        (Function::Embed, &[a]) => document::embed(cx, a).ok()?,
        (Function::Sql(name), &[a]) if name == "json" => sql::functions::json(cx, &[a]).ok()?,
        (Function::UnlessNull, &[a]) => document::unless_null(a),
        _ => return None,
    };
    Some(value.into())
}

/// Moves a function into a CASE whose results are constants, as in `json(iif(x, 'true', 'false'))`.
fn constant_arms(function: &Function, arguments: &[Scalar], cx: &Context) -> Option<Scalar> {
    let [Scalar::Call(Function::Case, parts)] = arguments else { return None };
    let part = |(at, part): (usize, &Scalar)| match at % 2 == 0 && at + 1 < parts.len() {
        true => Some(part.clone()),
        false => constant(function, std::slice::from_ref(part), cx),
    };
    Some(Scalar::Call(Function::Case, parts.iter().enumerate().map(part).collect::<Option<_>>()?))
}

fn test_of(comparison: Comparison) -> fn(Ordering) -> bool {
    match comparison {
        Comparison::Equal | Comparison::Is => Ordering::is_eq,
        Comparison::NotEqual => Ordering::is_ne,
        Comparison::Less => Ordering::is_lt,
        Comparison::LessOrEqual => Ordering::is_le,
        Comparison::Greater => Ordering::is_gt,
        Comparison::GreaterOrEqual => Ordering::is_ge,
    }
}

/// Whether the value is always 0, 1 or NULL.
fn is_truth_value(scalar: &Scalar) -> bool {
    matches!(
        scalar,
        Scalar::Call(
            Function::Compare(..)
                | Function::And
                | Function::Or
                | Function::Not
                | Function::IsNull
                | Function::Is(_)
                | Function::Passes(..),
            _
        )
    )
}

fn logic(function: &Function, arguments: &mut Vec<Scalar>, cx: &Context) -> Option<Scalar> {
    let truth = |scalar: &Scalar| literal(scalar).map(|value| sql::truth(cx, value));
    match (function, &arguments[..]) {
        (Function::And | Function::Or, [a, b]) => {
            let decisive = *function == Function::Or;
            [(a, b), (b, a)].into_iter().find_map(|(known, other)| match truth(known)?? {
                truth if truth == decisive => (!other.may_fail() || std::ptr::eq(known, a))
                    .then(|| Scalar::integer(decisive.into())),
                _ => is_truth_value(other).then(|| other.clone()),
            })
        }
        (Function::Compare(Comparison::Is, _), [value, Scalar::Literal(Literal::Null)]) => {
            logic(&Function::IsNull, &mut vec![value.clone()], cx)
                .or_else(|| Some(value.clone().apply(Function::IsNull)))
        }
        (Function::IsNull, [Scalar::Literal(Literal::Null)]) => Some(Scalar::TRUE),
        (Function::IsNull, [value]) if !value.may_be_null() && !value.may_fail() => {
            Some(Scalar::FALSE)
        }
        (Function::Case, _) => {
            let mut at = 0;
            while at + 1 < arguments.len() {
                match truth(&arguments[at]) {
                    Some(Some(true)) => {
                        arguments.truncate(at + 2);
                        arguments.remove(at);
                    }
                    Some(_) => drop(arguments.drain(at..at + 2)),
                    None => at += 2,
                }
            }
            arguments.pop_if(|_| at == 0)
        }
        (Function::Coalesce, _) => {
            arguments.retain(|argument| *argument != Scalar::NULL);
            arguments.truncate(
                arguments
                    .iter()
                    .position(|argument| !argument.may_be_null())
                    .map_or(usize::MAX, |last| last + 1),
            );
            (arguments.len() <= 1).then(|| arguments.pop().unwrap_or(Scalar::NULL))
        }
        _ => None,
    }
}

fn conversion(function: &mut Function, arguments: &[Scalar]) -> Option<Scalar> {
    // Converting changes nothing where both sides already have the type.
    if let Function::Compare(_, rules) = function {
        let wanted = if rules.affinity == Affinity::Text {
            Classes::TEXT | Classes::JSON
        } else {
            Classes::NUMBER
        };
        if arguments.iter().all(|argument| argument.classes().within(wanted)) {
            rules.affinity = Affinity::Blob;
        }
    }
    let [value] = arguments else { return None };
    let classes = value.classes();
    match (&*function, value) {
        (Function::Mixed(_), _) => Some(value.clone()),
        (Function::Summand, _) if classes.within(Classes::NUMBER) => Some(value.clone()),
        (Function::Plain, _) if !classes.overlaps(Classes::JSON) => Some(value.clone()),
        (Function::Store(_), Scalar::Call(inner, _)) if inner == function => Some(value.clone()),
        (Function::Store(affinity), _) => {
            let unchanged = match affinity {
                Affinity::Blob => Classes::ANY,
                Affinity::Text => Classes::ANY - Classes::NUMBER,
                Affinity::Real => Classes::REAL | Classes::BLOB,
                // An array or an object is never a number.
                _ if is_container(value) => Classes::ANY,
                _ => Classes::INTEGER | Classes::BLOB,
            };
            classes.within(unchanged).then(|| {
                if classes.overlaps(Classes::JSON) {
                    value.clone().apply(Function::Plain)
                } else {
                    value.clone()
                }
            })
        }
        (Function::Publish | Function::Embed, Scalar::Call(Function::Bind(binding), field))
            if survives(function, binding) =>
        {
            let mut field = field[0].clone();
            if binding.facts.types.overlaps(Types::NUMBER) {
                field = field.apply(Function::Rounded);
            }
            if !binding.facts.certain {
                field = field.with(Function::Coalesce, Value::Json(b"null").into());
            }
            Some(field)
        }
        _ => None,
    }
}

fn is_container(scalar: &Scalar) -> bool {
    match scalar {
        Scalar::Call(Function::Bind(binding) | Function::BindJson(binding), _) => {
            (Types::ARRAY | Types::OBJECT | Types::NULL).contains(binding.facts.types)
        }
        Scalar::Call(Function::Sql(name), arguments) if name == "json" => {
            is_container(&arguments[0])
        }
        Scalar::Call(Function::Sql(name), _) => {
            matches!(name.as_str(), "json_array" | "json_object")
        }
        _ => false,
    }
}

/// Whether a field is the same after being bound and then published or embedded.
fn survives(function: &Function, binding: &Binding) -> bool {
    // Publishing parses a string that looks like JSON, and embedding quotes an array or an object.
    let never_json = !binding.facts.may_look_like_json();
    let strings =
        if binding.coercion == Coercion::None && (*function == Function::Embed || never_json) {
            Types::STRING
        } else {
            Types::NONE
        };
    let others = if *function == Function::Publish {
        Types::NUMBER | Types::ARRAY | Types::OBJECT
    } else {
        Types::NONE
    };
    // As a member, the whole document is one level deeper, which may be past the limit.
    (Types::NULL | strings | others).contains(binding.facts.types) && !binding.pointer.is_empty()
}

/// A bound array or object is canonical, so a JSON function need not check it again.
fn trust_bound_json(function: &Function, arguments: &mut [Scalar]) {
    let Function::Sql(name) = function else { return };
    let documents = match name.as_str() {
        "json_patch" => 2,
        "json_array" | "json_object" | "json_quote" => 0,
        _ => usize::from(
            name.starts_with("->")
                || sql::functions::NATIVE
                    .iter()
                    .any(|(native, _)| native == name && name.starts_with("json")),
        ),
    };
    arguments.iter_mut().take(documents).for_each(as_json_document);
}

pub(super) fn as_json_document(argument: &mut Scalar) {
    match argument {
        Scalar::Call(Function::Bind(binding), field) => {
            *argument = Scalar::Call(Function::BindJson(binding.clone()), std::mem::take(field))
        }
        Scalar::Call(Function::Plain, inner) => *argument = inner.remove(0),
        _ => {}
    }
}
