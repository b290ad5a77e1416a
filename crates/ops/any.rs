//! An operation whose type is known only at run time.

use crate::{Kernels, LaunchOptions, Operand, Operands, Operation, Plan, operation, plan};
use rowfuse_runtime::{Device, Matrix, Result};
use std::{any::Any, fmt::Debug};

/// What the tuner needs of an operation, whether it works on rows or is a product.
pub trait Planned {
    /// See [`AnyOperation::candidates`].
    fn candidates(&self, device: &Device) -> Result<Vec<Plan>>;

    /// See [`AnyOperation::tuning_key`].
    fn tuning_key(&self) -> Result<(&'static str, String)>;
}

impl<K: Kernels> Planned for K {
    fn candidates(&self, device: &Device) -> Result<Vec<Plan>> {
        let problem = operation::with_profile(self, &operation::problem(self)?, device);
        plan::candidates(&problem, device.info())
    }

    fn tuning_key(&self) -> Result<(&'static str, String)> {
        Ok((K::BUILD, operation::problem(self)?.to_string()))
    }
}

/// What the tuner, the tools and the bindings of other languages need of any operation.
pub trait AnyOperation: Operation + Any + Debug + Send + Sync {
    /// Every operand in the order of its declaration, present or not. An array is one row.
    fn operands(&self) -> Vec<(Operand, Option<Matrix>)>;

    /// Sets the operand at this place among them. An array takes all the elements of the matrix.
    fn put_operand(&mut self, index: usize, value: Matrix);

    /// Makes it absent, or empty if it is required.
    fn remove_operand(&mut self, index: usize);

    fn options_mut(&mut self) -> &mut LaunchOptions;

    /// The legal plans that are worth timing, the default one first.
    fn candidates(&self, device: &Device) -> Result<Vec<Plan>>;

    /// The build of the kernels, and text that is equal for two operations if the same plans suit both.
    fn tuning_key(&self) -> Result<(&'static str, String)>;

    fn boxed(&self) -> Box<dyn AnyOperation>;
}

impl<K: Operands + Operation + Planned> AnyOperation for K {
    fn operands(&self) -> Vec<(Operand, Option<Matrix>)> {
        let mut all = Vec::new();
        let _ = self.each_operand(|operand, matrix| {
            all.push((operand, matrix));
            Ok(())
        });
        all
    }

    fn put_operand(&mut self, index: usize, value: Matrix) {
        self.set_operand(index, Some(value));
    }

    fn remove_operand(&mut self, index: usize) {
        self.set_operand(index, None);
    }

    fn options_mut(&mut self) -> &mut LaunchOptions {
        self.launch_options_mut()
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Plan>> {
        Planned::candidates(self, device)
    }

    fn tuning_key(&self) -> Result<(&'static str, String)> {
        Planned::tuning_key(self)
    }

    fn boxed(&self) -> Box<dyn AnyOperation> {
        Box::new(*self)
    }
}

impl dyn AnyOperation {
    /// A copy that has `plan`, or else its default one.
    pub fn with_plan(&self, plan: Option<Plan>) -> Box<Self> {
        let mut changed = self.boxed();
        changed.options_mut().plan = plan;
        changed
    }

    /// The operation itself. It panics if that is of another type.
    pub fn as_concrete<K: Operands>(&self) -> &K {
        (self as &dyn Any).downcast_ref().expect(K::NAME)
    }

    /// The same, to change it.
    pub fn as_concrete_mut<K: Operands>(&mut self) -> &mut K {
        (self as &mut dyn Any).downcast_mut().expect(K::NAME)
    }
}

impl Clone for Box<dyn AnyOperation> {
    fn clone(&self) -> Self {
        self.boxed()
    }
}
