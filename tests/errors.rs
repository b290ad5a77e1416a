//! A bad argument gives a typed error that names it, and changes no byte of any operand.
#![cfg(feature = "cli")]

use rowfuse::{
    Architecture, ClassShard,
    DType::{self, *},
    Device, Error, Norm, Plan, Reduction, Schedule,
    check::{Call, Case, Kind, PlanChoice, Role, Tester, kind, kinds},
    raw::{
        Array, CrossEntropy, CrossEntropyBackward, Divergence, Matrix, NormBackward, NormForward,
    },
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
        let mut call = call.clone();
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
        refuses(&$case, stringify!($kind), $argument, |call| {
            let $it: &mut $call = call.as_concrete_mut();
            $spoil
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

/// Spoils an operand in every way that any operand can be spoilt.
fn spoil_operand(case: &Case, role: Role) {
    let (index, declared) = case.declaration(role);
    let (leader, _) = case.declaration(case.kind.input_and_output().0);
    let refuses = |kind, change: fn(&mut Matrix, u64)| {
        refuses(case, kind, role, |call| {
            let [mut matrix, leader] = [index, leader].map(|at| call.operands()[at].1.unwrap());
            change(&mut matrix, leader.address);
            call.put_operand(index, matrix);
        });
    };
    refuses("Null", |it, _| it.address = 0);
    refuses("DType", |it, _| it.dtype = U8);
    if case.shape(role).dtype.size() > 1 {
        refuses("Misaligned", |it, _| it.address += 1);
    }
    // These two give the shape.
    if !declared.is_leader && role != "row_indices" {
        refuses("Shape", |it, _| it.columns += 1);
        refuses("Shape", |it, _| it.columns -= 1);
    }
    if declared.is_output() {
        refuses("Overlap", |it, leader| it.address = leader + 8);
    }
}

fn full(kind: Kind) -> Case {
    Case::full(kind, Bf16, ROWS, COLUMNS)
}

fn forward() -> Case {
    full(kind("layer-fwd"))
}

fn fp8() -> Case {
    forward()
        .typed("y", E4M3)
        .with(&["scale", "scale_inv", "amax"])
        .with(&["transposed"])
}

fn backward() -> Case {
    full(kind("layer-bwd"))
}

fn indexed(dtype: DType, source_rows: usize) -> Case {
    let case = forward().typed("row_indices", dtype);
    case.set(|it| it.source_rows = Some(source_rows))
}

#[test]
fn the_unspoilt_calls_are_right() {
    let mut tester = Tester::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
    for case in kinds().into_iter().map(full).chain([fp8()]) {
        tester.check(&case).unwrap();
    }
}

#[test]
fn every_operand_of_every_operation_is_checked() {
    let by_row = forward().typed("y", E5M2).with(&["row_scale_inv"]);
    for case in kinds().into_iter().map(full).chain([fp8(), by_row]) {
        let roles = case.roles().into_iter().filter(|&role| role != "workspace");
        roles.for_each(|role| spoil_operand(&case, role));
    }
    spoil_operand(&indexed(I32, 4), "row_indices");
}

#[test]
fn bad_values_of_the_forward_are_refused() {
    refused!(forward(), NormForward {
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
    refused!(forward(), NormForward {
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
    refused!(indexed(I64, 4), NormForward {
        Invalid "row_indices": |it| it.x.rows = 0;
        Shape "y": |it| *it.row_indices.parts().2 -= 1;
    });
}

#[test]
fn overlaps_other_than_in_place_are_refused() {
    refused!(forward(), NormForward {
        Overlap "y": |it| it.y.row_stride = 0;
        Overlap "y": |it| it.y.row_stride = COLUMNS as i64 - 1;
        Overlap "y": |it| it.y.address = it.x.address + 2 * (ROWS * COLUMNS - 1) as u64;
        Overlap "y": |it| it.y = it.x.with_row_stride(COLUMNS as i64 + 1);
        Overlap "sum": |it| it.sum = Some(it.y);
        Overlap "sum": |it| { it.y = it.x; it.sum = Some(it.x) };
        Overlap "rstd": |it| it.rstd = it.mean;
        Overlap "weight": |it| *it.weight.parts().0 = it.y.address;
    });
    refused!(indexed(I64, ROWS), NormForward {
        Overlap "y": |it| it.y = it.x;
    });
    refused!(fp8(), NormForward {
        Overlap "y": |it| it.y.address = it.x.address;
        Overlap "transposed": |it| *it.transposed.parts().0 = it.y.address;
        Overlap "scale_inv": |it| it.scale_inv = it.scale;
    });
    refused!(backward(), NormBackward {
        Overlap "dweight": |it| it.dweight = it.weight;
        Overlap "dbias": |it| it.dbias = it.dweight;
    });
    refused!(full(kind("ce-bwd")), CrossEntropyBackward {
        Overlap "gradient": |it| (it.gradient, it.held_upstream) = (it.logits, Some(1.0));
    });
}

#[test]
fn fp8_arguments_must_go_together() {
    refused!(fp8(), NormForward {
        Missing "scale": |it| it.scale = None;
        Invalid "scale": |it| it.row_scale_inv = it.rstd.take();
        Invalid "transposed": |it| it.y.dtype = Bf16;
        DType "transposed": |it| *it.transposed.parts().1 = E5M2;
        Shape "transposed": |it| it.transposed = Some(it.y);
    });
    let not_fp8 = |it: &mut NormForward| (it.y.dtype, it.transposed) = (Bf16, None);
    refused!(fp8(), NormForward {
        Invalid "scale": |it| not_fp8(it);
        Invalid "amax": |it| { not_fp8(it); (it.scale, it.scale_inv) = (None, None) };
    });
}

#[test]
fn bad_values_of_the_backward_are_refused() {
    refused!(backward(), NormBackward {
        Missing "mean": |it| it.mean = None;
        Invalid "mean": |it| it.norm = Norm::Rms;
        Invalid "weight_offset": |it| it.weight_offset = f32::INFINITY;
        Invalid "dy": |it| it.dy.column_stride = -1;
        Shape "dy": |it| it.dy.columns = 0;
        DType "dx": |it| it.dx.dtype = F16;
    });
}

#[test]
fn bad_values_of_a_divergence_are_refused() {
    refused!(full(kind("divergence")), Divergence {
        Invalid "beta": |it| it.definition.beta = 1.5;
        Invalid "beta": |it| it.definition.beta = f32::NAN;
        Invalid "temperature": |it| it.definition.temperature = 0.0;
        Invalid "teacher_softcap": |it| it.definition.teacher_softcap = Some(-1.0);
        Invalid "upstream": |it| it.gradient = None;
        Shape "teacher": |it| it.teacher.columns -= 1;
        Overlap "gradient": |it| it.gradient = Some(it.teacher);
    });
}

#[test]
fn bad_values_of_cross_entropy_are_refused() {
    refused!(full(kind("ce-fwd")), CrossEntropy {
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
    refused!(full(kind("ce-bwd")), CrossEntropyBackward {
        Invalid "softcap": |it| it.loss_options.softcap = Some(f32::NAN);
    });
}

#[test]
fn a_shards_arguments_must_go_together() {
    let shard = |first| {
        Some(ClassShard {
            first,
            classes: 2 * COLUMNS,
        })
    };
    let roles = [
        "lse",
        "others",
        "target_logit",
        "target_weight",
        "class_weights",
    ];
    let [forward, backward] =
        ["ce-fwd", "ce-bwd"].map(|name| Case::new(kind(name), Bf16, ROWS, COLUMNS).with(&roles));
    let forward = forward.setting(|it: &mut CrossEntropy| {
        (it.shard, it.loss_options.reduction) = (shard(COLUMNS), Reduction::None)
    });
    refused!(forward, CrossEntropy {
        Invalid "shard": |it| it.shard = shard(COLUMNS + 1);
        Invalid "others": |it| it.shard = None;
        Missing "target_logit": |it| it.target_logit = None;
        Missing "lse": |it| it.lse = None;
        Invalid "gradient": |it| it.gradient = Some(it.logits);
        Invalid "reduction": |it| (it.loss_options.reduction, it.loss.len) = (Reduction::Sum, 1);
    });
    let backward = backward.setting(|it: &mut CrossEntropyBackward| {
        (it.shard, it.loss_options.reduction) = (shard(0), Reduction::Sum)
    });
    refused!(backward, CrossEntropyBackward {
        Invalid "shard": |it| it.shard = shard(usize::MAX);
        Missing "others": |it| it.others = None;
        Missing "target_weight": |it| it.target_weight = None;
        Missing "class_weight_sum": |it| it.loss_options.label_smoothing = 0.1;
        Invalid "reduction": |it| it.loss_options.reduction = Reduction::Mean;
        Invalid "held_upstream": |it| it.held_upstream = Some(1.0);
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
    let with_partial_sums = backward().set(|case| case.plan = PlanChoice::KeptSums(2));
    workspace_of!(with_partial_sums, NormBackward, dy);
    workspace_of!(full(kind("ce-fwd")), CrossEntropy, logits);
    workspace_of!(full(kind("ce-bwd")), CrossEntropyBackward, logits);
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
    for case in kinds().into_iter().map(full) {
        for spoil in spoilers {
            refuses(&case, "Invalid", "plan", |call| {
                let mut plan = call.plan(&device).unwrap();
                spoil(&mut plan);
                call.options_mut().plan = Some(plan);
            });
        }
        for margin in [device.info().multiprocessors, u32::MAX] {
            refuses(&case, "Invalid", "sm_margin", |call| {
                call.options_mut().sm_margin = margin
            });
        }
    }
}
