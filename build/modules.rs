//! Splits the compiler's PTX into one module per entry, and writes the table that embeds them.
//! The driver compiles a whole module when it is loaded, so a first call pays for one entry only.

use crate::{
    Result,
    compiler::{ARCHITECTURES, digest},
};
use std::{collections::BTreeMap, fmt::Write, fs, path::Path};

const ENTRY: &str = ".visible .entry ";
/// What `device::limit_registers` leaves in a body.
const REGISTER_LIMIT: &str = "// .maxnreg ";
/// The loops that are left have few turns, so unrolling them would only cost registers.
const NO_UNROLLING: &str = ".pragma \"nounroll\";\n";
/// Rust has no attribute for shared memory. `device::shared` takes this symbol's address.
const SHARED_MEMORY: &str = ".extern .shared .align 128 .b8 SHARED[];\n";

pub fn embed(compiled: &Path, out: &Path) -> Result<()> {
    let mut table = String::new();
    let mut everything = Vec::new();
    for architecture in ARCHITECTURES {
        let modules = split(&fs::read_to_string(
            compiled.join(format!("{architecture}.ptx")),
        )?)?;
        let folder = out.join(architecture);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        writeln!(table, "static {}: &[Ptx] = &[", architecture.to_uppercase())?;
        for (entry, text) in &modules {
            let path = folder.join(format!("{entry}.ptx"));
            fs::write(&path, text)?;
            writeln!(
                table,
                "Ptx {{ entry: {entry:?}, text: include_str!({path:?}) }},"
            )?;
        }
        table.push_str("];\n");
        everything.push(modules);
    }
    println!(
        "cargo::rustc-env=ROWFUSE_KERNEL_BUILD={}",
        digest(everything)
    );
    Ok(fs::write(out.join("modules.rs"), table)?)
}

/// Everything inlines, so an entry needs nothing but the file's three header lines.
fn split(ptx: &str) -> Result<BTreeMap<String, String>> {
    let is_header = |line: &&str| {
        let directives = [".version", ".target", ".address_size"];
        directives.iter().any(|name| line.starts_with(name))
    };
    let header = ptx.lines().filter(is_header).collect::<Vec<_>>().join("\n");
    let mut modules = BTreeMap::new();
    for text in ptx.split(ENTRY).skip(1) {
        let (name, _) = text.split_once('(').ok_or("an entry has no parameters")?;
        let (signature, rest) = text.split_once("{\n").ok_or("an entry has no body")?;
        let (body, _) = rest.split_once("\n}\n").ok_or("an entry has no end")?;
        let (_, limit) = body
            .split_once(REGISTER_LIMIT)
            .ok_or("an entry has no register limit")?;
        let limit = limit.lines().next().unwrap_or_default();
        let body = without_comments(body);
        if body.contains("call") {
            return Err(format!("the kernel {name} holds a call that was not inlined").into());
        }
        let module = format!(
            "{header}\n{SHARED_MEMORY}{ENTRY}{signature}.maxnreg {limit}\n{NO_UNROLLING}{{\n{body}}}\n"
        );
        modules.insert(name.to_owned(), module);
    }
    Ok(modules)
}

fn without_comments(body: &str) -> String {
    body.lines()
        .map(|line| line.split_once("//").map_or(line, |(code, _)| code).trim())
        .filter(|code| !code.is_empty())
        .flat_map(|code| [code, "\n"])
        .collect()
}
