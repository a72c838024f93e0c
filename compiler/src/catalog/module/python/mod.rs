//! Writes the Python that a module imports, under the names that Estuary gives it.

mod models;
mod names;

use flowc_runtime::spec::module::{Method, Module};
use serde_json::Value;

use super::Interface;
use crate::catalog::BuiltSchema;
use models::models;
use names::{identifier, method_name, pascal_case};

const TYPES: &str = include_str!("types.py.template");
pub const MANIFEST: &str = "[project]\nname = \"derivations\"\nversion = \"0.1.0\"\ndependencies = [\"pydantic>=2\"]\n\n\
    [tool.pyright]\nextraPaths = [\"flow_generated/python\"]\n";

/// A transform's method, the class of its reads, and the names that no method can have.
pub fn names_of(transform: &str) -> (String, String, &'static [&'static str]) {
    (
        method_name(transform),
        format!("Read{}", pascal_case(transform)),
        &["flush", "reset", "start_commit"],
    )
}

pub fn package(collection: &str) -> String {
    collection.split('/').map(identifier).collect::<Vec<_>>().join(".")
}

/// Fills in the schema's defaults, as the Pydantic models of a `config` and a `lambda` do on
/// Estuary.
pub fn add_defaults(settings: &mut Value, schema: &Option<BuiltSchema>) {
    for (name, property) in schema.iter().flat_map(|built| &built.shape.properties) {
        if let Some(default) = &property.shape.default
            && (settings.is_null() || settings.is_object() && settings.get(name).is_none())
        {
            settings[name] = default.clone();
        }
    }
}

pub fn types(interface: &Interface) -> Option<String> {
    let (mut classes, mut reads, mut methods) =
        (models("Document", interface.written), String::new(), String::new());
    for (index, transform) in interface.transforms.iter().enumerate() {
        let (read, source) =
            (&transform.method.read, transform.method.read.replacen("Read", "Source", 1));
        classes += &models(&source, transform.source);
        reads += &format!(
            "\n    class {read}(pydantic.BaseModel):\n        doc: {source}\n        \
             transform: typing.Literal[{index}] = {index}\n"
        );
        let (decorator, body) = match transform.is_inlet {
            true => (
                "",
                "yield Document.model_validate(read.doc.model_dump(by_alias=True, exclude_unset=True))",
            ),
            false => ("    @abc.abstractmethod\n", "return\n        yield"),
        };
        methods += &format!(
            "\n{decorator}{}        {body}\n",
            signature(transform.method, "collections.abc.")
        );
    }
    let (head, rest) = TYPES.split_once("# MODELS\n")?;
    let (middle, rest) = rest.split_once("# READS\n")?;
    Some([head, &classes, middle, &reads, rest, &methods].concat())
}

fn signature(Method { name, read, .. }: &Method, prefix: &str) -> String {
    format!(
        "    async def {name}(self, read: Request.{read}) -> {prefix}AsyncIterator[Document]:\n"
    )
}

/// A module to start from.
pub fn stub(module: &Module) -> String {
    let method = |method| {
        format!(
            "{}        raise NotImplementedError\n        yield Document()\n",
            signature(method, "")
        )
    };
    let methods: Vec<_> = module.methods.iter().map(method).collect();
    let body = if methods.is_empty() { "    pass\n".into() } else { methods.join("\n") };
    format!(
        "from collections.abc import AsyncIterator\n\nfrom {} import Document, IDerivation, \
         Request\n\n\nclass Derivation(IDerivation):\n{body}",
        module.types_name
    )
}
