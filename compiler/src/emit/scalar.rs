//! Expressions as Rust.

use flowc_runtime::json::text;
use flowc_runtime::sql::{Affinity, Collation, Rules, functions::NATIVE};
use heck::ToSnakeCase;
use proc_macro2::{Literal as Token, TokenStream};
use quote::{format_ident, quote};

use super::program::Body;
use super::{number, variant};
use crate::ir::{Binding, Comparison, Function, Literal, Query, Scalar};

pub fn bytes(bytes: &[u8]) -> Token {
    Token::byte_string(bytes)
}

pub fn labels(names: &[String]) -> TokenStream {
    let labels = names.iter().map(|name| bytes(&text::label(name)));
    quote!(&[#(#labels),*])
}

fn literal(literal: &Literal) -> TokenStream {
    match literal {
        Literal::Null => quote!(Value::Null),
        Literal::Integer(integer) => {
            let integer = Token::i64_unsuffixed(*integer);
            quote!(Value::Integer(#integer))
        }
        Literal::Real(bits) if f64::from_bits(*bits).is_finite() => {
            let real: TokenStream =
                format!("{:?}", f64::from_bits(*bits)).parse().expect("a float prints as Rust");
            quote!(Value::Real(#real))
        }
        Literal::Real(bits) => quote!(Value::Real(f64::from_bits(#bits))),
        Literal::Text(text) | Literal::Json(text) | Literal::Blob(text) => {
            let (class, text) = (variant(literal), bytes(text));
            quote!(Value::#class(#text))
        }
    }
}

pub fn collation(collation: Collation) -> TokenStream {
    let name = variant(&collation);
    quote!(Collation::#name)
}

pub fn rules(rules: Rules) -> TokenStream {
    let base = match rules.affinity {
        Affinity::Blob => quote!(Rules::PLAIN),
        Affinity::Text => quote!(Rules::TEXT),
        _ => quote!(Rules::NUMERIC),
    };
    let collate = (rules.collation != Collation::Binary)
        .then(|| collation(rules.collation))
        .map(|collation| quote!(.collate(#collation)));
    quote!(#base #collate)
}

impl Body<'_> {
    pub fn scalars<'s>(
        &mut self,
        scalars: impl IntoIterator<Item = &'s Scalar>,
    ) -> Vec<TokenStream> {
        scalars.into_iter().map(|scalar| self.scalar(scalar)).collect()
    }

    /// An expression of type `Value`, which may use `?`.
    pub fn scalar(&mut self, scalar: &Scalar) -> TokenStream {
        match scalar {
            Scalar::Literal(value) => literal(value),
            Scalar::Column(column) => self.column(*column),
            Scalar::Subquery(query) => self.subquery(query),
            Scalar::Call(Function::Case, parts) => {
                let (arms, [otherwise]) = parts.as_chunks::<2>() else {
                    unreachable!("CASE has pairs and an ELSE")
                };
                let tests: Vec<_> =
                    arms.iter().map(|[test, _]| self.condition(test, true)).collect();
                let (results, otherwise) =
                    (self.scalars(arms.iter().map(|[_, result]| result)), self.scalar(otherwise));
                quote!((#(if #tests { #results } else)* { #otherwise }))
            }
            Scalar::Call(Function::Coalesce, alternatives) => {
                let alternatives = self.scalars(alternatives).into_iter().rev();
                let either = |otherwise, first| quote!((match #first { Value::Null => #otherwise, value => value }));
                alternatives.reduce(either).unwrap_or(quote!(Value::Null))
            }
            // SQLite skips an operand of AND or OR only if it has a subquery.
            Scalar::Call(logic @ (Function::And | Function::Or), parts)
                if parts.iter().any(Scalar::has_subquery) =>
            {
                let [first, second] = if parts[1].has_subquery() { [0, 1] } else { [1, 0] }
                    .map(|index| self.scalar(&parts[index]));
                let (decides, combine) = if *logic == Function::And {
                    (quote!(is_false), quote!(and))
                } else {
                    (quote!(is_true), quote!(or))
                };
                let first_value = self.names.fresh("first");
                quote!(({
                    let #first_value = #first;
                    sql::#combine(
                        cx,
                        #first_value,
                        if sql::#decides(cx, #first_value) { #first_value } else { #second }
                    )
                }))
            }
            Scalar::Call(function, arguments) => {
                let arguments = self.scalars(arguments);
                self.call(function, &arguments)
            }
        }
    }

    /// An expression of type `bool`: whether `scalar` is true, or whether it is false.
    pub fn condition(&mut self, scalar: &Scalar, wanted: bool) -> TokenStream {
        match scalar {
            Scalar::Call(Function::Not, inner) => self.condition(&inner[0], !wanted),
            Scalar::Call(logic @ (Function::And | Function::Between | Function::Or), parts) => {
                let [left, right] = [0, 1].map(|index| self.condition(&parts[index], wanted));
                if (*logic != Function::Or) == wanted {
                    quote!((#left && #right))
                } else {
                    quote!((#left || #right))
                }
            }
            Scalar::Call(Function::IsNull, inner) => {
                let (value, not) = (self.scalar(&inner[0]), (!wanted).then(|| quote!(!)));
                quote!(#not #value.is_null())
            }
            Scalar::Call(Function::Is(truth), inner) => {
                let (test, not) = (self.condition(&inner[0], *truth), (!wanted).then(|| quote!(!)));
                quote!(#not (#test))
            }
            _ => {
                let (value, test) =
                    (self.scalar(scalar), if wanted { quote!(is_true) } else { quote!(is_false) });
                quote!(sql::#test(cx, #value))
            }
        }
    }

    fn subquery(&mut self, query: &Query) -> TokenStream {
        let label = self.label("found");
        let search = self.steps(&query.steps, &mut |body| {
            let value = body.scalar(&query.outputs[0]);
            quote!(break #label #value;)
        });
        quote!((#label: { #search Value::Null }))
    }

    fn call(&mut self, function: &Function, arguments: &[TokenStream]) -> TokenStream {
        let (first, rest) = (arguments.first(), arguments.get(1..).unwrap_or_default());
        let snake_case =
            |name: proc_macro2::Ident| format_ident!("{}", name.to_string().to_snake_case());
        let name = snake_case(variant(function));
        match function {
            Function::Operator(operator) => {
                let name = snake_case(variant(operator));
                quote!(sql::#name(cx, #(#arguments),*))
            }
            Function::Compare(comparison, how) => {
                let test = match comparison {
                    Comparison::Is => None,
                    Comparison::Equal => Some(quote!(is_eq)),
                    Comparison::NotEqual => Some(quote!(is_ne)),
                    Comparison::Less => Some(quote!(is_lt)),
                    Comparison::LessOrEqual => Some(quote!(is_le)),
                    Comparison::Greater => Some(quote!(is_gt)),
                    Comparison::GreaterOrEqual => Some(quote!(is_ge)),
                };
                let rules = rules(*how);
                test.map_or_else(
                    || quote!(#rules.is(cx, #(#arguments),*)),
                    |test| quote!(#rules.compare(cx, #first, Ordering::#test, #(#rest)*)),
                )
            }
            Function::And | Function::Or | Function::Not => quote!(sql::#name(cx, #(#arguments),*)),
            Function::Between => quote!(sql::and(cx, #(#arguments),*)),
            Function::Within(_) | Function::Mixed(_) => quote!(#first),
            Function::IsNull => quote!(Value::from(#first.is_null())),
            Function::Is(true) => quote!(Value::from(sql::is_true(cx, #first))),
            Function::Is(false) => quote!(Value::from(sql::is_false(cx, #first))),
            Function::Cast(affinity) | Function::Store(affinity) => {
                let affinity = variant(affinity);
                quote!(sql::#name(cx, #first, Affinity::#affinity))
            }
            Function::Plain => quote!(#first.plain()),
            Function::NullIf(order) | Function::Least(order) | Function::Greatest(order) => {
                let order = collation(*order);
                quote!(sql::#name(#order, &[#(#arguments),*]))
            }
            Function::Sql(called) => match (
                NATIVE.iter().find(|(native, _)| native == called),
                crate::sql::time_argument(called).map(number),
            ) {
                (Some((_, native)), _) => {
                    let native = format_ident!("{native}");
                    quote!(functions::#native(cx, &[#(#arguments),*])?)
                }
                (None, Some(time)) => {
                    quote!(cx.call_with_time(#called, #time, &[#(#arguments),*])?)
                }
                (None, None) => quote!(cx.call(#called, &[#(#arguments),*])?),
            },
            Function::Volatile(called) => quote!(cx.call(#called, &[#(#arguments),*])?),
            Function::Evaluate => quote!(sql::evaluated(#first)),
            Function::MatchKey(collations) => {
                let collations = collations.iter().copied().map(collation);
                quote!(sql::match_key(cx, &[#(#collations),*], &[#(#arguments),*]))
            }
            Function::SortKey(keys) => {
                let keys = keys.iter().copied().map(super::steps::sort_key);
                quote!(Value::Blob(SortKey::encode(cx, &[#(#keys),*], &[#(#arguments),*])))
            }
            Function::List => quote!(list_of(cx, &[#(#arguments),*])),
            Function::Summand => quote!(sql::summand(cx, #first)),
            Function::Summed => quote!(sql::summed(#first)?),
            Function::Fail(message) => quote!(sql::fail(#message)?),
            Function::Child(token) => quote!(document::child(#first, #token)),
            Function::Decode(coercion) => {
                let coercion = variant(coercion);
                quote!(document::decode(cx, #first, Coercion::#coercion))
            }
            Function::Bind(binding) | Function::BindJson(binding) if binding.only_unquotes() => {
                quote!(document::unquote(#first))
            }
            Function::Bind(Binding { coercion, pointer, .. })
            | Function::BindJson(Binding { coercion, pointer, .. }) => {
                let coercion = variant(coercion);
                quote!(document::#name(cx, #first, Coercion::#coercion, #pointer)?)
            }
            Function::Bindable(pointer) => quote!(document::bindable(cx, #first, #pointer)?),
            Function::PublishedAt | Function::Rounded | Function::RowArrival => {
                quote!(document::#name(cx, #(#arguments),*))
            }
            Function::Publish | Function::PublishDocument | Function::Embed | Function::OnlyRow => {
                quote!(document::#name(cx, #first)?)
            }
            Function::UnlessNull => quote!(document::unless_null(#first)),
            Function::Splice(names) => {
                let labels = labels(names);
                quote!(document::splice(cx, #first, #labels, &[#(#rest),*]))
            }
            Function::Key => quote!(document::key(cx, &[#(#arguments),*])),
            Function::HasType(types) => {
                let types = super::reader::types(*types);
                quote!(document::has_type(#first, #types))
            }
            Function::Passes(collection, check) => {
                let (collection, check) = ((self.reference)(*collection), self.check(*check));
                quote!(document::passes(cx, #collection, #check, #first))
            }
            Function::Accept(collection)
            | Function::CheckReduced(collection)
            | Function::CheckReadable(collection) => {
                let collection = (self.reference)(*collection);
                quote!(document::#name(cx, #collection, #first)?)
            }
            Function::Position(parts) => {
                let parts = parts.iter().map(variant);
                quote!(document::position(cx, &[#(Part::#parts(#arguments)),*]))
            }
            Function::Case | Function::Coalesce => {
                unreachable!("these evaluate their arguments lazily")
            }
        }
    }
}
