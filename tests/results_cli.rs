//! Result files, `rowfuse compare` and `rowfuse plot`, as a user meets them.
#![cfg(feature = "cli")]

use rowfuse::results::{Format, Metadata, ResultFile, Row, Writer};
use std::{fs, path::Path, process::Command};

const OURS: &str = include_str!("data/results-v1.tsv");
const JSON: &str = include_str!("data/results-v1.json");
const ORIGINAL: &str = include_str!("data/results-original.tsv");
const HEADER: &str = "kind\ttag\tdtype\tquant\tM\tN\tms\tGBs\tnote\n";

fn parse(text: &str) -> ResultFile {
    ResultFile::parse(text.as_bytes()).unwrap()
}

struct Outcome {
    status: Option<i32>,
    out: String,
    errors: String,
    folder: tempfile::TempDir,
}

impl Outcome {
    /// The lines of standard output, with single spaces.
    fn lines(&self) -> Vec<String> {
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        self.out.lines().map(squeeze).collect()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }
}

/// Runs the program in a folder that holds `a.tsv` and `b.tsv`.
fn run(command: &str, a: &str, b: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.tsv"), a).unwrap();
    fs::write(folder.path().join("b.tsv"), b).unwrap();
    let mut program = Command::new(env!("CARGO_BIN_EXE_rowfuse"));
    let output = program
        .args(command.split(' '))
        .current_dir(&folder)
        .output()
        .unwrap();
    Outcome {
        status: output.status.code(),
        out: String::from_utf8(output.stdout).unwrap(),
        errors: String::from_utf8(output.stderr).unwrap(),
        folder,
    }
}

/// A file with a row for each time, whose M counts from 1.
fn times(times: &[&str], spread: &str) -> String {
    let rows = (1..).zip(times);
    let rows = rows.map(|(m, ms)| format!("fwd\tt\tbf16\tnone\t{m}\t8\t{ms}\t1\t\t{spread}\n"));
    HEADER.replace('\n', "\tspread_percent\n") + &rows.collect::<String>()
}

#[test]
fn version_1_opens_whole_and_is_what_is_written() {
    let file = parse(OURS);
    assert_eq!(file.metadata.get("device"), Some("Example GPU"));
    assert_eq!((file.rows.len(), file.rows[3].ms), (7, Some(0.00123456)));
    assert_eq!(file.rows[2].note, "=wrong\tresult\nin row 3");
    assert_eq!(file.rows[6].baseline_extra_bytes, Some(752 << 20));
    assert_eq!(parse(JSON).rows, file.rows);
    for (format, text) in [(Format::Tsv, OURS), (Format::Json, JSON)] {
        assert_eq!(format.render(&file.metadata, &file.rows).unwrap(), text);
    }
}

#[test]
fn the_file_is_whole_after_each_row_and_untouched_before_the_first() {
    let (folder, ours) = (tempfile::tempdir().unwrap(), parse(OURS));
    for name in ["out.tsv", "out.csv", "out.json"] {
        let path = folder.path().join(name);
        let create = || Writer::create(&path, Format::of(&path), &ours.metadata).unwrap();
        drop(create());
        assert!(!path.exists());

        let earlier = "earlier results\n".repeat(500);
        fs::write(&path, &earlier).unwrap();
        drop(create());
        assert_eq!(fs::read_to_string(&path).unwrap(), earlier);

        let mut writer = create();
        for (index, row) in ours.rows.iter().enumerate() {
            writer.write(row).unwrap();
            assert_eq!(ResultFile::open(&path).unwrap().rows, ours.rows[..=index]);
        }
        drop(writer);
        assert_eq!(ResultFile::open(&path).unwrap().rows, ours.rows);
    }
    for path in [
        &folder.path().join("absent/out.tsv"),
        folder.path(),
        Path::new(""),
    ] {
        let error = Writer::create(path, Format::Tsv, &ours.metadata).err();
        assert!(error.unwrap().to_string().starts_with("cannot write"));
    }
}

#[test]
fn compare_reads_the_original_tools_file_beside_ours() {
    let outcome = run("compare a.tsv b.tsv", ORIGINAL, OURS);
    assert_eq!((outcome.status, outcome.errors.as_str()), (Some(0), ""));
    let lines = outcome.lines();
    for expected in [
        "fwd bfloat16 none 8192 4096 0.1000 0.05000 1342.6 2685.2 2.000 +",
        "fwd bfloat16 fp8 8192 4096 0.03600 0.04000 2797.3 2517.6 0.900 - ~",
        r"failed in B: bwd float16 none 29x17389: =wrong\tresult\nin row 3",
        r"only in A, and failed: bwd float16 none 256x65536: RuntimeError: too wide, see C:\temp",
        "only in A: fwd float16 none 4096x1024",
        "only in B: fwd_tiled float32 none 262144x4096 (tuned)",
    ] {
        assert!(lines.contains(&expected.into()), "{expected}\n{lines:#?}");
    }
    assert_eq!(
        lines.last().unwrap(),
        "geomean 1.342 min 0.900 max 2.000 count 2"
    );
}

#[test]
fn the_marks_begin_exactly_at_their_thresholds() {
    let a = times(&["0.105", "0.1049", "0.0951", "0.095"], "");
    let lines = run("compare a.tsv b.tsv", &a, &times(&["0.1"; 4], "")).lines();
    let ends = lines[4..8]
        .iter()
        .map(|line| line.split(" 1.00 1.00 ").last().unwrap());
    assert_eq!(
        ends.collect::<Vec<_>>(),
        ["1.050 +", "1.049", "0.951", "0.950 -"]
    );
}

#[test]
fn the_gate_fails_on_a_regression_and_on_no_evidence() {
    for (b, spread, status) in [
        (["1", "1"], "", 0),
        (["1.25", "1.25"], "", 0),
        (["0.5", "1.3"], "", 1),
        (["0.5", "1.3"], "40", 0),
        (["1.3", "1.3"], "40", 1),
        (["0.5", "nan"], "", 1),
        (["0.5", "0"], "", 1),
    ] {
        let a = times(&["1", "1"], "");
        let outcome = run(
            "compare a.tsv b.tsv --fail-below 0.8",
            &a,
            &times(&b, spread),
        );
        assert_eq!(outcome.status, Some(status), "{b:?} {spread}");
        assert_eq!(outcome.errors.contains("regression"), status == 1);
    }
    let unrelated = run(
        "compare a.tsv b.tsv --fail-below 0.8",
        OURS,
        &times(&["1"], ""),
    );
    assert_eq!(unrelated.status, Some(1));
    assert_eq!(
        run("compare a.tsv b.tsv --fail-below nan", OURS, OURS).status,
        Some(2)
    );
}

#[test]
fn the_strict_gate_fails_on_a_cell_that_either_file_lacks() {
    let (whole, part) = (times(&["1"; 16], ""), times(&["1"; 2], ""));
    let lenient = run("compare a.tsv b.tsv --fail-below 0.9", &whole, &part);
    assert_eq!(lenient.status, Some(0));
    assert!(
        lenient
            .errors
            .contains("14 of 16 cells are in one file only")
    );
    for command in [
        "compare a.tsv b.tsv --strict",
        "bench --compare a.tsv b.tsv --fail-below 0.9 --strict",
    ] {
        for (a, b, message, count) in [
            (&whole, &whole, "regression", 0),
            (&whole, &part, "is not in B", 14),
            (&part, &whole, "is not in A", 14),
            (&part, &times(&["1", "nan"], ""), "failed in B", 1),
        ] {
            let outcome = run(command, a, b);
            assert_eq!(outcome.status, Some(i32::from(count > 0)));
            assert_eq!(outcome.errors.matches(message).count(), count);
        }
    }
}

#[test]
fn a_csv_has_commas_and_reads_back_whole() {
    let mut file = parse(OURS);
    file.rows[0].tag = "a, \"b\",".into();
    let metadata = file.metadata.with("tag", &file.rows[0].tag);
    let format = Format::of(Path::new("x.CSV"));
    let csv = format.render(&metadata, &file.rows).unwrap();
    assert!(csv.contains("\nkind,tag,dtype,quant,M,N,ms,") && !csv.contains('\t'));
    let again = parse(&csv);
    assert_eq!((again.metadata, again.rows), (metadata, file.rows));
}

#[test]
fn further_columns_decide_only_where_they_tell_cells_apart() {
    let summary = |a: &str, b: &str| run("compare a.tsv b.tsv", a, b).lines().pop().unwrap();
    assert_eq!(
        summary(OURS, JSON),
        "geomean 1.000 min 1.000 max 1.000 count 6"
    );
    let untuned: String = OURS
        .split_inclusive('\n')
        .filter(|line| !line.contains("yes"))
        .collect();
    let tuned = untuned.replace("\tno\t", "\tyes\t");
    assert!(summary(&untuned, &tuned).ends_with("count 5"));
    assert!(summary(OURS, &tuned).ends_with("min 0.967 max 1.000 count 5"));
    assert!(summary(OURS, &OURS.replace("decode", "widths")).ends_with("count 5"));
}

#[test]
fn doubtful_comparisons_get_warnings() {
    let warnings = |b: &str| run("compare a.tsv b.tsv", OURS, b).errors;
    assert!(warnings(&OURS.replace("Example", "Other")).contains("the devices differ"));
    assert!(warnings(&OURS.replace("cold", "sustained")).contains("timing methods differ"));
    let repeated = warnings(&(OURS.to_owned() + OURS));
    assert!(repeated.contains("line 26 repeats fwd bfloat16 none 8192x4096 from line 10"));
}

#[test]
fn a_cell_under_two_tags_needs_a_choice() {
    let both = times(&["3"], "") + &times(&["2"], "").replace("\tt\t", "\tu\t");
    let refused = run("compare a.tsv b.tsv", &both, &both);
    assert_eq!(refused.status, Some(2));
    assert!(
        refused
            .errors
            .contains("a.tsv: line 2 and line 4 both hold")
    );
    let chosen = run("compare a.tsv b.tsv --tag-a t --tag-b u", &both, &both);
    assert_eq!(
        chosen.lines().pop().unwrap(),
        "geomean 1.500 min 1.500 max 1.500 count 1"
    );
}

#[test]
fn spreadsheets_and_editors_change_nothing() {
    let expected = parse(OURS);
    let (facts, table) = OURS.split_at(OURS.find("kind\t").unwrap());
    let each_line = |text: &str, change: &dyn Fn(Vec<&str>) -> String| -> String {
        let lines = text.lines().map(|line| change(line.split('\t').collect()));
        lines.map(|line| line + "\n").collect()
    };
    let quoted_and_padded = |mut cells: Vec<&str>| {
        cells.resize(21, "");
        format!("\"{}\"", cells.join("\",\""))
    };
    let reversed = |cells: Vec<&str>| cells.into_iter().rev().collect::<Vec<_>>().join("\t");
    let texts = [
        format!("\u{feff}{}", OURS.replace('\n', "\r\n")),
        OURS.replace('\n', "\r"),
        format!("```tsv\n{OURS}```\n"),
        OURS.replace("nan", "#DIV/0!"),
        OURS.replace('\n', "\n\n\t\t\n"),
        OURS.replace('\t', " \t "),
        format!("Results, by kind and dtype\n\n{OURS}"),
        format!(
            "sep=;\n{facts}{}",
            table.replace('\t', ";").replace('.', ",")
        ),
        format!("{facts}{}", each_line(table, &reversed)),
        each_line(OURS, &quoted_and_padded),
        each_line(OURS, &|cells| cells.join("\t").trim_end().into()),
        OURS.replace("kind\t", "KIND\t")
            .replace("\tM\t", "\tm\t")
            .replace("GBs", "GB/s"),
        OURS.replace("bfloat16", "BF16")
            .replace("\tno\t", "\tFALSE\t"),
        OURS.replace("128256", "128,256")
            .replace("2626.68", "2,626.68"),
    ];
    let utf16 = format!("\u{feff}{OURS}");
    let utf16 = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let shown = String::from_utf8_lossy(&bytes);
        let file = ResultFile::parse(&bytes).unwrap_or_else(|error| panic!("{error:#}\n{shown}"));
        assert_eq!(
            (&file.rows, &file.metadata),
            (&expected.rows, &expected.metadata),
            "{shown}"
        );
    }
}

#[test]
fn what_is_ambiguous_or_broken_is_refused_with_its_line_and_cause() {
    let row = |cells: &str| format!("{HEADER}\nfwd\tt\tbf16\tnone\t{cells}\n");
    for (text, message) in [
        (row("8\t8\t1,234\t5"), "line 3: `ms` is ambiguous"),
        (
            row("8\t8\t1,5\t5\t").replace('\t', ","),
            "line 3: it has 10 cells",
        ),
        (
            row("1.05E+06\t8\t1\t5"),
            "line 3: `M` may have been rounded",
        ),
        (row("8\t\t1\t5"), "line 3: `N` is missing"),
        (
            row("8\t8\tfast\t5"),
            "line 3: `ms` is not a number (it is \"fast\")",
        ),
        (row("8\t8\t-1\t5"), "line 3: `ms` is negative"),
        (row("8\t8\t0.0"), "line 3: the row ends before its `GBs`"),
        (
            row("8\t8\t1\t5\t\"open") + &row("9\t9\t1\t5"),
            "line 3: a quote is not closed",
        ),
        (
            OURS.replace("\tms\t", "\tus\t"),
            "line 9: the header has no column `ms`",
        ),
        (
            OURS.replace("\tnote\t", "\tMS\t"),
            "line 9: the header has `ms` twice",
        ),
        (OURS.replace('\t', "  "), "line 9: the header has spaces"),
        (
            OURS.replace("format=1", "format=2"),
            "line 1: its format is \"2\"",
        ),
        (
            JSON.replace("format\":1", "format\":2"),
            "its format is \"2\"",
        ),
        (
            JSON.replacen("\"M\":8192", "\"M\":\"many\"", 1),
            "row 1: `M`: invalid type",
        ),
        (
            JSON.replacen("\"kind\":\"bwd\",", "", 1),
            "row 3: missing field `kind`",
        ),
        (
            JSON.replace("\"Example GPU\"", "7"),
            "`metadata`: `device`: invalid type",
        ),
        (
            JSON.replace("format\":1", "format\":[]"),
            "`rowfuse_format`: invalid type",
        ),
        (JSON.repeat(2), "trailing characters"),
        (HEADER.into(), "it has no rows"),
        (String::new(), "it is empty"),
    ] {
        let outcome = run("compare a.tsv b.tsv", OURS, &text);
        let expected = format!("error: cannot read b.tsv: {message}");
        assert!(
            outcome.errors.starts_with(&expected),
            "{expected}\n{}",
            outcome.errors
        );
        assert_eq!((outcome.status, outcome.out.as_str()), (Some(2), ""));
    }
}

#[test]
fn a_file_over_64_mb_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((64 << 20) + 1).unwrap();
    let error = ResultFile::open(file.path()).unwrap_err();
    assert!(format!("{error:#}").contains("over 64 MB"));
}

#[test]
fn plot_draws_every_cell_and_series_with_the_ceiling() {
    let outcome = run("plot a.tsv b.tsv", OURS, ORIGINAL);
    assert_eq!(
        (outcome.status, outcome.out.as_str()),
        (Some(0), "wrote a.svg\n")
    );
    let svg = outcome.read("a.svg");
    let texts: Vec<_> = svg.lines().filter(|line| !line.starts_with('<')).collect();
    for text in [
        "v1",
        "v1, tuned",
        "base",
        "ceiling",
        "fwd, bfloat16 to fp8",
        "1x4096",
        "97%",
    ] {
        assert!(texts.contains(&text), "{text}: {texts:?}");
    }
    // Five timed cells are not the first series', and the legend has two markers.
    assert_eq!(svg.matches("<polygon").count(), 5 + 2);
}

#[test]
fn a_tag_or_a_note_stays_text_in_the_tsv_and_the_svg() {
    let text = "=1+1\t<script>&\n\u{1b}";
    let mut rows = parse(OURS).rows;
    for row in &mut rows {
        *row = Row {
            tag: text.into(),
            note: text.into(),
            ..row.clone()
        };
    }
    let tsv = Format::Tsv
        .render(&Metadata::default().with("tag", text), &rows)
        .unwrap();
    assert_eq!(tsv.lines().count(), 3 + rows.len());
    assert!(!tsv.contains("\t="));

    let svg = run("plot a.tsv --percent -o out.svg", &tsv, "").read("out.svg");
    assert!(svg.contains(r"failed: =1+1\t&lt;script&gt;&amp;\n\u{1b}"));
    assert!(!svg.contains("<script") && !svg.contains('\u{1b}'));
}

#[test]
fn plot_refuses_before_it_writes() {
    for (command, message) in [
        ("plot a.tsv -o ./a.tsv", "is one of the result files"),
        ("plot a.tsv -o b.tsv --tag absent", "no row has the tag"),
        ("plot a.tsv -o b.tsv --percent", "no cell has a ceiling"),
    ] {
        let outcome = run(command, ORIGINAL, "kept");
        assert!(
            outcome.status == Some(2) && outcome.errors.contains(message),
            "{command}"
        );
        assert_eq!(
            [outcome.read("a.tsv"), outcome.read("b.tsv")],
            [ORIGINAL, "kept"]
        );
    }
}

#[test]
fn plot_replaces_no_results_and_warns_of_a_misleading_name() {
    let newer = OURS.replace("format=1", "format=2");
    for kept in [
        ORIGINAL,
        &format!("{OURS}fwd\tbad <svg>\n"),
        &newer,
        &JSON[..300],
    ] {
        let outcome = run("plot -o a.tsv b.tsv", kept, ORIGINAL);
        assert!(outcome.status == Some(2) && outcome.errors.contains("a.tsv is not an SVG"));
        assert_eq!(outcome.read("a.tsv"), kept);
    }
    let figure = run("plot b.tsv", "", ORIGINAL).read("b.svg");
    for replaced in ["", &figure.repeat(2), "<?xml version=\"1.0\"?>\n<svg/>"] {
        assert_eq!(
            run("plot -o a.tsv b.tsv", replaced, ORIGINAL).read("a.tsv"),
            figure
        );
    }
    let outcome = run("plot a.tsv -o a.png", ORIGINAL, "");
    assert!(outcome.status == Some(0) && outcome.errors.contains("a.png is written as an SVG"));
}
