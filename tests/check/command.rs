//! `rowfuse check`, as it is typed.

use std::process::Command;

/// The exit status, and all that was printed.
fn check(arguments: &str) -> (Option<i32>, String) {
    // A test executable that was copied to another machine has the program beside it.
    let beside = std::env::current_exe().unwrap().with_file_name("rowfuse");
    let program = if beside.exists() {
        beside
    } else {
        env!("CARGO_BIN_EXE_rowfuse").into()
    };
    let mut command = Command::new(program);
    command
        .args(["check", "--device", "sim"])
        .args(arguments.split(' '));
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), text)
}

#[test]
fn a_listed_name_runs_that_case() {
    let (status, names) = check("--list hard/cancellation");
    assert_eq!(status, Some(0), "{names}");
    let (status, text) = check(names.lines().next().unwrap());
    assert_eq!(status, Some(0), "{text}");
    assert!(text.contains("CPU simulator (sm_"), "{text}");
    assert!(text.contains("cases: 1 passed, 0 failed"), "{text}");
    assert!(text.contains("entries: 1 of "), "{text}");
}

#[test]
fn a_random_case_is_named_by_its_own_seed() {
    let (_, three) = check("--list --random 3 --seed 40 random/");
    let (_, last) = check("--list --random 1 --seed 42 random/");
    assert!(last.starts_with("random/42/"), "{last}");
    assert_eq!(three.lines().nth(2), last.lines().next());
}

#[test]
fn what_cannot_run_is_refused() {
    for (arguments, words) in [
        ("no-such-case", "no name contains \"no-such-case\""),
        ("--proofs", "--proofs needs a GPU"),
        ("--arch sm_70", "neither sm_80 nor sm_90"),
        ("--jobs 0", "--jobs"),
    ] {
        let (status, text) = check(arguments);
        assert_eq!(status, Some(2), "{text}");
        assert!(text.contains(words), "{text}");
    }
}
