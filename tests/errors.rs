//! A bad argument gives a typed error that names it, and changes no byte of any operand.
#![cfg(feature = "cli")]

use rowfuse::{
    Architecture,
    DType::{self, *},
    Device, Error, Norm, Plan, Reduction, Schedule,
    check::{Call, Case, Kind, PlanChoice, Role::*, Tester},
    raw::{Array, Matrix, NormForward},
};
use std::cell::OnceCell;

const ROWS: usize = 6;
const COLUMNS: usize = 40;

/// Spoils a right call, and checks that its error is of the variant `kind` and names `argument`.
#[track_caller]
fn refuses(case: &Case, kind: &str, argument: &str, spoil: impl Fn(&mut Call)) {
    let mut tester = Tester::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
    let outcome = OnceCell::new();
    let untouched = tester.check_untouched(case, &|call, stream| {
        let mut call = *call;
        spoil(&mut call);
        // SAFETY: the simulator checks every access.
        outcome.set(unsafe { call.launch(stream) }).unwrap();
        Ok(())
    });
    let Some(Err(error)) = outcome.get() else {
        panic!("a bad `{argument}` was accepted, in place of an error of the kind {kind}");
    };
    let is_named = match error {
        Error::Overlap {
            argument: one,
            other,
        } => [*one, *other].contains(&argument),
        _ => error.argument() == Some(argument),
    };
    let is_typed = format!("{error:?}").starts_with(&format!("{kind} "));
    assert!(
        is_named && is_typed,
        "expected {kind} for `{argument}`, found {error:?}"
    );
    assert!(
        error.to_string().contains(&format!("`{argument}`")),
        "{error}"
    );
    untouched.unwrap();
}

/// `Variant "argument": |operation| change;` for each way to spoil a case.
macro_rules! refused {
    ($case:expr, $call:ident { $($kind:ident $argument:literal: |$it:ident| $spoil:expr;)+ }) => {$(
        refuses(&$case, stringify!($kind), $argument, |call| match call {
            Call::$call($it) => $spoil,
            _ => unreachable!(),
        });
    )+};
}

/// An operand, whether it is a matrix or an array, and optional or not.
trait Operand {
    /// Its address, its type, and its number of columns or elements.
    fn parts(&mut self) -> (&mut u64, &mut DType, &mut usize);
}

impl Operand for Matrix {
    fn parts(&mut self) -> (&mut u64, &mut DType, &mut usize) {
        (&mut self.address, &mut self.dtype, &mut self.columns)
    }
}

impl Operand for Array {
    fn parts(&mut self) -> (&mut u64, &mut DType, &mut usize) {
        (&mut self.address, &mut self.dtype, &mut self.len)
    }
}

impl<T: Operand> Operand for Option<T> {
    fn parts(&mut self) -> (&mut u64, &mut DType, &mut usize) {
        self.as_mut().unwrap().parts()
    }
}

/// Spoils each operand in every way that any operand can be spoilt. `$leader` sets the shape.
macro_rules! every_operand {
    ($case:expr, $call:ident, $leader:ident, inputs: $($input:ident)*, outputs: $($output:ident)*) => {
        every_operand!(@address $case, $call, $leader $($input)* $($output)*);
        every_operand!(@length $case, $call, $($input)* $($output)*);
        $(every_operand!(@one $case, $call, Overlap $output |it| {
            *it.$output.parts().0 = it.$leader.address + 8
        });)*
    };
    (@address $case:expr, $call:ident, $($field:ident)*) => {$(
        every_operand!(@one $case, $call, Null $field |it| *it.$field.parts().0 = 0);
        every_operand!(@one $case, $call, DType $field |it| *it.$field.parts().1 = U8);
        if !$case.has(Transposed) || !["y", "transposed"].contains(&stringify!($field)) {
            every_operand!(@one $case, $call, Misaligned $field |it| *it.$field.parts().0 += 1);
        }
    )*};
    (@length $case:expr, $call:ident, $($field:ident)*) => {$(
        every_operand!(@one $case, $call, Shape $field |it| *it.$field.parts().2 += 1);
        every_operand!(@one $case, $call, Shape $field |it| *it.$field.parts().2 -= 1);
    )*};
    (@one $case:expr, $call:ident, $kind:ident $field:ident |$it:ident| $spoil:expr) => {
        refuses(&$case, stringify!($kind), stringify!($field), |call| match call {
            Call::$call($it) => $spoil,
            _ => unreachable!(),
        })
    };
}

fn full(kind: Kind) -> Case {
    Case::full(kind, Bf16, ROWS, COLUMNS)
}

fn forward() -> Case {
    full(Kind::Forward(Norm::Layer))
}

fn fp8() -> Case {
    forward().quantized(E4M3).with(&[Transposed])
}

fn backward() -> Case {
    full(Kind::Backward(Norm::Layer))
}

#[test]
fn the_unspoilt_calls_are_right() {
    let mut tester = Tester::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
    for case in Kind::ALL.map(full).iter().chain([&fp8()]) {
        tester.check(case).unwrap();
    }
}

#[test]
fn every_operand_of_the_forward_is_checked() {
    every_operand!(forward(), Forward, x, inputs: weight bias residual, outputs: y sum mean rstd);
    every_operand!(fp8(), Forward, x, inputs: scale, outputs: y scale_inv amax transposed);
    let by_row = forward().quantized_by_row(E5M2);
    every_operand!(by_row, Forward, x, inputs: , outputs: row_scale_inv);
    every_operand!(@address forward().indexed(I32, 4), Forward, row_indices);
}

#[test]
fn every_operand_of_the_backward_is_checked() {
    every_operand!(backward(), Backward, dy, inputs: x rstd mean weight dsum, outputs: dx dweight dbias);
}

#[test]
fn every_operand_of_cross_entropy_is_checked() {
    every_operand!(full(Kind::CrossEntropy), CrossEntropy, logits,
        inputs: targets class_weights upstream, outputs: loss lse gradient bad_target);
    every_operand!(full(Kind::CrossEntropyBackward), CrossEntropyBackward, logits,
        inputs: targets lse class_weights upstream, outputs: gradient);
}

#[test]
fn bad_values_of_the_forward_are_refused() {
    refused!(forward(), Forward {
        Invalid "eps": |it| it.eps = -1e-6;
        Invalid "eps": |it| it.eps = f32::NAN;
        Invalid "eps": |it| it.eps = f32::INFINITY;
        Invalid "weight_offset": |it| it.weight_offset = f32::NAN;
        Invalid "mean": |it| it.norm = Norm::Rms;
        Missing "residual": |it| it.residual = None;
        DType "y": |it| it.y.dtype = F16;
        DType "weight": |it| *it.weight.parts().1 = F16;
        DType "rstd": |it| *it.rstd.parts().1 = Bf16;
    });
}

#[test]
fn bad_shapes_and_strides_are_refused() {
    let in_slabs = |matrix: &mut Matrix, slabs: usize| {
        *matrix = matrix.with_slabs(slabs, -1000);
        matrix.rows = ROWS / slabs;
    };
    let gather_by = |it: &mut NormForward, schedule| {
        (it.x.column_stride, it.options.schedule) = (0, schedule);
    };
    refused!(forward(), Forward {
        Shape "x": |it| it.x.columns = 0;
        Shape "x": |it| it.x.columns = usize::MAX;
        Shape "x": |it| it.x.rows = 1 << 40;
        Shape "x": |it| it.x.slabs = usize::MAX;
        Shape "y": |it| it.y.rows -= 1;
        Shape "y": |it| { in_slabs(&mut it.x, 2); in_slabs(&mut it.y, 3) };
        Invalid "x": |it| it.x.row_stride = i64::MAX;
        Invalid "x": |it| it.x.row_stride = i64::MIN;
        Invalid "x": |it| it.x.address = u64::MAX - 1;
        Invalid "y": |it| it.y.column_stride = 2;
        Invalid "schedule": |it| gather_by(it, Schedule::Tiled);
        Invalid "schedule": |it| gather_by(it, Schedule::Persistent);
    });
    refused!(forward().indexed(I64, 4), Forward {
        Invalid "row_indices": |it| it.x.rows = 0;
        Shape "y": |it| *it.row_indices.parts().2 -= 1;
    });
}

#[test]
fn overlaps_other_than_in_place_are_refused() {
    refused!(forward(), Forward {
        Overlap "y": |it| it.y.row_stride = 0;
        Overlap "y": |it| it.y.row_stride = COLUMNS as i64 - 1;
        Overlap "y": |it| it.y.address = it.x.address + 2 * (ROWS * COLUMNS - 1) as u64;
        Overlap "y": |it| it.y = it.x.with_row_stride(COLUMNS as i64 + 1);
        Overlap "sum": |it| it.sum = Some(it.y);
        Overlap "sum": |it| { it.y = it.x; it.sum = Some(it.x) };
        Overlap "rstd": |it| it.rstd = it.mean;
        Overlap "weight": |it| *it.weight.parts().0 = it.y.address;
    });
    refused!(forward().indexed(I64, ROWS), Forward {
        Overlap "y": |it| it.y = it.x;
    });
    refused!(fp8(), Forward {
        Overlap "y": |it| it.y.address = it.x.address;
        Overlap "transposed": |it| *it.transposed.parts().0 = it.y.address;
        Overlap "scale_inv": |it| it.scale_inv = it.scale;
    });
    refused!(backward(), Backward {
        Overlap "dweight": |it| it.dweight = it.weight;
        Overlap "dbias": |it| it.dbias = it.dweight;
    });
    refused!(full(Kind::CrossEntropyBackward), CrossEntropyBackward {
        Overlap "gradient": |it| (it.gradient, it.holds_unit_gradient) = (it.logits, true);
    });
}

#[test]
fn fp8_arguments_must_go_together() {
    refused!(fp8(), Forward {
        Missing "scale": |it| it.scale = None;
        Invalid "scale": |it| it.row_scale_inv = it.rstd.take();
        Invalid "transposed": |it| it.y.dtype = Bf16;
        DType "transposed": |it| *it.transposed.parts().1 = E5M2;
        Shape "transposed": |it| it.transposed = Some(it.y);
    });
    let not_fp8 = |it: &mut NormForward| (it.y.dtype, it.transposed) = (Bf16, None);
    refused!(fp8(), Forward {
        Invalid "scale": |it| not_fp8(it);
        Invalid "amax": |it| { not_fp8(it); (it.scale, it.scale_inv) = (None, None) };
    });
}

#[test]
fn bad_values_of_the_backward_are_refused() {
    refused!(backward(), Backward {
        Missing "mean": |it| it.mean = None;
        Invalid "mean": |it| it.norm = Norm::Rms;
        Invalid "weight_offset": |it| it.weight_offset = f32::INFINITY;
        Invalid "dy": |it| it.dy.column_stride = -1;
        Shape "dy": |it| it.dy.columns = 0;
        DType "dx": |it| it.dx.dtype = F16;
    });
}

#[test]
fn bad_values_of_cross_entropy_are_refused() {
    refused!(full(Kind::CrossEntropy), CrossEntropy {
        Invalid "label_smoothing": |it| it.loss_options.label_smoothing = -0.1;
        Invalid "label_smoothing": |it| it.loss_options.label_smoothing = 1.1;
        Invalid "label_smoothing": |it| it.loss_options.label_smoothing = f32::NAN;
        Invalid "z_loss": |it| it.loss_options.z_loss = -1.0;
        Invalid "z_loss": |it| it.loss_options.z_loss = f32::NAN;
        Invalid "softcap": |it| it.loss_options.softcap = Some(0.0);
        Invalid "softcap": |it| it.loss_options.softcap = Some(-30.0);
        Invalid "softcap": |it| it.loss_options.softcap = Some(f32::INFINITY);
        Invalid "upstream": |it| it.gradient = None;
        Invalid "logits": |it| it.logits.column_stride = 2;
        Shape "logits": |it| it.logits.columns = 0;
        Shape "loss": |it| it.loss_options.reduction = Reduction::None;
        DType "targets": |it| it.targets.dtype = F32;
        DType "gradient": |it| *it.gradient.parts().1 = F32;
    });
    refused!(full(Kind::CrossEntropyBackward), CrossEntropyBackward {
        Invalid "softcap": |it| it.loss_options.softcap = Some(f32::NAN);
    });
}

#[test]
fn a_bad_workspace_is_refused() {
    macro_rules! workspace_of {
        ($case:expr, $call:ident, $input:ident) => {
            refused!($case, $call {
                Workspace "workspace": |it| it.workspace = None;
                Workspace "workspace": |it| *it.workspace.parts().2 -= 1;
                Null "workspace": |it| *it.workspace.parts().0 = 0;
                Misaligned "workspace": |it| *it.workspace.parts().0 += 2;
                Overlap "workspace": |it| *it.workspace.parts().0 = it.$input.address;
            })
        };
    }
    let with_shares = backward().set(|case| case.plan = PlanChoice::KeptSums(2));
    workspace_of!(with_shares, Backward, dy);
    workspace_of!(full(Kind::CrossEntropy), CrossEntropy, logits);
    workspace_of!(
        full(Kind::CrossEntropyBackward),
        CrossEntropyBackward,
        logits
    );
}

#[test]
fn a_bad_plan_or_margin_is_refused() {
    let device = Device::simulator(Architecture::Sm90, 0);
    let spoilers: [fn(&mut Plan); 10] = [
        |plan| plan.schedule = Schedule::Auto,
        |plan| plan.threads = 0,
        |plan| plan.threads = u32::MAX,
        |plan| (plan.threads, plan.teams) = (48, 2),
        |plan| plan.teams = 0,
        |plan| plan.teams = u32::MAX,
        |plan| plan.cluster = 0,
        |plan| (plan.threads, plan.teams, plan.cluster) = (32, 1, 17),
        |plan| plan.stages = u32::MAX,
        |plan| plan.blocks_per_multiprocessor = u32::MAX,
    ];
    for case in Kind::ALL.map(full) {
        for spoil in spoilers {
            refuses(&case, "Invalid", "plan", |call| {
                let mut plan = call.plan(&device).unwrap();
                spoil(&mut plan);
                call.options().plan = Some(plan);
            });
        }
        for margin in [device.info().multiprocessors, u32::MAX] {
            refuses(&case, "Invalid", "sm_margin", |call| {
                call.options().sm_margin = margin
            });
        }
    }
}
