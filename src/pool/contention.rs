//! Who holds a pool's servers while others wait for them, and so who is noisy.
//!
//! One look can meet any burst, so the verdict rests on the mean of the looks in a second that found a queue.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::principal::PrincipalId;
use crate::scheduler::{Nanos, nanos};

/// In how many looks others must have waited.
const LEAST_LOOKS: usize = 2;
const STEADY_LOOKS: usize = 6;
/// How far above an equal share a noisy tenant is, in servers.
const MARGIN: f64 = 0.25;
/// One tenant wants far more than another if it has this many times the clients at work.
const FAR_MORE: f64 = 1.5;
/// Beside one that wants far more, a tenant may want this many times what a new deal would give it.
const PART_OF_DEAL: f64 = 1.15;
/// Between tenants that want alike, a smaller gap in servers is only the luck of the turn.
const LEAST_GAP: f64 = 2.75;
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
    /// Its clients that wait for any cap.
    pub(super) queued: usize,
    pub(super) oldest_wait: Duration,
}

#[derive(Default)]
struct Sums {
    weight: f64,
    held: f64,
    waiting: f64,
    queued: f64,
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
            sums.queued += one.queued as f64;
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
                let is_hog = |old: &Hog| surge.hogs.iter().any(|hog| hog.who == old.who);
                if let Some(earlier) =
                    self.surge.take().filter(|it| !it.is_over && it.hogs.iter().any(is_hog))
                {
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

/// A principal's means over a second, in servers.
struct Standing<'a> {
    who: &'a PrincipalId,
    sums: &'a Sums,
    held: f64,
    share: f64,
    /// What it would hold if there were no cap at all.
    demand: f64,
}

impl Standing<'_> {
    /// Whether it waits because of `other`: it wants far less, or else it gets far less.
    fn is_held_up_by(&self, other: &Self, capacity: f64) -> bool {
        let scale = other.sums.weight / self.sums.weight;
        let gap = if capacity <= 2.0 { MARGIN } else { LEAST_GAP };
        let is_starved = other.held >= (self.held * scale + gap).max(2.0 * self.held * scale)
            && (self.held < self.share || 2.0 * other.held >= capacity);
        other.demand >= FAR_MORE * self.demand * scale || is_starved
    }
}

fn find_surge(now: Nanos, capacity: usize, all: &HashMap<PrincipalId, Sums>, looks: f64) -> Option<Surge> {
    let (capacity, weights) = (capacity as f64, all.values().map(|sums| sums.weight).sum::<f64>());
    let standings = all.iter().map(|(who, sums)| Standing {
        who,
        sums,
        held: sums.held / looks,
        share: capacity * sums.weight / weights,
        demand: (sums.held + sums.queued) / looks,
    });
    let standings: Vec<_> = standings.collect();
    let waiters: Vec<_> = standings.iter().filter(|it| it.sums.looks_waiting > 0).collect();
    let deal = PART_OF_DEAL * level(all, capacity * looks) / looks;
    let most_wanted = standings.iter().map(|it| it.demand / it.sums.weight).fold(0.0, f64::max);
    // With more tenants than servers every holder is above its share, so one server alone accuses nobody.
    let least = if capacity <= 2.0 { 0.0 } else { 1.5 };
    let is_hog = |it: &&Standing| {
        let wanted = it.demand / it.sums.weight;
        let is_bystander = wanted <= deal && FAR_MORE * wanted <= most_wanted;
        let victims = waiters.iter().filter(|other| other.is_held_up_by(it, capacity)).take(LEAST_LOOKS);
        it.held >= (it.share + MARGIN).max(least)
            && !is_bystander
            && victims.map(|victim| victim.sums.looks_waiting).sum::<usize>() >= LEAST_LOOKS
    };
    let hog = |it: &Standing| Hog { who: it.who.clone(), held: it.held, share: it.share };
    let mut hogs: Vec<_> = standings.iter().filter(is_hog).map(hog).collect();
    hogs.sort_by(|a, b| b.held.total_cmp(&a.held).then_with(|| a.who.key().cmp(&b.who.key())));
    let accused: HashSet<_> = hogs.iter().map(|hog| &hog.who).collect();
    let worst =
        waiters.iter().filter(|it| !accused.contains(it.who)).max_by_key(|it| it.sums.longest_wait)?;
    let worst_wait = (worst.who.clone(), worst.sums.longest_wait);
    (!hogs.is_empty()).then_some(Surge { hogs, worst_wait, began: now, last_seen: now, is_over: false })
}

/// What each unit of weight would get if the servers were dealt out anew, nobody getting more than it wants.
fn level(all: &HashMap<PrincipalId, Sums>, mut servers: f64) -> f64 {
    let mut wants: Vec<_> =
        all.values().map(|sums| ((sums.held + sums.waiting) / sums.weight, sums.weight)).collect();
    wants.sort_by(|a, b| a.0.total_cmp(&b.0));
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
                let oldest_wait = Duration::from_secs(waiting.min(1) as u64);
                (who, Use { weight, held, waiting, queued: waiting, oldest_wait })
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
        assert_eq!(noisy(20, &[&[(1, 4, 1), (1, 3, 2)][..], &[(1, 2, 3); 6]].concat()), "", "all want alike");
    }

    #[test]
    fn a_steady_tenant_is_not_blamed_for_a_surge_that_is_held_back() {
        let beside = |small| noisy(20, &[&[(1, 3, 22), (1, 6, 0), small][..], &[(1, 1, 0); 7]].concat());
        assert_eq!(beside((1, 1, 0)), "", "only the surge waits");
        assert_eq!(beside((1, 0, 1)), "t0");
    }

    #[test]
    fn a_long_queue_does_not_excuse_those_who_hold_the_servers() {
        assert_eq!(noisy(20, &[(1, 9, 0), (1, 9, 0), (1, 2, 30)]), "t0 t1");
        assert_eq!(noisy(20, &[&[(1, 13, 0), (1, 3, 10)][..], &[(1, 1, 0); 4]].concat()), "t0");
        assert_eq!(noisy(2, &[(1, 2, 0), (1, 0, 5)]), "t0");
    }

    #[test]
    fn another_tenants_surge_is_a_new_one() {
        let mut contention = Contention::default();
        second(&mut contention, SECOND, 4, &[(1, 4, 0), (1, 0, 1)]);
        second(&mut contention, 2 * SECOND, 4, &[(1, 0, 1), (1, 4, 0)]);
        assert_eq!(contention.surge.unwrap().began, 2 * SECOND);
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
