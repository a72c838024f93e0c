//! A derivation's operators as calls on the runtime's `Flow`.

use flowc_runtime::spec::Transform;
use flowc_runtime::spec::dataflow::{
    Blame, Cut, PartitionedTable, Partitioning, Reduce, Reducer, Total,
};
use proc_macro2::{Ident, Literal, TokenStream};
use quote::{format_ident, quote};

use super::names::Names;
use super::scalar::collation;
use super::steps::{aggregate, window_calls};
use super::{Module, comment, number, variant};
use crate::plan::{DerivationPlan, Gather, Node, Op};

fn blame(reference: fn(usize) -> Literal, blame: Blame) -> TokenStream {
    match blame {
        Blame::Read { transform, identity } => {
            let (transform, identity) = (number(transform), reference(identity));
            quote!(Blame::Read { transform: #transform, identity: #identity })
        }
        Blame::Result { key } => {
            let key = reference(key);
            quote!(Blame::Result { key: #key })
        }
        Blame::Derivation => quote!(Blame::Derivation),
    }
}

fn reducer(how: &Reducer) -> TokenStream {
    let kind = variant(how);
    match how {
        Reducer::Least(order) | Reducer::Greatest(order) => {
            let order = collation(*order);
            quote!(Reducer::#kind(#order))
        }
        Reducer::Total(function) => {
            let function = aggregate(*function);
            quote!(Reducer::#kind(#function))
        }
        Reducer::Merge(named, others) => {
            let (named, others) = (named_reducers(named), reducer(others));
            quote!(Reducer::#kind(#named, Box::new(#others)))
        }
        Reducer::MinBy(key, ties) | Reducer::MaxBy(key, ties) => {
            let (tokens, ties) = (key.iter().map(|pointer| &pointer.0), reducer(ties));
            let key = tokens.map(|tokens| quote!(Pointer::of(&[#(#tokens),*])));
            quote!(Reducer::#kind(Vec::from([#(#key),*]), Box::new(#ties)))
        }
        _ => quote!(Reducer::#kind),
    }
}

fn named_reducers(named: &[(String, Reducer)]) -> TokenStream {
    let (names, reducers) =
        (named.iter().map(|(name, _)| name), named.iter().map(|(_, how)| reducer(how)));
    quote!(Vec::from([#((#names.into(), #reducers)),*]))
}

fn reduce(reduce: &Reduce) -> TokenStream {
    let (slots, document) = (named_reducers(&reduce.slots), variant(&reduce.document));
    quote!(Reduce { slots: #slots, document: DocumentReducer::#document })
}

fn total(total: &Total) -> TokenStream {
    let function = aggregate(total.function());
    match total {
        Total::All(_) => quote!(Total::All(#function)),
        Total::Distinct(_, order) => {
            let order = collation(*order);
            quote!(Total::Distinct(#function, #order))
        }
    }
}

fn gather(gather: &Gather) -> TokenStream {
    match gather {
        Gather::One => quote!(Gather::One),
        Gather::Totals(totals) => {
            let totals = totals.iter().map(total);
            quote!(Gather::Totals(&[#(#totals),*]))
        }
        Gather::List(limit) => limit
            .map(number)
            .map_or(quote!(Gather::List(None)), |limit| quote!(Gather::List(Some(#limit)))),
    }
}

fn partitioning(partitioning: &Partitioning) -> TokenStream {
    let name = variant(partitioning);
    match partitioning {
        Partitioning::ByValue(tables) => {
            let tables = tables.iter().map(|PartitionedTable { delete, select, insert, width }| {
                let width = number(*width);
                quote!(PartitionedTable { delete: #delete.into(), select: #select.into(), insert: #insert.into(), width: #width })
            });
            quote!(Partitioning::#name(Vec::from([#(#tables),*])))
        }
        _ => quote!(Partitioning::#name),
    }
}

impl Module<'_> {
    /// Adds the derivation's programs, and gives the function that builds its operators.
    pub fn wiring(&mut self, derivation: &DerivationPlan, transforms: &[Transform]) -> TokenStream {
        let programs = derivation.nodes.iter().map(|node| {
            let name = format!("run_{}", node.name);
            node.op.programs().into_iter().map(|program| self.program(&name, program)).collect()
        });
        let programs: Vec<Vec<Ident>> = programs.collect();
        let (mut names, mut shown): (Names, _) = (self.names.clone(), None);
        let variables: Vec<_> =
            derivation.nodes.iter().map(|node| names.fresh(&node.name)).collect();
        let statements = derivation.nodes.iter().enumerate().map(|(id, node)| {
            let is_new = node.statement.is_some()
                && std::mem::replace(&mut shown, node.statement) != node.statement;
            let sql = node.statement.filter(|_| is_new).map(|(transform, statement)| {
                comment(&transforms[transform].statements[statement].sql)
            });
            let (call, variable) =
                (operator(self.reference, node, &variables, &programs[id]), &variables[id]);
            let call = match (node.shared.map(self.reference), &node.op) {
                (None, _) => call,
                (Some(shared), Op::Arrange) => quote!(flow.shared_arrangement(#shared, || #call)),
                (Some(shared), _) => quote!(flow.shared(#shared, || #call)),
            };
            let is_read = derivation.nodes.iter().any(|later| later.inputs.contains(&id));
            if is_read { quote!(#sql let #variable = #call;) } else { quote!(#sql #call;) }
        });
        quote!(pub fn build(flow: &mut Flow) { #(#statements)* })
    }
}

fn operator(
    reference: fn(usize) -> Literal,
    node: &Node,
    variables: &[Ident],
    functions: &[Ident],
) -> TokenStream {
    let inputs: Vec<_> = node.inputs.iter().map(|input| &variables[*input]).collect();
    let (input, others) = (inputs.first(), inputs.get(1..).unwrap_or_default());
    let blames = node.op.programs().into_iter().map(|program| blame(reference, program.blame));
    let programs: Vec<_> =
        blames.zip(functions).map(|(blame, function)| quote!(#blame, #function)).collect();
    let (program, function) = (programs.first(), functions.first());
    let arguments = match &node.op {
        Op::Get { collection, view } => {
            let (collection, view) = (reference(*collection), variant(view));
            quote!(#collection, View::#view)
        }
        Op::Filter(_) => quote!(&#input, #function),
        Op::FlatMap { keep, .. } => {
            let keep = variant(keep);
            quote!(&#input, Keep::#keep, #program)
        }
        Op::MapOnce(_) | Op::Screen(_) => quote!(&#input, #program),
        Op::MapAndReduce { reduce: how, .. } | Op::Reduce(how) => {
            let how = reduce(how);
            quote!(&#input, #how, #program)
        }
        Op::Concat | Op::ModuleTable(_) | Op::LambdaLog => quote!(&[#(&#inputs),*]),
        Op::Exchange | Op::Arrange | Op::History => quote!(&#input),
        Op::Join(_) | Op::LeftJoin(_) | Op::RangeJoin(_) => quote!([#(&#inputs),*], #program),
        Op::TopK(cut @ (Cut::Take(count) | Cut::Skip(count))) => {
            let (cut, count) = (variant(cut), Literal::i64_unsuffixed(*count));
            quote!(&#input, Cut::#cut(#count))
        }
        Op::Window { calls, .. } => {
            let calls = window_calls(calls);
            quote!(&#input, #calls, #program)
        }
        Op::Iterate { branches, is_distinct, .. } => {
            let (mut others, mut functions) = (others.iter(), functions.iter());
            let branches = branches.iter().map(|joins| {
                let first = functions.next();
                let hops = joins.iter().map(|is_left_join| {
                    let (other, program) = (others.next(), functions.next());
                    quote!(Hop { other: &#other, is_left_join: #is_left_join, program: #program })
                });
                quote!(Branch { first: #first, hops: &[#(#hops),*] })
            });
            quote!(&#input, &[#(#branches),*], #is_distinct)
        }
        Op::AsOf { gather: how, .. } => {
            let how = gather(how);
            quote!([#(&#inputs),*], #how, #program)
        }
        Op::Versions { width, .. } => {
            let width = number(*width);
            quote!(&[#((&#inputs, #programs)),*], #width)
        }
        Op::RequireClock { transform: index } | Op::Part(index) => {
            let index = number(*index);
            quote!(&#input, #index)
        }
        Op::Release { transform } => {
            let transform = number(*transform);
            quote!(&#input, &[#(&#others),*], #transform)
        }
        Op::Sequence(widths) => {
            let widths = widths.iter().copied().map(number);
            quote!(&[#((&#inputs, #widths)),*])
        }
        Op::SqliteTable(how) => {
            let how = partitioning(how);
            quote!(&[#(&#inputs),*], #how)
        }
        Op::Attempt | Op::Unit => quote!(),
        Op::FaultsOf => quote!(#input, &[#(&#others),*]),
        Op::Valve { opens_on_faults } => quote!([#(&#inputs),*], #opens_on_faults),
        Op::Export(view) => {
            let view = variant(view);
            quote!(View::#view, &#input)
        }
        Op::Write { keep, .. } => {
            let keep = variant(keep);
            quote!(&#input, Keep::#keep, #function)
        }
    };
    let method = format_ident!("{}", node.op.kind());
    quote!(flow.#method(#arguments))
}
