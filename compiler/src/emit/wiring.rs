//! A derivation's operators as calls on the runtime's `Flow`.

use proc_macro2::{Ident, TokenStream};
use quote::quote;

use super::names::Names;
use super::{Module, number, variant};
use crate::plan::{DerivationPlan, Layout, NodeId, Op, Reduce, Reducer, Site};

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

fn reduce(derivation: &DerivationPlan, reduce: &Reduce) -> TokenStream {
    let cells = reduce.cells.iter().map(|(name, reducer)| {
        let (kind, name) = (variant(reducer), (*reducer == Reducer::Sum).then(|| quote!((#name))));
        quote!(Reducer::#kind #name)
    });
    let (id, document) = (number(derivation.id), variant(&reduce.document));
    quote!(Reduce { collection: #id, cells: &[#(#cells),*], document: DocumentReducer::#document })
}

impl Module<'_> {
    /// Adds the derivation's programs, and gives the function that builds its operators.
    pub fn wiring(&mut self, derivation: &DerivationPlan) -> TokenStream {
        let programs: Vec<_> = derivation
            .nodes
            .iter()
            .map(|node| {
                node.op.program().map(|program| {
                    self.program(
                        &format!("run_{}", node.name),
                        derivation.layout(node.inputs[0]),
                        program,
                    )
                })
            })
            .collect();
        let mut names: Names = self.names.clone();
        let variables: Vec<_> =
            derivation.nodes.iter().map(|node| names.fresh(&node.name)).collect();
        let statements = (0..variables.len()).map(|node| {
            let (call, variable) =
                (operator(derivation, node, &variables, programs[node].as_ref()), &variables[node]);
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
    program: Option<&Ident>,
) -> TokenStream {
    let (id, node) = (number(derivation.id), &derivation.nodes[node]);
    let inputs: Vec<_> = node.inputs.iter().map(|input| &variables[*input]).collect();
    let (input, others) = (inputs.first(), inputs.get(1..).unwrap_or_default());
    let site = |blamed: &Site| site(derivation, *blamed, derivation.layout(node.inputs[0]));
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
            let (site, reduce) = (site(blamed), reduce(derivation, how));
            quote!(flow.map_and_reduce(&#input, #site, #program, #reduce))
        }
        Op::Concat => quote!(flow.concat(&[#(&#inputs),*])),
        Op::Reduce(how) => {
            let reduce = reduce(derivation, how);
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
