//! Writes a collection for each sample file.

use std::path::{Path, PathBuf};

use flowc_runtime::error::{Error, Result, tell};
use flowc_runtime::input::origin::is_stdin;
use flowc_runtime::json::Pointer;
use flowc_runtime::run::flags::{FileFlags, InputFormat};
use serde_json::{Map, Value, json};

use super::keys::Candidates;
use super::seen::Seen;
use super::{catalog_of, token};

/// How many documents of an input are looked at.
const MOST_DOCUMENTS: usize = 1_000_000;

/// Whether `path` is a catalog, and not a sample of data.
pub fn is_catalog(path: &Path) -> bool {
    let has_captures = || {
        let file = std::fs::File::open(path)
            .ok()
            .filter(|file| file.metadata().is_ok_and(|file| file.len() < 16 << 20))?;
        let document: serde_yaml::Value =
            serde_yaml::from_reader(flowc_runtime::input::decode(file)).ok()?;
        document.get("captures").or(document.get("import")).map(drop)
    };
    path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml")
        || path.join("flow.yaml").is_file()
        || path.is_file() && has_captures().is_some()
}

/// Each of the `samples` is a file or a folder, perhaps after `COLLECTION=`.
pub fn discover(samples: &[PathBuf], flags: &FileFlags) -> Result<String> {
    let mut collections = Map::new();
    for sample in samples {
        let named =
            sample.to_str().and_then(|text| text.split_once('=')).filter(|_| !sample.exists());
        let (name, path) = match named {
            Some((name, path)) => (name.to_owned(), Path::new(path)),
            None => (format!("files/{}", name_of(sample)), &**sample),
        };
        if collections.contains_key(&name) {
            return Err(Error::new(format!("two samples would both be `{name}`"))
                .hint("name each as COLLECTION=FILE, or give the folder of a table's files"));
        }
        let spec = collection(&name, path, flags)?;
        collections.insert(name, spec);
    }
    catalog_of(collections)
}

fn name_of(sample: &Path) -> String {
    let name =
        sample.file_name().filter(|_| !is_stdin(sample)).unwrap_or_default().to_string_lossy();
    Some(token(name.split('.').next().unwrap_or_default()))
        .filter(|name| !name.is_empty())
        .unwrap_or("input".into())
}

fn collection(name: &str, path: &Path, flags: &FileFlags) -> Result<Value> {
    let (mut seen, mut count, mut is_text) = (Seen::default(), 0, false);
    let mut candidates = Candidates::new(name.rsplit('/').next().unwrap_or(name));
    flowc_runtime::input::sample(
        path,
        (name, flags),
        &flowc_connectors::BUILT,
        |mut document, format| {
            let meta = document
                .as_object_mut()
                .and_then(|members| members.remove("_meta"))
                .unwrap_or_default();
            if meta["ack"] != true {
                candidates.observe(&document, meta["op"].as_str());
                // A deletion may have zeros and empty strings for all but its key.
                (meta["op"] != "d").then(|| seen.observe(&document));
                count += 1;
            }
            is_text |= matches!(format, InputFormat::Csv | InputFormat::Tsv);
            count < MOST_DOCUMENTS
        },
    )?;
    if count == MOST_DOCUMENTS {
        tell(format_args!(
            "note: `{name}` is written from the first {MOST_DOCUMENTS} documents only"
        ));
    }

    let mut schema = seen.schema(is_text);
    let is_scalar = |field: &str| {
        ["integer", "string"].iter().any(|kind| schema["properties"][field]["type"] == *kind)
    };
    let (key, is_unique) = candidates.propose(is_scalar).ok_or_else(|| {
        let lack = if count == 0 { "no documents" } else { "no field that could be a key" };
        Error::new(format!("`{}` has {lack}", path.display()))
            .hint("a key needs a string or an integer in every document")
    })?;
    let shown = key.join("`, `");
    if is_unique {
        tell(format_args!(
            "note: `{name}` is keyed by `{shown}`; make sure that no two rows can share that"
        ));
        // This makes it a table, in which a document replaces the row of its key.
        schema["properties"]["_meta"] =
            json!({"type": "object", "properties": {"op": {"type": "string"}}});
    } else {
        tell(format_args!(
            "warning: no fields tell the rows of `{name}` apart, so it is a log, in which every document \
             counts; if a later one replaces an earlier, choose the key and declare `_meta.op`"
        ));
    }
    schema["required"] = json!(key);
    let pointers = Vec::from_iter(key.iter().map(|field| Pointer::of(&[field]).to_string()));
    Ok(json!({"key": pointers, "schema": schema}))
}
