//! Writes the Python that a module imports, under the names that Estuary gives it.

mod models;
mod names;

use std::time::Duration;

use flowc_runtime::spec::Python;

use super::settings::Settings;
use super::test::INLET;
use super::{Catalog, Definition, Derive};
use crate::diagnostic::{Diagnostic, Report};
use models::models;
use names::{identifier, method_name, pascal_case};

const TIMEOUT_SECONDS: u32 = 60;
const TYPES: &str = include_str!("types.py.template");

impl Catalog {
    pub(super) fn python(
        &self,
        definition: &Definition,
        derive: &Derive,
        settings: &Settings,
        report: &mut Report,
    ) -> Option<Python> {
        let module = derive.python.as_ref()?;
        let (mut classes, mut reads, mut methods) =
            (models("Document", definition.written()), String::new(), String::new());
        let mut transforms: Vec<(String, String)> = Vec::new();
        for (index, transform) in derive.transforms.iter().enumerate() {
            let (name, method) = (pascal_case(&transform.name), method_name(&transform.name));
            let read = format!("Read{name}");
            if ["flush", "reset", "start_commit"].contains(&method.as_str())
                || transforms.iter().any(|taken| taken.0 == method || taken.1 == read)
            {
                report.add(
                    Diagnostic::error(format!(
                        "the Python name `{method}` of this transform is taken"
                    ))
                    .at(&transform.span)
                    .help("rename the transform"),
                );
            }
            classes += &models(
                &format!("Source{name}"),
                &self.collections[self.find(&transform.source)?].definition.read,
            );
            reads += &format!(
                "\n    class {read}(pydantic.BaseModel):\n        doc: Source{name}\n        \
                 transform: typing.Literal[{index}] = {index}\n"
            );
            // A test's ingests into the derivation come by a transform that the module does not know.
            let (decorator, body) = match transform.name == INLET {
                true => (
                    "",
                    "yield Document.model_validate(read.doc.model_dump(by_alias=True, exclude_unset=True))",
                ),
                false => ("    @abc.abstractmethod\n", "return\n        yield"),
            };
            methods += &format!(
                "\n{decorator}{}        {body}\n",
                signature(&method, &read, "collections.abc.")
            );
            transforms.push((method, read));
        }
        let (head, rest) = TYPES.split_once("# MODELS\n")?;
        let (middle, rest) = rest.split_once("# READS\n")?;
        let timeout =
            settings.derivations.get(definition.name.as_str()).and_then(|own| own.timeout);
        Some(Python {
            module: module.source.clone(),
            file: module.file.clone(),
            types: [head, &classes, middle, &reads, rest, &methods].concat(),
            package: definition.name.split('/').map(identifier).collect::<Vec<_>>().join("."),
            transforms,
            requirements: module.requirements.clone(),
            keeps_state: module.keeps_state(),
            timeout: Duration::from_secs(timeout.map_or(TIMEOUT_SECONDS, u32::from).into()),
        })
    }
}

fn signature(method: &str, read: &str, prefix: &str) -> String {
    format!(
        "    async def {method}(self, read: Request.{read}) -> {prefix}AsyncIterator[Document]:\n"
    )
}

/// A module to start from.
pub fn stub(python: &Python) -> String {
    let method = |(method, read): &(String, String)| {
        format!(
            "{}        raise NotImplementedError\n        yield Document()\n",
            signature(method, read, "")
        )
    };
    let methods: Vec<_> = python.transforms.iter().map(method).collect();
    let body = if methods.is_empty() { "    pass\n".into() } else { methods.join("\n") };
    format!(
        "from collections.abc import AsyncIterator\n\nfrom {} import Document, IDerivation, \
         Request\n\n\nclass Derivation(IDerivation):\n{body}",
        python.package
    )
}
