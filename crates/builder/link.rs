//! Makes a module of each entry in the compiler's PTX, with the functions and constants that it
//! uses. The driver compiles a whole module when it is loaded, so a first call pays for one entry.

use crate::{Modules, Result};
use std::collections::{BTreeSet, HashMap, HashSet};

/// What `rowfuse_device::hint` leaves in a body, for the place between its signature and its brace.
const DIRECTIVE: &str = "directive: ";
/// The one kind of comment that stays: an instruction that the runtime turns on for sm_89.
const FOR_ADA: &str = " sm_89: ";
/// Comments that name the least target that has an instruction, declare a shared array, and ask for
/// an alignment.
const NEEDS: &str = "needs: ";
const DECLARE: &str = "declare: ";
const SHARED_ALIGNMENT: &str = "shared alignment: ";
/// The last parameter of an entry that uses `rowfuse_device::tma`. rustc cannot align one so.
const TENSOR_MAPS: &str = ".param .align 64 .b8 TENSOR_MAPS[1280]";

/// A function or a variable, without its comments.
#[derive(Default)]
struct Item {
    /// All of a variable or a declaration, and what comes before a function's brace.
    head: String,
    body: String,
    needs: Needs,
}

/// What code asks of its module.
#[derive(Clone, Default)]
struct Needs {
    /// The names of targets sort as the targets do.
    target: String,
    shared_alignment: u32,
    declarations: BTreeSet<String>,
}

impl Needs {
    fn add(&mut self, target: &str, shared_alignment: u32) {
        self.target = target.max(&self.target).into();
        self.shared_alignment = shared_alignment.max(self.shared_alignment);
    }
}

/// The output of one unit of compilation.
#[derive(Default)]
struct Unit {
    header: String,
    entries: Vec<Item>,
    /// The other items by name: the definition, or else a declaration of what another unit defines.
    others: HashMap<String, Item>,
}

pub fn modules(texts: &[String]) -> Result<Modules> {
    let units: Vec<_> = texts.iter().map(|text| Unit::parse(text)).collect();
    let mut modules = Modules::new();
    for (index, unit) in units.iter().enumerate() {
        for entry in &unit.entries {
            let mut module = Module {
                units: &units,
                taken: HashSet::new(),
                parts: Default::default(),
                needs: Needs::default(),
            };
            let name = entry.name();
            let blame = |error| format!("the kernel {name} {error}");
            let code = module.resolved(index, entry).map_err(blame)?;
            let text = module.around(&unit.header, code);
            if modules.insert(name.into(), text).is_some() {
                return Err(format!("two kernels have the name {name}").into());
            }
        }
    }
    Ok(modules)
}

struct Module<'a> {
    units: &'a [Unit],
    taken: HashSet<String>,
    /// PTX has to declare a name before its use: the prototypes, the variables, the functions.
    parts: [String; 3],
    needs: Needs,
}

impl Module<'_> {
    /// The whole text, or none if the header's target cannot run the entry.
    fn around(&self, header: &str, mut entry: String) -> String {
        let header = match self.needs.target.as_str() {
            "" => header.into(),
            target if header.contains(".target sm_90") => header.replace("sm_90", target),
            _ => return String::new(),
        };
        if entry.contains("TENSOR_MAPS") {
            entry = entry.replacen("\n)\n", &format!(",\n{TENSOR_MAPS}\n)\n"), 1);
        }
        // Rust has no attribute for shared memory. `rowfuse_device::shared` takes this symbol's address.
        let alignment = self.needs.shared_alignment.max(128);
        let shared = format!(".extern .shared .align {alignment} .b8 SHARED[];\n");
        let arrays = self.needs.declarations.iter().cloned().collect();
        [header, shared, arrays, self.parts.concat(), entry].concat()
    }

    /// The text of an item of unit `home`, once all that it names is in the module.
    fn resolved(&mut self, home: usize, item: &Item) -> Result<String> {
        (self.needs).add(&item.needs.target, item.needs.shared_alignment);
        (self.needs.declarations).extend(item.needs.declarations.iter().cloned());
        let (text, known) = (item.head.clone() + &item.body, &self.units[home].others);
        if known.is_empty() {
            return Ok(text);
        }
        let mut resolved = String::new();
        for piece in text.split_inclusive(|letter| !is_in_name(letter)) {
            let word = piece.trim_end_matches(|letter| !is_in_name(letter));
            match known.contains_key(word) {
                true => resolved += &(self.take(home, word)? + &piece[word.len()..]),
                false => resolved += piece,
            }
        }
        Ok(resolved)
    }

    /// Adds what `name` means in unit `user`, and returns the name that it has in the module.
    fn take(&mut self, user: usize, name: &str) -> Result<String> {
        let units = self.units;
        // The driver has these.
        if matches!(name, "vprintf" | "__assertfail") {
            let item = &units[user].others[name];
            self.needs.declarations.insert(item.head.clone());
            return Ok(name.into());
        }
        let defines = |home: &usize| {
            let item = units[*home].others.get(name);
            item.is_some_and(|it| !it.is_declaration() && (*home == user || it.is_public()))
        };
        let Some(home) = [user].into_iter().chain(0..units.len()).find(defines) else {
            return Err(format!("uses {name}, which has no code for the GPU").into());
        };
        let item = &units[home].others[name];
        // Two units may each have a private item of one name.
        let unique = match item.is_public() {
            true => name.into(),
            false => format!("{name}${home}"),
        };
        if self.taken.insert(unique.clone()) {
            let text = self.resolved(home, item)?;
            let [prototypes, variables, functions] = &mut self.parts;
            match text.split_once("\n{\n") {
                Some((signature, _)) => {
                    *prototypes += &format!("{signature};\n");
                    *functions += &text;
                }
                None => *variables += &text,
            }
        }
        Ok(unique)
    }
}

impl Unit {
    fn parse(text: &str) -> Self {
        let (mut unit, mut item, mut depth) = (Self::default(), Item::default(), 0);
        for line in text.lines() {
            let (code, comment) = line.split_once("//").unwrap_or((line, ""));
            item.heed(comment.trim());
            let code = if comment.starts_with(FOR_ADA) {
                line
            } else {
                code
            }
            .trim();
            let is_header = |start| code.starts_with(start);
            let part = match code {
                "" => continue,
                _ if depth > 0 || code == "{" => &mut item.body,
                _ if is_header(".version") || is_header(".target") || is_header(".address_") => {
                    &mut unit.header
                }
                _ => &mut item.head,
            };
            part.extend([code, "\n"]);
            depth += code.matches('{').count();
            depth -= code.matches('}').count();
            if depth == 0 && code.ends_with([';', '}']) {
                unit.add(std::mem::take(&mut item));
            }
        }
        unit
    }

    fn add(&mut self, item: Item) {
        if item.head.contains(".entry ") {
            self.entries.push(item);
        } else if !item.is_declaration() || !self.others.contains_key(item.name()) {
            self.others.insert(item.name().into(), item);
        }
    }
}

impl Item {
    fn heed(&mut self, comment: &str) {
        if let Some(directive) = comment.strip_prefix(DIRECTIVE) {
            if !self.head.lines().any(|line| line == directive) {
                self.head.extend([directive, "\n"]);
            }
        } else if let Some(target) = comment.strip_prefix(NEEDS) {
            self.needs.add(target, 0);
        } else if let Some(line) = comment.strip_prefix(DECLARE) {
            self.needs.declarations.insert(format!("{line}\n"));
        } else if let Some(bytes) = comment.strip_prefix(SHARED_ALIGNMENT) {
            self.needs.add("", bytes.parse().unwrap_or(0));
        }
    }

    /// The first word that is not a directive or a number, after a function's result.
    fn name(&self) -> &str {
        let after_result = match self.head.split_once(".func ") {
            Some((_, rest)) if rest.trim_start().starts_with('(') => rest.split_once(')'),
            _ => None,
        };
        let words = after_result.map_or(&*self.head, |(_, rest)| rest);
        let mut words = words.split(|letter| !is_in_name(letter) && letter != '.');
        let is_name = |word: &&str| word.starts_with(|it: char| is_in_name(it) && !it.is_numeric());
        words.find(is_name).unwrap_or_default()
    }

    fn is_declaration(&self) -> bool {
        self.head.starts_with(".extern") || (self.head.contains(".func ") && self.body.is_empty())
    }

    fn is_public(&self) -> bool {
        self.head.starts_with(".visible") || self.head.starts_with(".weak")
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '%')
}

#[cfg(test)]
mod tests {
    use super::modules;

    const USER: &str = "
        .version 8.1
        .target sm_80
        .extern .func  (.param .b32 func_retval0) far
        (
            .param .b32 far_param_0
        )
        ;
        .global .align 1 .b8 table[2] = {1, 2};
        .global .align 1 .b8 unused[1] = {3};
        .visible .entry recall( // a call
        )
        {
            // directive: .maxnreg 40
            mov.b64 %rd1, table;
            { call.uni (retval0), far, (param0); }
        }
        .visible .entry plain()
        {
            ret;
        }";
    const LIBRARY: &str = "
        .global .align 1 .b8 table[1] = {9};
        .visible .func  (.param .b32 func_retval0) far(
            .param .b32 far_param_0
        )
        {
            ld.global.b8 %r1, [table];
        }";

    #[test]
    fn a_module_has_what_its_entry_uses_and_no_more() {
        let modules = modules(&[USER.into(), LIBRARY.into()]).unwrap();
        let mut rest = modules["recall"].as_str();
        for piece in [
            ".target sm_80",
            "far(\n.param .b32 far_param_0\n);",
            "table$0[2] = {1, 2};",
            "table$1[1] = {9};",
            "[table$1];",
            "recall(\n)\n.maxnreg 40\n{\nmov.b64 %rd1, table$0;",
        ] {
            rest = rest.split_once(piece).expect(piece).1;
        }
        assert!(!modules["recall"].contains("unused") && !modules["plain"].contains("table"));
    }

    #[test]
    fn an_entry_gets_the_target_alignment_and_maps_that_it_needs() {
        let unit = ".target sm_90
            .visible .entry hopper(
                .param .u32 count
            )
            {
                // needs: sm_90a
                // needs: sm_90
                // shared alignment: 1024
                mov.u64 %rd1, TENSOR_MAPS;
            }";
        let text = &modules(&[unit.into()]).unwrap()["hopper"];
        assert!(text.starts_with(".target sm_90a\n.extern .shared .align 1024 "));
        assert!(text.contains("count,\n.param .align 64 .b8 TENSOR_MAPS[1280]\n)"));
        let older = unit.replace(".target sm_90", ".target sm_80");
        assert_eq!(modules(&[older]).unwrap()["hopper"], "");
    }

    #[test]
    fn a_missing_function_is_named() {
        let error = modules(&[USER.into()]).unwrap_err().to_string();
        assert!(error.starts_with("the kernel recall uses far,"), "{error}");
    }
}
