//! The only code that reads a catalog's files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use url::Url;

use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span, Text};

const MAX_FILES: usize = 10_000;
const MAX_FILE_MIB: u64 = 16;

pub struct Files {
    documents: BTreeMap<Url, Node>,
    /// The URL and the root of each document, by file number.
    parsed: BTreeMap<usize, (Url, Node)>,
    /// The catalog's folder, as a whole path and as the user wrote it.
    folder: (PathBuf, PathBuf),
}

impl Files {
    /// Starts from the catalog at `path`, and gives its URL.
    pub fn new(path: &Path) -> Result<(Files, Url), Diagnostic> {
        if path.to_string_lossy().contains("://") {
            return Err(Diagnostic::error(not_local(path.display())));
        }
        let path = &if path.is_dir() { path.join("flow.yaml") } else { path.to_owned() };
        let whole = std::path::absolute(path).ok().filter(|whole| whole.is_file());
        let url = whole
            .and_then(|whole| Url::parse(Url::from_file_path(whole).ok()?.as_str()).ok())
            .ok_or_else(|| {
                Diagnostic::error(format!("there is no catalog file `{}`", path.display()))
                    .help("give the path of a flow.yaml, or start one with `flowc init`")
            })?;
        let parent = |path: &Path| path.parent().unwrap_or(Path::new("")).to_owned();
        let folder = (parent(&url.to_file_path().unwrap_or_default()), parent(path));
        Ok((Files { documents: BTreeMap::new(), parsed: BTreeMap::new(), folder }, url))
    }

    pub fn url(&self, file: usize) -> &Url {
        &self.parsed[&file].0
    }

    pub fn root(&self, file: usize) -> &Node {
        &self.parsed[&file].1
    }

    /// The URL that the string at `node` names, from the file it stands in.
    pub fn resolve(&self, node: &Node) -> Result<Url, Diagnostic> {
        let reference: String = node.parse()?;
        self.url(node.file())
            .join(&reference)
            .map_err(|cause| node.error(format!("`{reference}` is not a path or URL: {cause}")))
    }

    /// Reads a file into the report's sources.
    pub fn read(&self, url: &Url, report: &mut Report) -> Result<usize, String> {
        let path = url.to_file_path().ok().filter(|_| url.scheme() == "file");
        let path = path.ok_or_else(|| not_local(url))?;
        let shown = path
            .strip_prefix(&self.folder.0)
            .map_or_else(|_| path.clone(), |inside| self.folder.1.join(inside));
        let text = match report.sources.len() {
            MAX_FILES.. => {
                return Err(format!("the catalog has more than the limit of {MAX_FILES} files"));
            }
            _ => read_text(&path)
                .map_err(|cause| format!("cannot read `{}`: {cause}", shown.display()))?,
        };
        Ok(report.sources.add(shown.display().to_string(), text))
    }

    /// Adds a YAML document that flowc generated, as if it were a file beside the catalog at `url`.
    pub fn invent(
        &mut self,
        url: &Url,
        value: &serde_json::Value,
        report: &mut Report,
    ) -> Result<Node, Diagnostic> {
        let file = report.sources.add("<flowc>".into(), value.to_string());
        let root = Node::parse_file(file, report.sources.text(file))?;
        self.parsed.insert(file, (url.clone(), root.clone()));
        Ok(root)
    }

    /// Loads the YAML document at `url`. If the file cannot be read, the caller must add the
    /// location to the diagnostic.
    pub fn document(&mut self, url: &Url, report: &mut Report) -> Result<Node, Diagnostic> {
        if let Some(root) = self.documents.get(url) {
            return Ok(root.clone());
        }
        let file = self.read(url, report).map_err(Diagnostic::error)?;
        let root = Node::parse_file(file, report.sources.text(file))?;
        self.documents.insert(url.clone(), root.clone());
        self.parsed.insert(file, (url.clone(), root.clone()));
        Ok(root)
    }

    /// The document that the string at `node` names.
    pub fn linked(&mut self, node: &Node, report: &mut Report) -> Result<Node, Diagnostic> {
        let url = self.resolve(node)?;
        self.document(&url, report)
            .map_err(|fault| if fault.span.is_none() { fault.at(&node.span()) } else { fault })
    }

    pub fn text(&self, node: &Node, report: &mut Report) -> Result<Text, Diagnostic> {
        self.text_beside(self.url(node.file()), Text::new(node.parse()?, node.span()), report)
    }

    /// Returns the node's own text if it has any white space, and otherwise the contents of the
    /// file that it names.
    pub fn text_beside(
        &self,
        base: &Url,
        written: Text,
        report: &mut Report,
    ) -> Result<Text, Diagnostic> {
        if written.content.contains(char::is_whitespace) {
            return Ok(written);
        }
        let url = base
            .join(&written.content)
            .map_err(|cause| format!("`{}` is not a path or URL: {cause}", written.content));
        let file = url.and_then(|url| self.read(&url, report)).map_err(|cause| {
            let help = "a value without white space names a file; SQL written in place needs a space in it";
            Diagnostic::error(cause).at(&written.span).help(help)
        })?;
        let content = report.sources.text(file).to_owned();
        let span = Span { file, range: 0..content.len() };
        Ok(Text::new(content, span))
    }
}

fn not_local(url: impl std::fmt::Display) -> String {
    format!(
        "`{url}` is not a local file, and flowc fetches nothing: save a copy beside the catalog"
    )
}

fn read_text(path: &Path) -> Result<String, Box<dyn std::error::Error>> {
    let mut bytes = Vec::new();
    flowc_runtime::input::decode(File::open(path)?)
        .take((MAX_FILE_MIB << 20) + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_MIB << 20 {
        return Err(format!("it is larger than the limit of {MAX_FILE_MIB} MiB").into());
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        format!(
            "line {} is not UTF-8; save the file as that",
            valid.split(|byte| *byte == b'\n').count()
        )
        .into()
    })
}
