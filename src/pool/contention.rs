//! Who holds a pool's servers while others wait for them, and so who is noisy.
//!
//! One look can meet any burst, so the verdict rests on the mean of the looks in a second that found a queue.

use std::time::Duration;

use foldhash::HashMap;

use super::principal::PrincipalId;
use crate::scheduler::{Nanos, nanos};

/// In how many looks others must have waited.
const LEAST_LOOKS: usize = 2;
const STEADY_LOOKS: usize = 6;
/// How far above an equal share a noisy tenant is, in servers.
const MARGIN: f64 = 0.25;
/// It also has at least this part of what it would get if the pool were dealt out anew.
const PART_OF_DEAL: f64 = 0.75;
/// While the pool has a queue, a verdict outlives its last evidence by this long, so that it does not flicker.
const LINGER: Duration = Duration::from_millis(1_500);
/// How long a surge that has ended is remembered.
const MEMORY: Duration = Duration::from_secs(600);

/// A principal's part in one look.
pub(super) struct Use {
    pub(super) weight: u32,
    pub(super) held: usize,
    /// Its clients that wait for the pool, as far as its own cap would let them in.
    pub(super) waiting: usize,
    pub(super) oldest_wait: Duration,
}

#[derive(Default)]
struct Sums {
    weight: f64,
    held: f64,
    waiting: f64,
    looks_waiting: usize,
    longest_wait: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Hog {
    pub(super) who: PrincipalId,
    pub(super) held: f64,
    pub(super) share: f64,
}

/// A time during which somebody was noisy.
#[derive(Clone, Debug)]
pub(super) struct Surge {
    /// As last seen, the largest first.
    pub(super) hogs: Vec<Hog>,
    /// Who else waited longest during it.
    pub(super) worst_wait: (PrincipalId, Duration),
    pub(super) began: Nanos,
    pub(super) last_seen: Nanos,
    pub(super) is_over: bool,
}

#[derive(Default)]
pub(super) struct Contention {
    sums: HashMap<PrincipalId, Sums>,
    looks: usize,
    pub(super) surge: Option<Surge>,
    /// Whether the pool had a queue for most of the last second.
    pub(super) is_steady: bool,
}

impl Contention {
    pub(super) fn look(&mut self, uses: impl IntoIterator<Item = (PrincipalId, Use)>) {
        self.looks += 1;
        for (who, one) in uses {
            let sums = self.sums.entry(who).or_default();
            sums.weight = one.weight.max(1).into();
            sums.held += one.held as f64;
            sums.waiting += one.waiting as f64;
            sums.looks_waiting += usize::from(one.waiting > 0);
            sums.longest_wait = sums.longest_wait.max(one.oldest_wait);
        }
    }

    /// Draws the conclusion from the looks since the last call.
    pub(super) fn judge(&mut self, now: Nanos, capacity: usize) {
        let (sums, looks) = (std::mem::take(&mut self.sums), std::mem::take(&mut self.looks));
        self.is_steady = looks >= STEADY_LOOKS;
        match find_surge(now, capacity, &sums, looks as f64) {
            Some(mut surge) => {
                if let Some(earlier) = self.surge.take().filter(|earlier| !earlier.is_over) {
                    surge.began = earlier.began;
                    surge.worst_wait =
                        std::cmp::max_by_key(earlier.worst_wait, surge.worst_wait, |wait| wait.1);
                }
                self.surge = Some(surge);
            }
            None => {
                self.surge.take_if(|surge| now - surge.last_seen > nanos(MEMORY));
                if let Some(surge) = &mut self.surge {
                    surge.is_over |= looks == 0 || now - surge.last_seen > nanos(LINGER);
                }
            }
        }
    }
}

fn find_surge(now: Nanos, capacity: usize, all: &HashMap<PrincipalId, Sums>, looks: f64) -> Option<Surge> {
    let (weights, level) = (all.values().map(|sums| sums.weight).sum::<f64>(), level(all));
    // With more tenants than servers every holder is above its share, so one server alone accuses nobody.
    let least = if capacity <= 2 { 0.0 } else { 1.5 };
    let (mut hogs, mut victims) = (Vec::new(), Vec::new());
    for (who, sums) in all {
        let (held, share) = (sums.held / looks, capacity as f64 * sums.weight / weights);
        if held >= (share + MARGIN).max(least) && sums.held >= PART_OF_DEAL * level * sums.weight {
            hogs.push(Hog { who: who.clone(), held, share });
        } else if sums.looks_waiting > 0 {
            victims.push((who, sums));
        }
    }
    hogs.sort_by(|a, b| b.held.total_cmp(&a.held).then_with(|| a.who.key().cmp(&b.who.key())));
    let (who, worst) = victims.iter().max_by_key(|(_, sums)| sums.longest_wait)?;
    let suffered = victims.iter().map(|(_, sums)| sums.looks_waiting).sum::<usize>() >= LEAST_LOOKS;
    let worst_wait = ((*who).clone(), worst.longest_wait);
    (suffered && !hogs.is_empty()).then_some(Surge {
        hogs,
        worst_wait,
        began: now,
        last_seen: now,
        is_over: false,
    })
}

/// What each unit of weight would get if the held servers were dealt out anew, nobody getting more than it wants.
fn level(all: &HashMap<PrincipalId, Sums>) -> f64 {
    let mut wants: Vec<_> =
        all.values().map(|sums| ((sums.held + sums.waiting) / sums.weight, sums.weight)).collect();
    wants.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut servers: f64 = all.values().map(|sums| sums.held).sum();
    let mut weights: f64 = wants.iter().map(|(_, weight)| weight).sum();
    for &(want, weight) in &wants {
        if want * weights >= servers {
            return servers / weights;
        }
        servers -= want * weight;
        weights -= weight;
    }
    wants.last().map_or(0.0, |&(want, _)| want)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = 1_000_000_000;

    /// Ten looks at tenants `t0`, `t1` and so on, each with its weight, its servers and its waiting clients.
    fn second(contention: &mut Contention, now: Nanos, capacity: usize, uses: &[(u32, usize, usize)]) {
        for _ in 0..10 {
            contention.look(uses.iter().enumerate().map(|(n, &(weight, held, waiting))| {
                let who = PrincipalId::Tenant(format!("t{n}").parse().unwrap());
                (who, Use { weight, held, waiting, oldest_wait: Duration::from_secs(waiting.min(1) as u64) })
            }));
        }
        contention.judge(now, capacity);
    }

    fn noisy(capacity: usize, uses: &[(u32, usize, usize)]) -> String {
        let mut contention = Contention::default();
        second(&mut contention, SECOND, capacity, uses);
        let hogs = contention.surge.into_iter().flat_map(|surge| surge.hogs);
        hogs.map(|hog| hog.who.tenant().unwrap().to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_tenant_is_noisy_only_while_others_wait_for_what_it_has_beyond_its_share() {
        assert_eq!(noisy(20, &[(1, 18, 30), (1, 1, 3)]), "t0");
        assert_eq!(noisy(1, &[(1, 1, 0), (1, 0, 1)]), "t0");
        assert_eq!(noisy(20, &[(1, 18, 30), (1, 1, 0)]), "", "only it waits");
        assert_eq!(noisy(20, &[(1, 10, 5), (1, 9, 5)]), "", "both have their share");
        assert_eq!(noisy(20, &[(4, 16, 5), (1, 3, 5)]), "", "its weight gives it that much");
    }

    #[test]
    fn two_can_be_noisy_and_a_steady_tenant_beside_them_is_not() {
        assert_eq!(noisy(20, &[(1, 10, 0), (1, 8, 2), (1, 2, 1)]), "t0 t1");
        assert_eq!(noisy(2, &[(1, 1, 0), (1, 1, 0), (1, 0, 1)]), "t0 t1");
        assert_eq!(noisy(20, &[&[(1, 17, 9), (1, 3, 0)][..], &[(1, 0, 1); 8]].concat()), "t0");
    }

    #[test]
    fn a_crowd_has_nobody_to_blame() {
        assert_eq!(noisy(16, &[&[(1, 1, 0); 16][..], &[(1, 0, 1); 100]].concat()), "");
    }

    #[test]
    fn a_surge_becomes_past_and_is_then_forgotten() {
        let mut contention = Contention::default();
        (1..=3).for_each(|n| second(&mut contention, n * SECOND, 4, &[(1, 4, 0), (1, 0, 1)]));
        contention.judge(4 * SECOND, 4);
        let surge = contention.surge.clone().unwrap();
        assert_eq!((surge.is_over, surge.began, surge.last_seen), (true, SECOND, 3 * SECOND));
        contention.judge(700 * SECOND, 4);
        assert!(contention.surge.is_none());
    }
}
