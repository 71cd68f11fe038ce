//! Imports point one way: no circle among the top modules of the binary, or of any crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// For each top module, the names at the crate's root that it uses.
type Imports = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Crate {
    imports: Imports,
    /// The names that the root takes from its modules with `use`, each with that module.
    reexports: BTreeMap<String, String>,
}

impl Crate {
    fn read(src: &Path) -> Self {
        let root = ["main.rs", "lib.rs"].map(|name| src.join(name)).into_iter().find(|file| file.exists());
        let mut this = Self::default();
        this.read_module(tokens_of(&root.expect("a crate has a root")), src, &[]);
        this
    }

    /// `dir` holds the files of the module's children, and `module` is its path below the root.
    fn read_module(&mut self, tokens: TokenStream, dir: &Path, module: &[String]) {
        let tokens = without_test_code(tokens);
        let mut at = 0;
        while at < tokens.len() {
            match &tokens[at..] {
                [keyword, name, body, ..] if is(keyword, "mod") => {
                    let name = name.to_string();
                    let inner = match body {
                        TokenTree::Group(body) => body.stream(),
                        _ => tokens_of(&file_of_module(dir, &name)),
                    };
                    self.read_module(inner, &dir.join(&name), &[module, std::slice::from_ref(&name)].concat());
                    at += 2;
                }
                [keyword, path @ ..] if module.is_empty() && is(keyword, "use") => self.note_reexports(path),
                [TokenTree::Group(group), ..] => self.read_module(group.stream(), dir, module),
                path if !module.is_empty() => {
                    self.imports.entry(module[0].clone()).or_default().extend(names_at_root(path, module.len()));
                }
                _ => {}
            }
            at += 1;
        }
    }

    fn note_reexports(&mut self, path: &[TokenTree]) {
        let statement: TokenStream = path.iter().take_while(|token| !is(token, ";")).cloned().collect();
        let mut names = identifiers(statement).into_iter().filter(|name| name != "self" && name != "crate");
        if let Some(module) = names.next() {
            self.reexports.extend(names.map(|name| (name, module.clone())));
        }
    }

    /// The other top modules that one imports.
    fn imported_by(&self, module: &str) -> BTreeSet<&str> {
        let mut modules = BTreeSet::new();
        for name in &self.imports[module] {
            let owner = if self.imports.contains_key(name) { Some(name) } else { self.reexports.get(name) };
            modules.extend(owner.filter(|owner| self.imports.contains_key(*owner)).map(String::as_str));
        }
        modules.remove(module);
        modules
    }

    /// Some circle, as `a -> b -> a`.
    fn circle(&self) -> Option<String> {
        let mut cleared = BTreeSet::new();
        self.imports.keys().find_map(|module| self.circle_from(module, &mut Vec::new(), &mut cleared))
    }

    fn circle_from<'a>(
        &'a self,
        module: &'a str,
        path: &mut Vec<&'a str>,
        cleared: &mut BTreeSet<&'a str>,
    ) -> Option<String> {
        if let Some(start) = path.iter().position(|earlier| *earlier == module) {
            return Some(format!("{} -> {module}", path[start..].join(" -> ")));
        }
        if cleared.contains(module) {
            return None;
        }
        path.push(module);
        let circle = self.imported_by(module).into_iter().find_map(|next| self.circle_from(next, path, cleared));
        path.pop();
        cleared.insert(module);
        circle
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn tokens_of(file: &Path) -> TokenStream {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    text.parse().unwrap()
}

fn file_of_module(dir: &Path, name: &str) -> PathBuf {
    let file = dir.join(format!("{name}.rs"));
    if file.exists() { file } else { dir.join(name).join("mod.rs") }
}

fn identifiers(tokens: TokenStream) -> Vec<String> {
    let of_token = |token| match token {
        TokenTree::Ident(name) => vec![name.to_string()],
        TokenTree::Group(group) => identifiers(group.stream()),
        _ => Vec::new(),
    };
    tokens.into_iter().flat_map(of_token).collect()
}

/// Leaves out each item marked `#[cfg(test)]`, up to its semicolon or its body in braces.
fn without_test_code(tokens: TokenStream) -> Vec<TokenTree> {
    let mut kept = Vec::new();
    let mut skipping = false;
    for token in tokens {
        match &token {
            TokenTree::Group(group) if skipping => skipping = group.delimiter() != Delimiter::Brace,
            _ if skipping => skipping = !is(&token, ";"),
            TokenTree::Group(group) if group.delimiter() == Delimiter::Bracket => {
                skipping = identifiers(group.stream()) == ["cfg", "test"];
                kept.push(token);
            }
            _ => kept.push(token),
        }
    }
    kept
}

/// What a path names at the crate's root, if it starts with `crate` or with as many `super`s as its module is deep.
fn names_at_root(path: &[TokenTree], depth: usize) -> Vec<String> {
    // A segment is three tokens: a name and two colons.
    let starts_with = |word, times| {
        let segments = path.chunks_exact(3).take(times);
        segments.filter(|segment| is(&segment[0], word) && is(&segment[1], ":")).count() == times
    };
    let next = if starts_with("crate", 1) {
        path.get(3)
    } else if starts_with("super", depth) {
        path.get(3 * depth)
    } else {
        None
    };
    match next {
        Some(TokenTree::Group(list)) => {
            let list: Vec<_> = list.stream().into_iter().collect();
            list.split(|token| is(token, ",")).filter_map(<[_]>::first).map(ToString::to_string).collect()
        }
        name => name.map(ToString::to_string).into_iter().collect(),
    }
}

#[test]
fn no_top_modules_import_each_other_in_a_circle() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = fs::read_dir(project.join("crates")).into_iter().flatten();
    let sources = crates.map(|entry| entry.unwrap().path().join("src")).chain([project.join("src")]);
    let circle_in = |src: PathBuf| Some(format!("{}: {}", src.display(), Crate::read(&src).circle()?));
    let circles: Vec<_> = sources.filter_map(circle_in).collect();
    assert!(circles.is_empty(), "modules import each other in a circle:\n{}", circles.join("\n"));
}

/// The circle in a crate where `a` imports `b`, and `b::inner` has this code.
fn circle_with(code: &str) -> Option<String> {
    let src = tempfile::tempdir().unwrap();
    fs::create_dir(src.path().join("b")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; pub mod b; pub use self::a::Exported;"),
        ("a.rs", "use super::b::Thing;"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", code),
    ] {
        fs::write(src.path().join(file), text).unwrap();
    }
    Crate::read(src.path()).circle()
}

#[test]
fn every_form_of_import_can_close_a_circle() {
    for code in [
        "use crate::a::Thing;",
        "use crate::{b::Other, a::{self, Thing}};",
        "use super::super::a;",
        "use crate::Exported;",
        "fn run() { crate::a::run() }",
        "#[cfg(test)] mod tests; use crate::a;",
    ] {
        assert_eq!(circle_with(code).as_deref(), Some("a -> b -> a"), "{code}");
    }
}

#[test]
fn tests_comments_and_siblings_close_no_circle() {
    for code in ["#[cfg(test)] mod tests { use crate::a; }", "/// See [`crate::a`].\nfn run() {}", "use super::a;"] {
        assert_eq!(circle_with(code), None, "{code}");
    }
}
