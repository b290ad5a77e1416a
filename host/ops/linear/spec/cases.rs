//! The cases of a product: every plan, layout and way to store, and sizes around the tiles' edges.

use super::{FORWARD, INPUT_GRADIENT, Layout, Linear, WEIGHT_GRADIENT, product};
use crate::spec::{Case, Dice, PlanChoice, Size, Strides, Table, Values};
use rowfuse_ops::product::Pairing;
use rowfuse_runtime::DType::{self, Bf16, F16, F32};

pub const LAYOUTS: [Layout; 4] = [FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, [true, false]];

pub fn add(table: &mut Table) {
    every_plan(table);
    edges(table);
    placements(table);
    stated(table);
    super::joined::add(table);
    random(table);
}

pub fn push(table: &mut Table, size: Size, group: &str, case: Case) {
    let (x, settings) = (case.shape("x"), case.settings::<Linear>());
    let depth = if settings.transposed_x {
        x.rows
    } else {
        x.columns
    };
    let [x, weight] =
        [settings.transposed_x, settings.transposed_weight].map(|it| if it { 't' } else { 'n' });
    table.add(size, &format!("product/{group}/k{depth}-{x}{weight}"), case);
}

fn accumulating(case: Case) -> Case {
    case.typed("y", F32)
        .setting(|it: &mut Linear| it.accumulate = true)
}

/// Each entry, with the layouts in turn.
fn every_plan(table: &mut Table) {
    let mut layouts = LAYOUTS.into_iter().cycle();
    for (dtype, result) in [(Bf16, Bf16), (Bf16, F32), (F16, F16), (F16, F32)] {
        let make = |size, layout| {
            product(dtype, size, layout)
                .with(&["bias"])
                .typed("y", result)
        };
        // No GPU's TMA can read these rows.
        push(
            table,
            Size::Small,
            &format!("unaligned-to-{result}"),
            make([9, 20, 35], FORWARD),
        );
        for (size, group) in [([136, 200, 72], "whole"), ([24, 40, 520], "in-parts")] {
            let plans = table.with_each_plan(&make(size, FORWARD));
            let mut reached = Vec::new();
            for (planned, plan) in plans {
                let tiles = plan.tiles.expect("a product's plan has tiles");
                let case =
                    make(size, layouts.next().unwrap_or(FORWARD)).set(|it| it.plan = planned.plan);
                let (is_cut, is_alone) = (tiles.parts > 1, tiles.pairing == Pairing::Alone);
                let needed = if group == "whole" {
                    Some(tiles.engine)
                } else {
                    None
                };
                let level = if is_cut != (group == "in-parts") {
                    continue;
                } else if (is_alone || !is_cut) && !reached.contains(&needed) {
                    reached.push(needed);
                    Size::Small
                } else if result == Bf16 && !is_cut {
                    Size::Medium
                } else {
                    Size::Large
                };
                push(table, level, &format!("{group}-to-{result}"), case);
            }
        }
    }
    for layout in LAYOUTS {
        // Several bands of tiles, the last one short, and more steps than a ring has stages.
        for (case, _) in table.with_each_plan(&product(Bf16, [2312, 520, 584], layout)) {
            push(table, Size::Large, "bands", case);
        }
    }
    // On two multiprocessors, each block has several tiles and goes round its ring.
    let margin = table.margin_leaving(2);
    let case = product(Bf16, [264, 264, 136], FORWARD).set(|it| it.options.sm_margin = margin);
    push(table, Size::Small, "many-turns", case);
    // There the rows after the whole turns are cut, and the others have steps enough to send what waits.
    for layout in [FORWARD, WEIGHT_GRADIENT] {
        let case = product(Bf16, [264, 72, 520], layout)
            .with(&["bias"])
            .set(|it| it.options.sm_margin = margin);
        let plans = table.with_each_plan(&case).into_iter();
        for (case, _) in plans.filter(|(_, plan)| plan.second_pass).take(1) {
            push(table, Size::Medium, "last-turn-in-parts", case);
        }
    }
    let case = product(Bf16, [384, 256, 392], FORWARD)
        .set(|it| it.options.sm_margin = table.margin_leaving(1));
    push(table, Size::Medium, "stores-during-steps", case);
}

fn edges(table: &mut Table) {
    let sizes = [
        [0, 8, 8],
        [8, 0, 8],
        [9, 16, 0],
        [1, 1, 1],
        [1, 136, 64],
        [129, 7, 65],
        [3, 77, 515],
    ];
    for (size, dtype) in sizes.into_iter().zip([Bf16, F16].into_iter().cycle()) {
        for layout in LAYOUTS {
            let case = product(dtype, size, layout);
            push(table, Size::Medium, "edges", case.clone().with(&["bias"]));
            let level = if layout == WEIGHT_GRADIENT {
                Size::Medium
            } else {
                Size::Large
            };
            push(table, level, "edges-accumulating", accumulating(case));
        }
    }
}

fn placements(table: &mut Table) {
    let case = product(Bf16, [20, 72, 80], FORWARD).with(&["bias"]);
    for role in ["x", "weight", "y", "bias"] {
        for shift in [1, 2] {
            push(
                table,
                Size::Medium,
                &format!("{role}-shifted-by-{shift}"),
                case.clone().shifted(role, shift),
            );
        }
    }
    for (role, stride) in [
        ("x", 0),
        ("x", -80),
        ("x", 96),
        ("weight", 81),
        ("y", 88),
        ("y", -72),
        ("y", 73),
    ] {
        let strided = case.clone().laid_out(role, Strides::rows(stride));
        push(
            table,
            Size::Medium,
            &format!("{role}-stride-{stride}"),
            strided,
        );
    }
    // TMA reads rows that end inside a packet, and NaN lies beyond them.
    for layout in LAYOUTS {
        let padded = |case: Case, role| case.laid_out(role, Strides::rows(80));
        let case = ["x", "weight", "y"]
            .into_iter()
            .fold(product(F16, [67, 75, 77], layout), padded);
        push(table, Size::Small, "padded", case);
    }
}

fn stated(table: &mut Table) {
    let constant = |dtype: DType, depth, x: f64, weight: f64| {
        product(dtype, [2, 8, depth], FORWARD)
            .holding("x", x)
            .holding("weight", weight)
    };
    // A sum in the operands' type would stop at 256, or overflow.
    push(
        table,
        Size::Medium,
        "long-sum",
        constant(Bf16, 640, 1.0, 1.0).giving_exactly("y", 640.0),
    );
    let case = constant(F16, 8, 300.0, 300.0).typed("y", F32);
    push(
        table,
        Size::Medium,
        "beyond-f16",
        case.giving_exactly("y", 720_000.0),
    );
    // Rounded before the bias, 257 would become 256.
    let case = constant(Bf16, 257, 1.0, 1.0).holding("bias", -256.0);
    push(
        table,
        Size::Medium,
        "one-rounding",
        case.giving_exactly("y", 1.0),
    );
    let case = accumulating(constant(Bf16, 8, 2.0, 3.0)).holding("y", 0.5);
    push(table, Size::Medium, "adds", case.giving_exactly("y", 48.5));
    let in_first_row =
        |value: f64, rest: f64| Values::new(move |row, _| if row == 0 { value } else { rest });
    let case = constant(Bf16, 8, 1.0, 1.0).holding("x", in_first_row(f64::NAN, 1.0));
    push(
        table,
        Size::Medium,
        "nan-keeps-to-its-row",
        case.giving("y", in_first_row(f64::NAN, 8.0)),
    );
}

fn random(table: &mut Table) {
    for seed in 0..200 {
        let mut dice = Dice::new(seed);
        let multiple = dice.pick(&[1, 8, 8]);
        let size = [700, 700, 1500].map(|most| dice.size_up_to(most).next_multiple_of(multiple));
        let mut case = product(dice.pick(&[Bf16, F16]), size, dice.pick(&LAYOUTS));
        case.options.sm_margin = dice.pick(&[0, 0, 1, 5]);
        case.options.batch_invariant = dice.one_in(6);
        case.plan = PlanChoice::Candidate(dice.size_up_to(1000));
        let case = if dice.one_in(2) {
            case.with(&["bias"])
        } else {
            case
        };
        let case = if dice.one_in(3) {
            accumulating(case)
        } else {
            case
        };
        push(table, Size::Large, &format!("random-{seed}"), case);
    }
}
