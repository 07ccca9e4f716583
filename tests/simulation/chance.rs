//! Draws from the thread's generator, which the seed sets. The crate draws from the same one.

use std::ops::RangeInclusive;
use std::time::Duration;

pub fn chance(probability: f64) -> bool {
    probability > 0.0 && fastrand::f64() < probability
}

pub fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}

/// One of the choices, each as often as its weight says.
pub fn weighted<T: Copy>(choices: &[(u32, T)]) -> T {
    let mut left = fastrand::u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
    let is_drawn =
        |(weight, _): &&(u32, T)| left.checked_sub(*weight).map(|it| left = it).is_none();
    choices.iter().find(is_drawn).unwrap().1
}

/// A random share of the choices, with new weights. So each seed leaves some out, and has much of others.
pub fn some_of<T: Copy>(choices: &[(u32, T)]) -> Vec<(u32, T)> {
    let kept = choices.iter().filter(|_| chance(0.65));
    kept.map(|(weight, choice)| (weight * one_of(&[1, 1, 4]), *choice)).collect()
}

/// A span of time. Each order of magnitude in the range is as likely as the next.
pub fn millis(range: RangeInclusive<u64>) -> Duration {
    Duration::from_millis(spread(range))
}

pub fn spread(range: RangeInclusive<u64>) -> u64 {
    let (least, most) = range.into_inner();
    let most_bits = (most - least + 1).ilog2() + 1;
    least + fastrand::u64(..1 << fastrand::u32(..=most_bits)).min(most - least)
}
