//! The placements that this thread worked out last.
//!
//! A model makes the same few calls again and again, and finding a plan takes longer than all the
//! rest of a call. A placement is a pure function of its key, so none is ever out of date.

use super::{Placement, Plan, Problem, default_plan};
use rowfuse_runtime::{Device, Error, Result};
use std::cell::RefCell;

/// Room for the operations of a model, forward and backward.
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
/// `whole` gives the problem with its profile.
#[inline(always)]
pub fn with_placement<T>(
    problem: &Problem,
    whole: &dyn Fn() -> Problem,
    plan: &Option<Plan>,
    device: &Device,
    work: impl FnOnce(&Placement) -> Result<T>,
) -> Result<T> {
    RECENT.with_borrow_mut(|recent| {
        let placement = match recent.find(problem, plan, device.id()) {
            Some(placement) => placement,
            None => recent.add(problem, &whole(), *plan, device)?,
        };
        work(placement)
    })
}

impl Recent {
    #[inline]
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
        whole: &Problem,
        plan: Option<Plan>,
        device: &Device,
    ) -> Result<&Placement> {
        let info = device.info();
        problem.check_margin(info)?;
        let chosen = plan.unwrap_or_else(|| default_plan(whole, info));
        let placement =
            Placement::new(whole, chosen, info).map_err(|reason| Error::invalid("plan", reason))?;
        let key = Key {
            problem: *problem,
            plan,
            device: device.id(),
        };
        self.0.rotate_right(1);
        Ok(&self.0[0].insert((key, placement)).1)
    }
}

#[cfg(test)]
mod tests {
    use super::{CAPACITY, Placement, Plan, Problem, default_plan, with_placement};
    use rowfuse_rows::Shape;
    use rowfuse_runtime::{Architecture, DType, Device};

    #[test]
    fn a_remembered_placement_is_the_one_that_would_be_worked_out() {
        // Few enough to be remembered, and then too many. A device may reuse another's memory.
        for shapes in [1, 3, CAPACITY as u32 + 1] {
            for architecture in [Architecture::Sm80, Architecture::Sm90].repeat(2) {
                let device = Device::simulator(architecture, 0);
                for rows in (1..=shapes).cycle().take(3 * shapes as usize) {
                    let mut problem = Problem::new(
                        "copy",
                        DType::F32,
                        Shape::new(rows, 4096),
                        &Default::default(),
                    );
                    problem.staged_slots = 1;
                    let default = default_plan(&problem, device.info());
                    let other = Plan {
                        stages: 0,
                        ..default
                    };
                    for plan in [None, Some(other)] {
                        let found =
                            with_placement(&problem, &|| problem, &plan, &device, |found| {
                                Ok(*found)
                            })
                            .unwrap();
                        let plan = plan.unwrap_or(default);
                        let fresh = Placement::new(&problem, plan, device.info()).unwrap();
                        assert_eq!((found.plan, found.grid), (fresh.plan, fresh.grid));
                        assert!(found.tiling == fresh.tiling);
                    }
                }
            }
        }
    }
}
