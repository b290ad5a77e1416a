//! One pool of coroutine stacks for the whole process, since mapping a stack costs more than
//! running most threads.

use corosensei::stack::DefaultStack;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Room for an unoptimised body, and for a panic to print its backtrace. Only the pages that are
/// touched take memory.
const STACK_BYTES: usize = 256 << 10;

/// Enough for two of the largest clusters. A stack and its guard page are two of the 65530
/// mappings that Linux allows a process by default, so further launches wait their turn.
const MAX_STACKS: usize = 16384;

struct Pool {
    idle: Vec<DefaultStack>,
    lent: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    lent: 0,
});
static RETURNED: Condvar = Condvar::new();

/// Stacks that go back to the pool when this is dropped.
pub struct Loan {
    pub stacks: Vec<DefaultStack>,
    count: usize,
}

impl Loan {
    pub fn of(count: usize) -> io::Result<Self> {
        let mut pool = RETURNED
            .wait_while(pool(), |pool| pool.lent + count > MAX_STACKS)
            .unwrap_or_else(PoisonError::into_inner);
        pool.lent += count;
        let kept = pool.idle.len().saturating_sub(count);
        let stacks = pool.idle.split_off(kept);
        drop(pool);

        let mut loan = Self { stacks, count };
        while loan.stacks.len() < count {
            loan.stacks.push(DefaultStack::new(STACK_BYTES)?);
        }
        Ok(loan)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut pool = pool();
        pool.idle.append(&mut self.stacks);
        pool.lent -= self.count;
        RETURNED.notify_all();
    }
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}
