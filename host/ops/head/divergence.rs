//! The checks and the launches of a divergence between two heads.

use super::{
    raw::LinearDivergence,
    safe::HeadOptions,
    sweep::{ENGINE, Head, Sweep, check_quick_cap},
};
use crate::ops::{
    linear::{check_array, in_packets},
    routing::warps,
};
use gpu_kernels::{
    divergence::Formula,
    head::{
        COMPARE, GATHER_FOR_DIVERGENCE, LOGITS,
        chunk::Args,
        divergence::{Divergence, PART_VALUES, Teacher},
    },
};
use rowfuse_device::WARP_SIZE;
use rowfuse_ops::{
    checks,
    product::{Product, ProductKernels, ProductLaunch, Scratch, slice, slice_mut},
};
use rowfuse_rows::reduce::BLOCK_SCRATCH_BYTES;
use rowfuse_runtime::{DType, Device, Error, Grid, Result};

rowfuse_ops::product_operation!(LinearDivergence);

impl LinearDivergence {
    /// The student and the teacher.
    fn heads(&self) -> [Head; 2] {
        let student = Head {
            input: self.input,
            weight: self.weight,
            bias: self.bias,
            targets: None,
            keys: (self.mask, if self.mask.is_some() { 0 } else { 1 }),
            softcap: self.definition.student_softcap,
            temperature: self.definition.temperature,
            settings: self.head,
            options: self.options,
            bad_target: None,
            dinput: self.dinput,
            dweight: self.dweight,
            dbias: self.dbias,
        };
        let teacher = Head {
            input: self.teacher_input,
            weight: self.teacher_weight,
            bias: self.teacher_bias,
            softcap: self.definition.teacher_softcap,
            settings: HeadOptions {
                logit_scale: self.teacher_logit_scale.unwrap_or(1.0),
                ..self.head
            },
            dinput: None,
            dweight: None,
            dbias: None,
            ..student
        };
        [student, teacher]
    }

    fn cut(&self, scratch: &mut Scratch) -> [Sweep; 2] {
        self.heads()
            .map(|head| Sweep::new(head, scratch, true, PART_VALUES as usize))
    }
}

fn product_of(head: &Head) -> Result<Product> {
    let mut product = head.checked()?;
    product.engine = Some(ENGINE);
    Ok(product)
}

// SAFETY: the kernels keep within the matrices that they are given, which lie in the operands and the scratch.
unsafe impl ProductKernels for LinearDivergence {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let ([student, teacher], bf16) = (self.heads(), &[DType::Bf16]);
        let ([m, n, _], k) = (student.size(), self.teacher_input.columns);
        checks::dtype("input", self.input.dtype, bf16)?;
        self.definition.check()?;
        check_quick_cap("student_softcap", student.softcap)?;
        check_quick_cap("teacher_softcap", teacher.softcap)?;
        let product = product_of(&student)?;
        if k == 0 {
            return Err(Error::invalid("teacher_weight", "it has no element"));
        }
        in_packets(("teacher_input", Some(teacher.input)), bf16, [m, k])?;
        in_packets(("teacher_weight", Some(teacher.weight)), bf16, [n, k])?;
        check_array("teacher_bias", teacher.bias, bf16, n)?;
        checks::finite("teacher_logit_scale", teacher.settings.logit_scale)?;
        check_array("mask", self.mask, &[DType::I64, DType::I32], m)?;
        check_array("divergence", Some(self.divergence), &[DType::F32], m)?;
        student.check_upstream(self.upstream)?;
        Ok(product)
    }

    fn scratch_bytes(&self, _: &Device) -> Result<usize> {
        let mut scratch = Scratch::at(0);
        self.cut(&mut scratch);
        Ok(scratch.bytes())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let [student, teacher] = self.cut(&mut Scratch::at(launch.scratch));
        let of_teacher = launch.another(product_of(&teacher.head)?)?;
        let threads = (self.weight.total_rows().div_ceil(16) as u32)
            .min(512)
            .next_multiple_of(WARP_SIZE);
        let blocks = Grid::new(student.rows as u32, threads).with_shared_bytes(BLOCK_SCRATCH_BYTES);
        // SAFETY: the caller has checked the operands, and the scratch has room for the rest.
        unsafe {
            student.run(launch, |&chunk| {
                let mut taught = teacher.chunk(chunk.routes, launch)?;
                taught.lists = chunk.lists;
                let goal = Divergence {
                    teacher: Teacher {
                        input: taught.input,
                        gathered: taught.gathered,
                        logits: taught.terms.as_input(),
                        parts: taught.parts,
                        softcap: taught.logits.softcap,
                    },
                    formula: Formula {
                        beta: self.definition.beta,
                    },
                    has_gradient: student.head.has_gradients(),
                    upstream: slice(self.upstream),
                    divergence: slice_mut(self.divergence),
                };
                let (grid, args) = (warps(student.rows), Args { chunk, goal });
                launch.beside(&GATHER_FOR_DIVERGENCE, DType::Bf16, grid, args)?;
                teacher.multiply(&of_teacher, (&LOGITS, &taught), |_| ())?;
                student.multiply(launch, (&LOGITS, &chunk), |_| ())?;
                launch.beside(&COMPARE, DType::Bf16, blocks, args)
            })
        }
    }
}
