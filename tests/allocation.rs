//! A call allocates nothing on the host.
#![cfg(feature = "sim")]

use rowfuse::{raw::Operation, *};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller makes the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

/// How far to take each call.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    /// The simulator allocates as it runs, so no kernel may start. A call that needs workspace is
    /// given too little, which stops it only after it has checked its operands.
    ChecksAndPlan,
    Launch,
}

impl Depth {
    fn exercise(self, mut call: Call<impl Operation>, stream: &Stream) -> Result<()> {
        call.plan()?;
        let needs_workspace = call.workspace_bytes()? > 0;
        match self {
            Self::Launch => call.launch(stream)?,
            Self::ChecksAndPlan if needs_workspace => {
                assert!(matches!(call.launch(stream), Err(Error::Workspace { .. })));
            }
            Self::ChecksAndPlan => {}
        }
        Ok(())
    }
}

fn assert_no_allocation(device: &Device, depth: Depth) -> Result<()> {
    let stream = &Stream::new(device)?;
    let workspace_bytes = if depth == Depth::Launch { 64 << 20 } else { 0 };
    let mut workspace = Buffer::zeros(stream, workspace_bytes)?;
    for shape @ [rows, columns] in [[64, 4096], [29, 1001], [2, 131072]] {
        let zeros = |len| Buffer::<bf16>::zeros(stream, len);
        let (x, mut y) = (zeros(rows * columns)?, zeros(rows * columns)?);
        let (weight, mut dweight) = (zeros(columns)?, zeros(columns)?);
        let (mut per_row, mut loss) = (Buffer::zeros(stream, rows)?, Buffer::zeros(stream, 1)?);
        let targets = Buffer::<i64>::zeros(stream, rows)?;

        let mut every_operation = || -> Result<()> {
            let call = NormForward::new(Norm::Rms, x.view(shape)?, y.view_mut(shape)?, 1e-6);
            depth.exercise(call.weight(&weight).rstd(&mut per_row), stream)?;

            let (dy, dx) = (x.view(shape)?, y.view_mut(shape)?);
            let call = NormBackward::new(Norm::Rms, x.view(shape)?, dy, &per_row, dx);
            let call = call.weight(&weight).dweight(&mut dweight);
            depth.exercise(call.workspace(&mut workspace), stream)?;

            let call = CrossEntropy::new(x.view(shape)?, &targets, &mut loss);
            let call = call.lse(&mut per_row).gradient(y.view_mut(shape)?);
            depth.exercise(call.workspace(&mut workspace), stream)?;

            let gradient = y.view_mut(shape)?;
            let call = CrossEntropyBackward::new(x.view(shape)?, &targets, &per_row, gradient);
            depth.exercise(call.workspace(&mut workspace), stream)
        };
        // The first launch of a kernel loads it.
        if depth == Depth::Launch {
            every_operation()?;
        }
        assert_eq!(
            allocations_in(|| every_operation().unwrap()),
            0,
            "{shape:?}"
        );
    }
    assert_none_in_products(stream, depth, &mut workspace)?;
    stream.synchronize()
}

/// All the matrices are square, and there are two experts.
fn assert_none_in_products(
    stream: &Stream,
    depth: Depth,
    workspace: &mut Buffer<u8>,
) -> Result<()> {
    const SIDE: usize = 128;
    let (shape, layout, silu) = ([SIDE; 2], ExpertLayout::new(2), Activation::Silu);
    let zeros = || Buffer::<bf16>::zeros(stream, 4 * SIDE * SIDE);
    let (all, mut first, mut second) = (zeros()?, zeros()?, zeros()?);
    let (targets, values) = (
        Buffer::<i64>::zeros(stream, SIDE)?,
        Buffer::<f32>::zeros(stream, SIDE)?,
    );
    let (mut log_prob, mut loss) = (Buffer::zeros(stream, SIDE)?, Buffer::zeros(stream, 1)?);
    let mut bytes = Buffer::<E4M3>::zeros(stream, SIDE * SIDE)?;
    let mut every_product = || -> Result<()> {
        let x = all.view(shape)?;
        let call = LinearCrossEntropy::new(x, x, &targets, &mut loss);
        let call = call
            .dinput(first.view_mut(shape)?)
            .dweight(second.view_mut(shape)?);
        depth.exercise(call.workspace(&mut *workspace), stream)?;
        if !stream.device().info().has_wgmma() {
            return Ok(());
        }
        let call = LinearLogProbs::new(x, x, &targets, &mut log_prob);
        depth.exercise(call.workspace(&mut *workspace), stream)?;
        let call = LinearDivergence::new([x; 2], [x; 2], &mut log_prob);
        let call = call.dweight(first.view_mut(shape)?);
        depth.exercise(call.workspace(&mut *workspace), stream)?;
        let call = LinearLogProbsBackward::new(x, x, &targets, [View::from(&values); 4]);
        let call = call.dinput(first.view_mut(shape)?);
        depth.exercise(call.workspace(&mut *workspace), stream)?;

        depth.exercise(
            LinearGlu::new(silu, x, [x; 2], first.view_mut(shape)?),
            stream,
        )?;
        let gradients = [first.view_mut(shape)?, second.view_mut(shape)?];
        depth.exercise(
            LinearGluBackward::new(silu, x, x, [x; 2], gradients),
            stream,
        )?;

        let (sides, gradients) = ([x; 2], [first.view_mut(shape)?, second.view_mut(shape)?]);
        depth.exercise(GluBackwardFp8::new(silu, sides, x, gradients), stream)?;
        let call = CastFp8::new(x).y(bytes.view_mut(shape)?);
        depth.exercise(call.scales(log_prob.view_mut([1, SIDE])?), stream)?;
        let factor = |scales| Ok::<_, Error>((bytes.view(shape)?, values.view([1, scales])?));
        let call = LinearFp8::new(factor(SIDE)?, factor(4)?, first.view_mut(shape)?);
        depth.exercise(call, stream)?;

        let (weights, indices) = (values.view([SIDE, 1])?, View::from(&targets));
        let (gate_up, down) = (all.view([4 * SIDE, SIDE])?, all.view([2 * SIDE, SIDE])?);
        let operands = || ExpertOperands {
            x,
            indices,
            weights,
            gate_up,
            down,
        };
        let call = Experts::new(layout, silu, operands(), first.view_mut(shape)?);
        depth.exercise(call.workspace(&mut *workspace), stream)?;
        let kept = all.view([layout.slots(SIDE), 2 * SIDE])?;
        let call =
            ExpertsBackward::new(layout, silu, operands(), kept, x).dx(first.view_mut(shape)?);
        let call = call.ddown(second.view_mut([2 * SIDE, SIDE])?);
        depth.exercise(call.workspace(&mut *workspace), stream)
    };
    if depth == Depth::Launch {
        every_product()?;
    }
    assert_eq!(allocations_in(|| every_product().unwrap()), 0);
    Ok(())
}

#[test]
fn the_counter_sees_an_allocation() {
    assert_eq!(
        allocations_in(|| drop(std::hint::black_box(vec![0u8; 9]))),
        1
    );
}

#[test]
fn checking_and_planning_allocate_nothing() -> Result<()> {
    for architecture in [Architecture::Sm80, Architecture::Sm90] {
        assert_no_allocation(&Device::simulator(architecture, 0), Depth::ChecksAndPlan)?;
    }
    Ok(())
}

#[test]
fn a_launch_on_the_gpu_allocates_nothing() -> Result<()> {
    match Device::cuda(0) {
        Err(Error::NoDevice { reason }) => {
            eprintln!("The GPU test of allocation DID NOT RUN: {reason}.");
            Ok(())
        }
        device => assert_no_allocation(&device?, Depth::Launch),
    }
}
