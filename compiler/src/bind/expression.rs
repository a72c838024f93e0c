//! Binds expressions, fixing the affinity and the collation of every comparison.

use flowc_runtime::sql::{self, Affinity, Collation, Rules, Value};
use sqlparser::ast::{self, BinaryOperator as Op, Expr, InTarget, UnaryOperator};

use super::compound::of_subquery;
use super::{Binder, Subtype, Typed, name_of};
use crate::ir::{
    Comparison, Function, Literal, Lowered, Operator, Query, Scalar, Step, Unsupported, unsupported,
};

/// An expression over `operands`, which inherits the first collation that any of them names.
pub(super) fn derived(scalar: Scalar, operands: &[&Typed]) -> Typed {
    let collation =
        operands.iter().find_map(|operand| operand.collation.filter(|(_, named)| *named));
    Typed { collation, ..scalar.into() }
}

pub(super) fn call(function: Function, operands: &[Typed]) -> Typed {
    let scalar =
        Scalar::Call(function, operands.iter().map(|operand| operand.scalar.clone()).collect());
    derived(scalar, &operands.iter().collect::<Vec<_>>())
}

/// A call whose result is one of its operands.
pub(super) fn selection(function: Function, operands: &[Typed]) -> Typed {
    Typed {
        subtype: operands.iter().map(|operand| operand.subtype).max().unwrap_or(Subtype::Never),
        ..call(function, operands)
    }
}

pub(super) fn compare(comparison: Comparison, left: &Typed, right: &Typed) -> Typed {
    let affinity = match (left.affinity, right.affinity) {
        (a, b) if a.into_iter().chain(b).any(Affinity::is_numeric) => Affinity::Numeric,
        (Some(only), None) | (None, Some(only)) => only,
        _ => Affinity::Blob,
    };
    let collation =
        derived(Scalar::NULL, &[left, right]).collation.or(left.collation).or(right.collation);
    let rules = Rules {
        affinity,
        collation: collation.map_or(Collation::Binary, |(collation, _)| collation),
    };
    call(Function::Compare(comparison, rules), &[left.clone(), right.clone()])
}

fn negate(typed: Typed, negated: bool) -> Typed {
    if negated { call(Function::Not, &[typed]) } else { typed }
}

fn unnested(expr: &Expr) -> &Expr {
    if let Expr::Nested(inner) = expr { unnested(inner) } else { expr }
}

impl Binder<'_> {
    pub(super) fn scalar(&mut self, expr: &Expr) -> Lowered<Scalar> {
        Ok(self.expression(expr)?.scalar)
    }

    pub(super) fn expressions<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Lowered<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.expression(expr)).collect()
    }

    /// Binds an expression. One that is too large or deep for rustc is left to SQLite.
    pub(super) fn expression(&mut self, expr: &Expr) -> Lowered<Typed> {
        const MAX_NESTING: usize = 200;
        const MAX_SIZE: usize = 20_000;
        if self.nesting == MAX_NESTING {
            return unsupported(format!("an expression is nested over {MAX_NESTING} deep"));
        }
        self.nesting += 1;
        let typed = self.expression_by_kind(expr);
        self.nesting -= 1;
        match typed? {
            typed if typed.scalar.size() > MAX_SIZE => {
                unsupported(format!("an expression expands to over {MAX_SIZE} terms"))
            }
            typed => Ok(typed),
        }
    }

    fn expression_by_kind(&mut self, expr: &Expr) -> Lowered<Typed> {
        Ok(match expr {
            Expr::Nested(inner) => self.expression(inner)?,
            Expr::CompoundIdentifier(parts) => self.identifier(parts)?,
            Expr::Value(value) => self.literal(&value.value)?.into(),
            Expr::UnaryOp { op, expr } => self.unary(*op, expr)?,
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right)?,
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => negate(
                call(Function::IsNull, &[self.expression(inner)?]),
                matches!(expr, Expr::IsNotNull(_)),
            ),
            Expr::IsDistinctFrom(left, right) | Expr::IsNotDistinctFrom(left, right) => {
                negate(self.is(left, right)?, matches!(expr, Expr::IsDistinctFrom(..)))
            }
            Expr::Collate { expr, collation } => {
                let collation = Collation::named(&name_of(collation)?)
                    .ok_or_else(|| Unsupported::new("it names an unknown collation"))?;
                Typed { collation: Some((collation, true)), ..self.expression(expr)? }
            }
            Expr::Cast { expr, data_type, .. } => {
                let name = data_type.to_string();
                let to = if name.is_empty() { Affinity::Numeric } else { Affinity::of_type(&name) };
                let inner = self.expression(expr)?;
                let subtype = if to == Affinity::Text { inner.subtype } else { Subtype::Never };
                Typed {
                    scalar: inner.scalar.apply(Function::Cast(to)),
                    affinity: Some(to),
                    collation: inner.collation,
                    subtype,
                }
            }
            Expr::Between { expr, negated, low, high } => {
                let [value, low, high] =
                    [self.expression(expr)?, self.expression(low)?, self.expression(high)?];
                let between = |value: &Typed| {
                    call(
                        Function::Between,
                        &[
                            compare(Comparison::GreaterOrEqual, value, &low),
                            compare(Comparison::LessOrEqual, value, &high),
                        ],
                    )
                };
                negate(self.once(value, between), *negated)
            }
            Expr::In { expr, target, negated, .. } => {
                negate(self.membership(expr, target)?, *negated)
            }
            Expr::Like { negated, expr, pattern, escape_char, .. } => {
                let operands =
                    self.expressions([&**pattern, expr].into_iter().chain(escape_char.as_deref()))?;
                negate(call(Function::Sql("like".into()), &operands), *negated)
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())?
            }
            Expr::Function(function) => self.function(function)?,
            Expr::Exists { subquery, .. } => Scalar::exists(self.query(subquery)?.steps).into(),
            Expr::Subquery(query) => {
                let mut relation = self.query(query)?;
                let output = relation.outputs.remove(0).typed;
                if !relation.outputs.is_empty() {
                    return unsupported("it uses a subquery as a row value");
                }
                let output = of_subquery(output, relation.mixes_affinities);
                let output = output.leave_query();
                let scalar = Scalar::Subquery(Box::new(Query {
                    steps: relation.steps,
                    outputs: vec![output.scalar],
                }));
                Typed { scalar, collation: None, ..output }
            }
            _ => return unsupported(format!("`{expr}` is not a plain value")),
        })
    }

    fn literal(&self, value: &ast::Value) -> Lowered<Scalar> {
        let literal = match value {
            ast::Value::Null => Some(Scalar::NULL),
            ast::Value::SingleQuotedString(text) => Some(Value::Text(text.as_bytes()).into()),
            ast::Value::HexStringLiteral(digits) => {
                hex::decode(digits).ok().map(|bytes| Scalar::Literal(Literal::Blob(bytes)))
            }
            ast::Value::Number(text, _) => match text.to_ascii_lowercase().strip_prefix("0x") {
                Some(hex) => u64::from_str_radix(hex, 16)
                    .ok()
                    .map(|bits| Scalar::integer(bits.cast_signed())),
                None => Some(text.parse().map_or_else(
                    |_| {
                        sql::cast(self.constants, Value::Text(text.as_bytes()), Affinity::Real)
                            .into()
                    },
                    Scalar::integer,
                )),
            },
            ast::Value::Placeholder(spelling) => self.parameters.get(spelling.as_str()).cloned(),
            _ => None,
        };
        literal.ok_or_else(|| Unsupported::new(format!("`{value}` is not a plain literal")))
    }

    fn unary(&mut self, op: UnaryOperator, expr: &Expr) -> Lowered<Typed> {
        let inner = self.expression(expr)?;
        let number = if let Expr::Value(value) = unnested(expr)
            && let ast::Value::Number(text, _) = &value.value
        {
            Some(text)
        } else {
            None
        };
        Ok(match (op, number, &inner.scalar) {
            (UnaryOperator::Plus, ..) => Typed { affinity: None, ..inner },
            (UnaryOperator::Not, ..) => call(Function::Not, &[inner]),
            (UnaryOperator::Minus, Some(text), Scalar::Literal(Literal::Real(bits))) => {
                format!("-{text}")
                    .parse()
                    .map_or_else(|_| Value::Real(-f64::from_bits(*bits)).into(), Scalar::integer)
                    .into()
            }
            // SQLite reads `-+1.0` as a negative literal, which shows in the sign of zero.
            (UnaryOperator::Minus, None, Scalar::Literal(Literal::Real(_)))
                if matches!(unnested(expr), Expr::UnaryOp { op: UnaryOperator::Plus, .. }) =>
            {
                return unsupported("it negates a signed literal");
            }
            (UnaryOperator::Minus, ..) => {
                call(Function::Operator(Operator::Subtract), &[Scalar::integer(0).into(), inner])
            }
            _ => call(Function::Operator(Operator::BitNot), &[inner]),
        })
    }

    /// The parts of a row value, or a value alone.
    fn vector(&mut self, expr: &Expr) -> Lowered<Vec<Typed>> {
        match unnested(expr) {
            Expr::Tuple(parts) => self.expressions(parts),
            single => self.expressions([single]),
        }
    }

    fn binary(&mut self, left: &Expr, op: &Op, right: &Expr) -> Lowered<Typed> {
        let function = match op {
            Op::Eq => return self.comparison(Comparison::Equal, left, right),
            Op::NotEq => return self.comparison(Comparison::NotEqual, left, right),
            Op::Lt => return self.comparison(Comparison::Less, left, right),
            Op::LtEq => return self.comparison(Comparison::LessOrEqual, left, right),
            Op::Gt => return self.comparison(Comparison::Greater, left, right),
            Op::GtEq => return self.comparison(Comparison::GreaterOrEqual, left, right),
            Op::Arrow | Op::LongArrow => {
                let operands = self.expressions([left, right])?;
                return self.scalar_function(&op.to_string(), operands);
            }
            Op::Glob => {
                return Ok(call(Function::Sql("glob".into()), &self.expressions([right, left])?));
            }
            Op::And => Function::And,
            Op::Or => Function::Or,
            Op::Plus => Function::Operator(Operator::Add),
            Op::Minus => Function::Operator(Operator::Subtract),
            Op::Multiply => Function::Operator(Operator::Multiply),
            Op::Divide => Function::Operator(Operator::Divide),
            Op::Modulo => Function::Operator(Operator::Remainder),
            Op::BitwiseAnd => Function::Operator(Operator::BitAnd),
            Op::BitwiseOr => Function::Operator(Operator::BitOr),
            Op::PGBitwiseShiftLeft => Function::Operator(Operator::ShiftLeft),
            Op::PGBitwiseShiftRight => Function::Operator(Operator::ShiftRight),
            Op::StringConcat => Function::Operator(Operator::Concatenate),
            _ => return unsupported(format!("it uses the operator `{op}`")),
        };
        Ok(call(function, &self.expressions([left, right])?))
    }

    fn comparison(&mut self, comparison: Comparison, left: &Expr, right: &Expr) -> Lowered<Typed> {
        let (left, right) = (self.vector(left)?, self.vector(right)?);
        let mut pairs = left.iter().zip(&right);
        let strictly = match comparison {
            Comparison::Less | Comparison::LessOrEqual => Comparison::Less,
            Comparison::Greater | Comparison::GreaterOrEqual => Comparison::Greater,
            _ => {
                let joiner =
                    if comparison == Comparison::NotEqual { Function::Or } else { Function::And };
                let all = pairs
                    .map(|(left, right)| compare(comparison, left, right))
                    .reduce(|all, next| call(joiner.clone(), &[all, next]));
                return all.ok_or_else(|| Unsupported::new("it compares empty rows"));
            }
        };
        let last = pairs.next_back().ok_or_else(|| Unsupported::new("it compares empty rows"))?;
        if pairs
            .clone()
            .any(|(left, right)| left.scalar.is_volatile() || right.scalar.is_volatile())
        {
            return unsupported("it orders row values that change each time they are evaluated");
        }
        // Rows are ordered by the first pair that differs.
        Ok(pairs.rfold(compare(comparison, last.0, last.1), |later, (left, right)| {
            let if_equal = call(Function::And, &[compare(Comparison::Equal, left, right), later]);
            call(Function::Or, &[compare(strictly, left, right), if_equal])
        }))
    }

    fn is(&mut self, left: &Expr, right: &Expr) -> Lowered<Typed> {
        let mut bare = unnested(right);
        while let Expr::Collate { expr, .. } = bare {
            bare = unnested(expr);
        }
        match bare {
            Expr::CompoundIdentifier(parts) if let Some(truth) = self.truth_literal(parts) => {
                let operands = self.expressions([left, right])?;
                Ok(derived(
                    operands[0].scalar.clone().apply(Function::Is(truth)),
                    &[&operands[0], &operands[1]],
                ))
            }
            _ => self.comparison(Comparison::Is, left, right),
        }
    }

    /// Binds `value` to a column, so that `body` can use it several times while it is evaluated
    /// once.
    fn once(&mut self, value: Typed, body: impl FnOnce(&Typed) -> Typed) -> Typed {
        if value.scalar.size() <= 6 && !value.scalar.is_volatile() {
            return body(&value);
        }
        let column = self.columns.add("operand");
        let result = body(&Typed { scalar: column.into(), ..value.clone() });
        let query = Query {
            steps: vec![Step::Let { column, value: value.scalar, eager: true }],
            outputs: vec![result.scalar.clone()],
        };
        Typed { scalar: Scalar::Subquery(Box::new(query)), ..result }
    }

    fn case(
        &mut self,
        operand: Option<&Expr>,
        arms: &[ast::CaseWhen],
        otherwise: Option<&Expr>,
    ) -> Lowered<Typed> {
        let mut parts = self.expressions(
            arms.iter().flat_map(|arm| [&arm.condition, &arm.result]).chain(otherwise),
        )?;
        parts.resize(arms.len() * 2 + 1, Scalar::NULL.into());
        let Some(operand) = operand else { return Ok(selection(Function::Case, &parts)) };
        let operand = self.expression(operand)?;
        Ok(self.once(operand, |operand| {
            parts
                .iter_mut()
                .step_by(2)
                .take(arms.len())
                .for_each(|when| *when = compare(Comparison::Equal, operand, when));
            selection(Function::Case, &parts)
        }))
    }

    fn membership(&mut self, left: &Expr, target: &InTarget) -> Lowered<Typed> {
        let mut left = self.vector(left)?;
        match target {
            InTarget::List(items) if left.len() == 1 => {
                let items = self.expressions(items)?;
                if items.iter().any(|item| item.collation.is_some_and(|(_, named)| named)) {
                    return unsupported("it names a collation within an IN list");
                }
                let equal = |left: &Typed, item: &Typed| {
                    compare(Comparison::Equal, left, &item.scalar.clone().into()).scalar
                };
                if items.is_empty() {
                    return Ok(Scalar::FALSE.into());
                }
                Ok(self.once(left.remove(0), |left| {
                    derived(any_of(items.iter().map(|item| equal(left, item)).collect()), &[left])
                }))
            }
            InTarget::Subquery(query) => {
                let mut relation = self.query(query)?;
                if left.iter().any(|part| part.scalar.is_volatile()) {
                    return unsupported("the operands of its IN depend on SQLite's plan");
                }
                for output in &mut relation.outputs {
                    output.typed = of_subquery(output.typed.clone(), relation.mixes_affinities);
                }
                let equal =
                    Scalar::all(left.iter().zip(&relation.outputs).map(|(left, right)| {
                        compare(Comparison::Equal, left, &right.typed).scalar
                    }));
                let some = |condition| {
                    Scalar::exists([relation.steps.clone(), vec![Step::Filter(condition)]].concat())
                };
                let is_null = |typed: &Typed| some(typed.scalar.clone().apply(Function::IsNull));
                // As two separate subqueries, neither has to depend on both a row and the value.
                let unknown = match (&left[..], &relation.outputs[..]) {
                    ([left], [right]) => is_null(left).with(Function::Or, is_null(&right.typed)),
                    _ => some(equal.clone().apply(Function::IsNull)),
                };
                let found = some(equal);
                let scalar = Scalar::Call(
                    Function::Case,
                    vec![found, Scalar::TRUE, unknown, Scalar::NULL, Scalar::FALSE],
                );
                Ok(derived(scalar, &left.iter().collect::<Vec<_>>()))
            }
            _ => unsupported("it looks for a row value in a list"),
        }
    }
}

/// A balanced tree of OR, so that a long list does not nest deeply.
fn any_of(mut conditions: Vec<Scalar>) -> Scalar {
    if conditions.len() <= 4 {
        return Scalar::any(conditions);
    }
    let later = conditions.split_off(conditions.len() / 2);
    any_of(conditions).with(Function::Or, any_of(later))
}

impl Typed {
    /// The value as an enclosing query sees it, once it has left its subquery.
    pub(super) fn leave_query(self) -> Typed {
        match self.subtype {
            Subtype::Never => self,
            Subtype::FromFunction => Typed {
                scalar: self.scalar.apply(Function::Plain),
                subtype: Subtype::Never,
                ..self
            },
            Subtype::FromColumn | Subtype::Unknown => Typed { subtype: Subtype::Unknown, ..self },
        }
    }
}
