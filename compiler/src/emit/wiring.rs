//! A derivation's operators as calls on the runtime's `Flow`.

use flowc_runtime::dataflow::Total;
use proc_macro2::{Ident, TokenStream};
use quote::quote;

use super::names::Names;
use super::program::{Target, aggregate};
use super::scalar::collation;
use super::{Module, number, variant};
use crate::plan::{
    DerivationPlan, Gather, Layout, NodeId, Op, Partitioning, Reduce, Reducer, Site,
};

fn site(derivation: &DerivationPlan, site: Site, input: &Layout) -> TokenStream {
    let id = number(derivation.id);
    let Site::Read { transform, identity } = site else { return quote!(Site::Result(#id)) };
    // A program that cannot fail is not given the identity.
    let (transform, cell) = (
        number(transform),
        number(input.cells.iter().position(|cell| *cell == Some(identity)).unwrap_or(0)),
    );
    quote!(Site::Read { derivation: #id, transform: #transform, cell: #cell })
}

fn reducer(how: &Reducer) -> TokenStream {
    let kind = variant(how);
    match how {
        Reducer::Least(order) | Reducer::Greatest(order) => {
            let order = collation(*order);
            quote!(Reducer::#kind(#order))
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
    let (id, cells, document) =
        (number(reduce.collection), named_reducers(&reduce.cells), variant(&reduce.document));
    quote!(Reduce { collection: #id, cells: #cells, document: DocumentReducer::#document })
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

fn gather(gather: &Gather, width: usize) -> TokenStream {
    match gather {
        Gather::One => {
            let width = number(width);
            quote!(Gather::One(#width))
        }
        Gather::Totals(totals) => {
            let totals = totals.iter().map(total);
            quote!(Gather::Totals(&[#(#totals),*]))
        }
        Gather::List { limit, .. } => limit
            .map(number)
            .map_or(quote!(Gather::List(None)), |limit| quote!(Gather::List(Some(#limit)))),
    }
}

impl Module<'_> {
    /// Adds the derivation's programs, and gives the function that builds its operators.
    pub fn wiring(&mut self, derivation: &DerivationPlan) -> TokenStream {
        let programs = derivation.nodes.iter().map(|node| {
            let name = format!("run_{}", node.name);
            match &node.op {
                Op::Versions { writers, .. } => writers
                    .iter()
                    .map(|writer| {
                        self.program(&name, &writer.layout, &writer.program, Target::Rows)
                    })
                    .collect(),
                op => Vec::from_iter(op.program().map(|program| {
                    let target =
                        if let Op::Write { .. } = op { Target::Lines } else { Target::Rows };
                    self.program(&name, derivation.layout(node.inputs[0]), program, target)
                })),
            }
        });
        let programs: Vec<Vec<Ident>> = programs.collect();
        let mut names: Names = self.names.clone();
        let variables: Vec<_> =
            derivation.nodes.iter().map(|node| names.fresh(&node.name)).collect();
        let statements = (0..variables.len()).map(|node| {
            let (call, variable) =
                (operator(derivation, node, &variables, &programs[node]), &variables[node]);
            if derivation.nodes.iter().any(|later| later.inputs.contains(&node)) {
                quote!(let #variable = #call;)
            } else {
                quote!(#call;)
            }
        });
        quote!(pub fn build(flow: &mut Flow) { #(#statements)* })
    }
}

fn operator(
    derivation: &DerivationPlan,
    node: NodeId,
    variables: &[Ident],
    programs: &[Ident],
) -> TokenStream {
    let (id, node) = (number(derivation.id), &derivation.nodes[node]);
    let inputs: Vec<_> = node.inputs.iter().map(|input| &variables[*input]).collect();
    let (input, others) = (inputs.first(), inputs.get(1..).unwrap_or_default());
    let program = programs.first();
    let site_in = |blamed: &Site, input: &Layout| site(derivation, *blamed, input);
    let site = |blamed: &Site| site_in(blamed, derivation.layout(node.inputs[0]));
    match &node.op {
        Op::Input { collection, rows, .. } => {
            let (collection, view) =
                (number(*collection), if *rows { quote!(rows) } else { quote!(documents) });
            quote!(flow.#view(#collection))
        }
        Op::Filter(_) => quote!(flow.filter(&#input, #program)),
        Op::Map { site: blamed, keep, .. } => {
            let (site, keep) = (site(blamed), variant(keep));
            quote!(flow.map(&#input, #site, Keep::#keep, #program))
        }
        Op::MapOnce { site: blamed, .. } => {
            let site = site(blamed);
            quote!(flow.map_once(&#input, #site, #program))
        }
        Op::MapAndReduce { site: blamed, reduce: how, .. } => {
            let (site, reduce) = (site(blamed), reduce(how));
            quote!(flow.map_and_reduce(&#input, #site, #program, #reduce))
        }
        Op::Concat => quote!(flow.concat(&[#(&#inputs),*])),
        Op::Reduce(how) => {
            let reduce = reduce(how);
            quote!(flow.reduce(&#input, #reduce))
        }
        Op::History => quote!(flow.history(#id, &#input)),
        Op::RequireClock { transform } => {
            let transform = number(*transform);
            quote!(flow.require_clock(#id, #transform, &#input))
        }
        Op::Release { transform } => {
            let transform = number(*transform);
            quote!(flow.release(#id, #transform, &#input, &[#(&#others),*]))
        }
        Op::Sequence => quote!(flow.sequence(#id, &[#(&#inputs),*])),
        Op::Join => quote!(flow.join(#(&#inputs),*)),
        Op::AsOf { site: blamed, gather: how, width, .. } => {
            let (site, gather) = (site(blamed), gather(how, *width));
            quote!(flow.as_of(#(&#inputs),*, #site, #gather))
        }
        Op::Versions { writers, .. } => {
            let sites = writers.iter().map(|writer| site_in(&writer.site, &writer.layout));
            quote!(flow.versions(&[#((&#inputs, #sites, #programs)),*]))
        }
        Op::Regroup(_) => quote!(flow.regroup(&#input, #program)),
        Op::SqliteTable(partitioning) => {
            let partitioning = match partitioning {
                Partitioning::ByRead => quote!(ByRead),
                Partitioning::ByValue(statements) => quote!(ByValue(&[#(#statements),*])),
                Partitioning::Whole => quote!(Whole),
            };
            quote!(flow.sqlite_table(#id, &[#(&#inputs),*], Partitioning::#partitioning))
        }
        Op::PythonTable => quote!(flow.python_table(#id, &[#(&#inputs),*])),
        Op::LambdaLog => quote!(flow.lambda_log(#id, &[#(&#inputs),*])),
        Op::Screen { site: blamed, .. } => {
            let site = site(blamed);
            quote!(flow.screen(&#input, #site, #program))
        }
        Op::Attempt => quote!(flow.attempt()),
        Op::Faults => quote!(flow.faults_of(#input, &[#(&#others),*])),
        Op::Valve { opens_on_faults } => quote!(flow.valve(#(&#inputs),*, #opens_on_faults)),
        Op::Part(index) => {
            let index = number(*index);
            quote!(#input[#index].clone())
        }
        Op::Provide { rows: true } => quote!(flow.provide_rows(#id, &#input)),
        Op::Provide { rows: false } => quote!(flow.provide_documents(#id, &#input)),
        Op::Write { keep, .. } => {
            let keep = variant(keep);
            quote!(flow.write(#id, &#input, Keep::#keep, #program))
        }
    }
}
