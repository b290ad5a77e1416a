//! Seeded random choices.

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

pub struct Dice(pub SmallRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    pub fn one_in(&mut self, outcomes: u32) -> bool {
        self.0.random_ratio(1, outcomes)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there are choices")
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0.random_range(low..high)
    }

    /// Every power of two is as likely as any other.
    pub fn size_up_to(&mut self, most: usize) -> usize {
        (most.max(1) as f64 + 1.0).powf(self.0.random()) as usize
    }
}
