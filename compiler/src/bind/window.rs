//! Binds window functions. Each becomes one or more frames that the runtime can slide, and an
//! expression over their results.

use flowc_runtime::spec::dataflow::{Bound, Framed, WindowCall};
use flowc_runtime::sql::{Affinity, Aggregate, Rules, SortKey, Value};
use sqlparser::ast::{
    self, NamedWindowExpr, WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};

use super::call::aggregate_named;
use super::expression::derived;
use super::{Binder, Subtype, Typed};
use crate::ir::{
    AggregateCall, Comparison, Function, Literal, Lowered, Operator, Order, Query, Scalar, Step,
    Unsupported, WindowCalls, unsupported,
};

/// The calls of one SELECT that share a partitioning and an order.
#[derive(Clone)]
pub struct Windowed {
    partition: Order,
    order: Order,
    calls: WindowCalls,
}

impl Windowed {
    pub fn scalars_mut(&mut self) -> impl Iterator<Item = &mut Scalar> {
        self.partition
            .iter_mut()
            .chain(&mut self.order)
            .map(|(key, _)| key)
            .chain(self.calls.iter_mut())
    }

    pub fn over(self, input: Vec<Step>) -> Step {
        Step::Window { input, partition: self.partition, order: self.order, calls: self.calls }
    }
}

type Frame = [Bound<Scalar>; 2];

const WHOLE_PARTITION: Frame = [Bound::Unbounded, Bound::Unbounded];

fn operation(left: &Scalar, operator: Operator, right: &Scalar) -> Scalar {
    left.clone().with(Function::Operator(operator), right.clone())
}

fn is_less(left: &Scalar, right: &Scalar) -> Scalar {
    left.clone().with(Function::Compare(Comparison::Less, Rules::PLAIN), right.clone())
}

/// The number of rows or groups that an argument or a bound gives. SQLite fails on other constants.
fn distance(value: &Scalar, least: i64) -> Lowered<i64> {
    match value {
        Scalar::Literal(Literal::Integer(distance)) if (least..1 << 60).contains(distance) => {
            Ok(*distance)
        }
        _ => Err(Unsupported::new(
            "one of its window functions has a distance that is not a plain number",
        )
        .rewrite("write the number itself, and `lead` for a negative `lag`")),
    }
}

/// Computes `ntile` for the row with this `number`, counted from 1. The first buckets are one row
/// larger than the rest.
fn bucket(number: &Scalar, rows: &Scalar, buckets: &Scalar) -> Scalar {
    use Operator::{Add, Divide, Multiply, Remainder, Subtract};
    let (place, small) =
        (operation(number, Subtract, &Scalar::TRUE), operation(rows, Divide, buckets));
    let (large, large_ones) =
        (operation(&small, Add, &Scalar::TRUE), operation(rows, Remainder, buckets));
    let is_in_large = is_less(&place, &operation(&large_ones, Multiply, &large));
    let in_small = operation(&operation(&place, Subtract, &large_ones), Divide, &small);
    operation(
        &Scalar::choose(is_in_large, operation(&place, Divide, &large), in_small),
        Add,
        &Scalar::TRUE,
    )
}

impl Binder<'_> {
    /// Resolves a window, including what it inherits from named windows.
    fn window_spec(&mut self, window: &WindowType) -> Lowered<WindowSpec> {
        let (name, own) = match window {
            WindowType::NamedWindow(name) => (Some(name), None),
            WindowType::WindowSpec(own) => (own.window_name.as_ref(), Some(own)),
        };
        let mut named = self.scope().named_windows.iter().rev();
        let base = named
            .find(|each| name.is_some_and(|name| each.0.value.eq_ignore_ascii_case(&name.value)));
        let mut spec = match (base.map(|each| each.1.clone()), own) {
            // SQLite lets a definition name only an earlier one, so this ends.
            (Some(NamedWindowExpr::WindowSpec(base)), _)
                if base
                    .window_name
                    .as_ref()
                    .is_none_or(|its| self.is_defined_before(its, name)) =>
            {
                self.window_spec(&WindowType::WindowSpec(base))?
            }
            (None, Some(own)) if name.is_none() => return Ok(own.clone()),
            _ => return unsupported("it names a window in a way that only SQLite knows"),
        };
        if let Some(own) = own {
            spec.order_by.extend(own.order_by.clone());
            spec.window_frame.clone_from(&own.window_frame);
        }
        Ok(spec)
    }

    fn is_defined_before(&mut self, earlier: &ast::Ident, later: Option<&ast::Ident>) -> bool {
        let all = &self.scope().named_windows;
        let place = |name: &ast::Ident| {
            all.iter().rposition(|each| each.0.value.eq_ignore_ascii_case(&name.value))
        };
        place(earlier) < later.and_then(place)
    }

    fn frame_bound(
        &mut self,
        units: WindowFrameUnits,
        bound: &WindowFrameBound,
        order: &Order,
    ) -> Lowered<Bound<Scalar>> {
        let (offset, sign) = match bound {
            WindowFrameBound::CurrentRow if units == WindowFrameUnits::Rows => {
                return Ok(Bound::Rows(0));
            }
            WindowFrameBound::CurrentRow => return Ok(Bound::Groups(0)),
            WindowFrameBound::Preceding(Some(offset)) => (offset, -1),
            WindowFrameBound::Following(Some(offset)) => (offset, 1),
            _ => return Ok(Bound::Unbounded),
        };
        let offset = crate::simplify::folded(self.scalar(offset)?, self.constants);
        match (units, &order[..]) {
            (WindowFrameUnits::Rows, _) => Ok(Bound::Rows(sign * distance(&offset, 0)?)),
            (WindowFrameUnits::Range, [(value, key)]) => {
                if !matches!(offset, Scalar::Literal(Literal::Real(bits)) if f64::from_bits(bits) >= 0.0)
                {
                    distance(&offset, 0)?;
                }
                // An offset applies only to numbers, which are the only values that sort before
                // text.
                let moved = operation(
                    value,
                    if key.descending { Operator::Subtract } else { Operator::Add },
                    &offset,
                );
                let shifted =
                    Scalar::choose(is_less(value, &Value::Text(b"").into()), moved, value.clone());
                let shifted = Scalar::sort_key([(shifted, *key)]);
                Ok(if sign < 0 { Bound::Preceding(shifted) } else { Bound::Following(shifted) })
            }
            _ => Ok(Bound::Groups(sign * distance(&offset, 0)?)),
        }
    }

    /// The column that has the result of a call over `window`.
    fn slide(
        &mut self,
        name: &str,
        window: &Windowed,
        function: Framed,
        value: Scalar,
        mut frame: Frame,
    ) -> Scalar {
        let mut window = window.clone();
        if matches!(function, Framed::Total(_)) {
            if window.order.is_empty() && frame == [Bound::Unbounded, Bound::Groups(0)] {
                frame = WHOLE_PARTITION;
            }
            window.order.retain(|_| frame != WHOLE_PARTITION);
        }
        let ([start, end], fresh) = (frame, self.columns.add(name));
        let (call, all) = (WindowCall { function, value, start, end }, &mut self.scope().windows);
        let at = all
            .iter()
            .position(|own| (&own.partition, &own.order) == (&window.partition, &window.order));
        let at = at.unwrap_or_else(|| {
            all.push(window);
            all.len() - 1
        });
        let calls = &mut all[at].calls.0;
        let known = calls.iter().find(|(_, own)| *own == call).map(|(column, _)| *column);
        calls.extend(known.is_none().then_some((fresh, call)));
        known.unwrap_or(fresh).into()
    }

    pub(super) fn window_function(
        &mut self,
        name: &str,
        arguments: &[Typed],
        filter: Scalar,
        over: &WindowType,
    ) -> Lowered<Typed> {
        let spec = self.window_spec(over)?;
        let partition = self.expressions(&spec.partition_by)?.into_iter();
        let partition = partition
            .map(|key| (key.scalar.clone(), SortKey::ascending(key.collation())))
            .collect();
        let window = Windowed {
            partition,
            order: self.order_terms(&spec.order_by, &[])?,
            calls: WindowCalls::default(),
        };
        let ast::WindowFrame { units, start_bound, end_bound } =
            spec.window_frame.unwrap_or_default();
        let end_bound = end_bound.unwrap_or(WindowFrameBound::CurrentRow);
        let frame = [
            self.frame_bound(units, &start_bound, &window.order)?,
            self.frame_bound(units, &end_bound, &window.order)?,
        ];
        if self.volatile {
            return unsupported(
                "it uses a window function together with random() or the current time",
            );
        }
        let mut values: Vec<_> = arguments.iter().map(|argument| argument.scalar.clone()).collect();
        let aggregate = aggregate_named(name, arguments);
        let is_json = matches!(aggregate, Some(Aggregate::JsonArray | Aggregate::JsonObject));
        let subtype = if is_json {
            self.check_subtypes(arguments).map(|()| Subtype::Unknown)?
        } else {
            Subtype::Never
        };
        values
            .iter_mut()
            .filter(|_| !is_json)
            .for_each(|value| *value = crate::simplify::folded(value.clone(), self.constants));
        let result = match aggregate {
            Some(function) => {
                let call = AggregateCall {
                    filter,
                    ..AggregateCall::new(self.columns.add(name), function, values)
                };
                self.aggregate_over(name, &window, call, frame)
            }
            None => self.ranking_or_value(name, &window, &values, frame)?,
        };
        let is_selection =
            !is_json && arguments.iter().any(|argument| argument.subtype != Subtype::Never);
        let result = if is_selection { result.apply(Function::Plain) } else { result };
        Ok(Typed { subtype, ..derived(result, &arguments.iter().collect::<Vec<_>>()) })
    }

    fn aggregate_over(
        &mut self,
        name: &str,
        window: &Windowed,
        call: AggregateCall,
        frame: Frame,
    ) -> Scalar {
        if !call.lists_rows() {
            let total = self.slide(name, window, Framed::Total(call.function), call.term(), frame);
            return if call.function == Aggregate::Sum {
                total.apply(Function::Summed)
            } else {
                total
            };
        }
        let list = self.slide(name, window, Framed::List, call.term(), frame);
        let columns: Vec<_> = call.arguments.iter().map(|_| self.columns.add("listed")).collect();
        let calls = vec![AggregateCall::new(
            call.column,
            call.function,
            columns.iter().copied().map(Scalar::Column).collect(),
        )];
        let listed = Step::Aggregate {
            input: vec![Step::Unpack { list, columns, ordered: true }],
            keys: Vec::new(),
            calls,
        };
        Scalar::Subquery(Box::new(Query { steps: vec![listed], outputs: vec![call.column.into()] }))
    }

    fn ranking_or_value(
        &mut self,
        name: &str,
        window: &Windowed,
        arguments: &[Scalar],
        frame: Frame,
    ) -> Lowered<Scalar> {
        let mut slide = |function, value: &Scalar, frame| {
            self.slide(name, window, function, value.clone(), frame)
        };
        let (one, count, up_to) =
            (&Scalar::TRUE, Framed::Total(Aggregate::Count), |end| [Bound::Unbounded, end]);
        let ratio = |part: Scalar, whole: &Scalar| {
            operation(&part.apply(Function::Cast(Affinity::Real)), Operator::Divide, whole)
        };
        Ok(match (name, arguments) {
            ("row_number", []) => slide(Framed::RowNumber, one, up_to(Bound::Rows(0))),
            ("rank", []) => slide(Framed::Rank, one, up_to(Bound::Groups(-1))),
            ("dense_rank", []) => slide(Framed::DenseRank, one, up_to(Bound::Groups(0))),
            ("percent_rank", []) => {
                let others =
                    operation(&slide(count, one, WHOLE_PARTITION), Operator::Subtract, one);
                ratio(slide(count, one, up_to(Bound::Groups(-1))), &others)
                    .with(Function::Coalesce, Value::Real(0.0).into())
            }
            ("cume_dist", []) => ratio(
                slide(count, one, up_to(Bound::Groups(0))),
                &slide(count, one, WHOLE_PARTITION),
            ),
            ("ntile", [buckets]) => {
                distance(buckets, 1)?;
                bucket(
                    &slide(Framed::RowNumber, one, up_to(Bound::Rows(0))),
                    &slide(count, one, WHOLE_PARTITION),
                    buckets,
                )
            }
            ("lag" | "lead", [value, rest @ ..]) => {
                let offset = distance(rest.first().unwrap_or(one), 0)?;
                let only =
                    [(); 2].map(|()| Bound::Rows(if name == "lag" { -offset } else { offset }));
                match (slide(Framed::Last, value, only.clone()), rest.get(1)) {
                    (found, Some(default)) => {
                        Scalar::choose(slide(Framed::Last, one, only), found, default.clone())
                    }
                    (found, None) => found,
                }
            }
            ("first_value", [value]) => slide(Framed::Nth(1), value, frame),
            ("nth_value", [value, number]) => {
                slide(Framed::Nth(distance(number, 1)?), value, frame)
            }
            ("last_value", [value]) => slide(Framed::Last, value, frame),
            _ => return unsupported(format!("it uses `{name}` as a window function")),
        })
    }
}
