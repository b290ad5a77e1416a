//! The placements that this thread worked out last.
//!
//! A model makes the same few calls again and again, and finding a plan takes longer than all the
//! rest of a call. A placement is a pure function of its key, so none is ever out of date.

use super::{Placement, Plan, Problem, default_plan};
use crate::{Device, Error, Result};
use std::cell::RefCell;

/// Room for the norms and the loss of a model, forward and backward.
const CAPACITY: usize = 16;

/// The newest first.
struct Recent([Option<(Key, Placement)>; CAPACITY]);

struct Key {
    problem: Problem,
    plan: Option<Plan>,
    device: u64,
}

thread_local! {
    // Constant, and with nothing to drop, so that a thread's first call does not allocate either.
    static RECENT: RefCell<Recent> = const { RefCell::new(Recent([const { None }; CAPACITY])) };
}

/// Lends `work` the placement of `plan`, or else of the default plan. It must not ask for another.
#[inline(always)]
pub fn with_placement<T>(
    problem: &Problem,
    plan: &Option<Plan>,
    device: &Device,
    work: impl FnOnce(&Placement) -> Result<T>,
) -> Result<T> {
    RECENT.with_borrow_mut(|recent| {
        let placement = match recent.find(problem, plan, device.id()) {
            Some(placement) => placement,
            None => recent.add(problem, *plan, device)?,
        };
        work(placement)
    })
}

impl Recent {
    fn find(&self, problem: &Problem, plan: &Option<Plan>, device: u64) -> Option<&Placement> {
        let mut known = self.0.iter().flatten();
        let (_, placement) = known.find(|(key, _)| {
            key.problem == *problem && key.plan == *plan && key.device == device
        })?;
        Some(placement)
    }

    #[cold]
    fn add(
        &mut self,
        problem: &Problem,
        plan: Option<Plan>,
        device: &Device,
    ) -> Result<&Placement> {
        let info = device.info();
        problem.check_margin(info)?;
        let chosen = plan.unwrap_or_else(|| default_plan(problem, info));
        let placement = Placement::new(problem, chosen, info)
            .map_err(|reason| Error::invalid("plan", reason))?;
        let key = Key {
            problem: *problem,
            plan,
            device: device.id(),
        };
        self.0.rotate_right(1);
        Ok(&self.0[0].insert((key, placement)).1)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::{CAPACITY, Placement, Plan, Problem, default_plan, with_placement};
    use crate::{Architecture, DType, Device, LaunchOptions, Norm, plan::Task};
    use gpu_kernels::row::Shape;

    #[test]
    fn a_remembered_placement_is_the_one_that_would_be_worked_out() {
        let (task, options) = (Task::Forward(Norm::Rms), LaunchOptions::default());
        // Few enough to be remembered, and then too many. A device may reuse another's memory.
        for shapes in [1, 3, CAPACITY as u32 + 1] {
            for architecture in [Architecture::Sm80, Architecture::Sm90].repeat(2) {
                let device = Device::simulator(architecture, 0);
                for rows in (1..=shapes).cycle().take(3 * shapes as usize) {
                    let problem = Problem::new(task, DType::F32, Shape::new(rows, 4096), &options);
                    let default = default_plan(&problem, device.info());
                    let other = Plan {
                        stages: 0,
                        ..default
                    };
                    for plan in [None, Some(other)] {
                        let found =
                            with_placement(&problem, &plan, &device, |found| Ok(*found)).unwrap();
                        let plan = plan.unwrap_or(default);
                        let fresh = Placement::new(&problem, plan, device.info()).unwrap();
                        assert_eq!((found.plan, found.grid), (fresh.plan, fresh.grid));
                        assert!(found.layout == fresh.layout);
                    }
                }
            }
        }
    }
}
