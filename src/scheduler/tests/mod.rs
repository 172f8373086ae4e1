//! Seeded simulations of the scheduler in virtual time, and properties of any order of calls.

mod neighbours;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const MS: Nanos = MILLISECOND;
const OPEN: Terms = Terms { cap: 1000, weight: 1, max_queue: 100_000, group: GroupId::NONE };

/// A tenant that sends at random, whatever the replies do.
#[derive(Clone, Copy)]
struct Source {
    terms: Terms,
    per_second: f64,
    hold: Nanos,
    from: Nanos,
    /// From this time on its transactions take a second.
    slow_from: Nanos,
}

fn source(per_second: f64, hold: Nanos) -> Source {
    Source { terms: OPEN, per_second, hold, from: 0, slow_from: Nanos::MAX }
}

#[derive(Default)]
struct Outcome {
    time_held: Nanos,
    latencies: Vec<Nanos>,
}

impl Outcome {
    fn p99(&self) -> Nanos {
        let mut sorted = self.latencies.clone();
        sorted.sort_unstable();
        sorted[sorted.len() * 99 / 100]
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrive(usize),
    Finish(u64),
    Tick,
}

type Waiter = (usize, Nanos);

fn simulate(mut scheduler: Scheduler<Waiter>, sources: &[Source], seconds: u64, seed: u64) -> Vec<Outcome> {
    let mut random = StdRng::seed_from_u64(seed);
    let mut outcomes: Vec<Outcome> = sources.iter().map(|_| Outcome::default()).collect();
    let mut events: BinaryHeap<_> =
        (0..sources.len()).map(|index| Reverse((sources[index].from, Event::Arrive(index)))).collect();
    events.push(Reverse((0, Event::Tick)));
    let (mut running, mut serial) = (BTreeMap::new(), 0);
    while let Some(Reverse((now, event))) = events.pop().filter(|Reverse((at, _))| *at < seconds * SECOND) {
        let mut granted = Vec::new();
        match event {
            Event::Arrive(index) => {
                let Source { terms, per_second, .. } = sources[index];
                scheduler.presence.note_request(now, FlowId(index as u64));
                if let Admission::Granted(ticket) =
                    scheduler.request(now, FlowId(index as u64), terms, || (index, now))
                {
                    granted.push(((index, now), ticket));
                }
                let gap = -(1.0 - random.random::<f64>()).ln() / per_second;
                events.push(Reverse((now + (gap * 1e9) as Nanos, Event::Arrive(index))));
            }
            Event::Finish(serial) => scheduler.release(now, running.remove(&serial).unwrap()),
            Event::Tick => {
                scheduler.tick(now);
                events.push(Reverse((now + 100 * MS, Event::Tick)));
            }
        }
        granted.extend(std::iter::from_fn(|| scheduler.next(now)));
        for ((index, arrived), ticket) in granted {
            let hold = if arrived < sources[index].slow_from { sources[index].hold } else { SECOND };
            let hold = hold * random.random_range(95..=105) / 100;
            outcomes[index].time_held += hold;
            outcomes[index].latencies.push(now + hold - arrived);
            serial += 1;
            running.insert(serial, ticket);
            events.push(Reverse((now + hold, Event::Finish(serial))));
        }
    }
    outcomes
}

/// Checks the mean number of servers that each source held, to within 6%.
#[track_caller]
fn assert_servers(outcomes: &[Outcome], seconds: u64, expected: &[f64]) {
    let got: Vec<f64> =
        outcomes.iter().map(|outcome| outcome.time_held as f64 / (seconds * SECOND) as f64).collect();
    let close = got.iter().zip(expected).all(|(got, expected)| (got / expected - 1.0).abs() < 0.06);
    assert!(close, "held {got:?}, expected {expected:?}");
}

fn grant(scheduler: &mut Scheduler<u64>, now: Nanos, flow: u64, terms: Terms) -> Option<Ticket> {
    scheduler.presence.note_request(now, FlowId(flow));
    match scheduler.request(now, FlowId(flow), terms, || flow) {
        Admission::Granted(ticket) => Some(ticket),
        Admission::Queued(_) | Admission::QueueFull => None,
    }
}

#[test]
fn backlogged_flows_share_by_weight() {
    let weighted = |weight| Source { terms: Terms { weight, ..OPEN }, ..source(900.0, 10 * MS) };
    for (seed, servers) in [(1, 1.0), (2, 2.0), (3, 8.0)] {
        let outcomes =
            simulate(Scheduler::new(servers as usize), &[weighted(1), weighted(3), weighted(4)], 10, seed);
        assert_servers(&outcomes, 10, &[servers / 8.0, servers * 3.0 / 8.0, servers / 2.0]);
    }
}

#[test]
fn slow_queries_cost_more_than_quick_ones() {
    for hold in [20 * MS, 100 * MS, SECOND] {
        let outcomes = simulate(Scheduler::new(9), &[source(900.0, 10 * MS), source(400.0, hold)], 30, 4);
        // The ninth server is kept for a third flow.
        assert_servers(&outcomes, 30, &[4.0, 4.0]);
    }
}

#[test]
fn a_lone_flow_gets_the_whole_pool_however_slow() {
    for hold in [10 * MS, SECOND] {
        assert_servers(&simulate(Scheduler::new(8), &[source(1000.0, hold)], 20, 5), 20, &[8.0]);
    }
}

#[test]
fn a_surge_takes_what_is_left_and_barely_delays_the_quiet() {
    let quiet = source(100.0, 10 * MS);
    for seed in 0..3 {
        let calm = simulate(Scheduler::new(8), &[quiet; 5], 10, seed);
        let surge =
            simulate(Scheduler::new(8), &[quiet, quiet, quiet, quiet, source(1000.0, 10 * MS)], 10, seed);
        let worst = |outcomes: &[Outcome]| outcomes[..4].iter().map(Outcome::p99).max().unwrap();
        assert!(worst(&surge) * 2 <= worst(&calm) * 3, "p99 went from {} to {}", worst(&calm), worst(&surge));
        assert!(surge.iter().map(|outcome| outcome.time_held).sum::<Nanos>() > 77 * SECOND);
    }
}

#[test]
fn a_slow_neighbour_leaves_room_for_quick_flows() {
    let quiet = source(100.0, 10 * MS);
    let outcomes = simulate(
        Scheduler::new(8),
        &[quiet, quiet, quiet, quiet, Source { from: 3 * SECOND, ..source(20.0, SECOND) }],
        20,
        6,
    );
    assert!(outcomes[..4].iter().all(|outcome| outcome.p99() < 50 * MS), "p99 {}", outcomes[0].p99());
    assert!(outcomes[4].time_held > 17 * SECOND, "the neighbour keeps its own share");
}

#[test]
fn what_a_cap_denies_one_flow_goes_to_the_others() {
    let mut scheduler = Scheduler::new(8);
    let group = scheduler.add_group();
    scheduler.set_group(group, GroupTerms { cap: 2, reserve: 0 });
    let busy = |terms| Source { terms, ..source(700.0, 10 * MS) };
    let grouped = busy(Terms { group, ..OPEN });
    let outcomes =
        simulate(scheduler, &[busy(Terms { cap: 1, ..OPEN }), grouped, grouped, busy(OPEN)], 10, 7);
    assert_servers(&outcomes, 10, &[1.0, 1.0, 1.0, 5.0]);
}

#[test]
fn a_reserve_is_kept_free_for_its_group() {
    let mut scheduler = Scheduler::new(4);
    let group = scheduler.add_group();
    scheduler.set_group(group, GroupTerms { cap: 4, reserve: 2 });
    assert_eq!((0..4).filter_map(|_| grant(&mut scheduler, 0, 1, OPEN)).count(), 2);
    assert_eq!((0..4).filter_map(|_| grant(&mut scheduler, 0, 2, Terms { group, ..OPEN })).count(), 2);
}

#[test]
fn reserves_as_large_as_the_pool_shut_nobody_out() {
    let mut scheduler = Scheduler::new(2);
    let group = scheduler.add_group();
    scheduler.set_group(group, GroupTerms { cap: 9, reserve: 9 });
    assert!(grant(&mut scheduler, 0, 1, OPEN).is_some());
}

#[test]
fn an_endless_supply_of_new_flows_starves_nobody() {
    let mut scheduler = Scheduler::new(1);
    let mut ticket = grant(&mut scheduler, 0, 0, OPEN).unwrap();
    assert!(grant(&mut scheduler, 0, 0, OPEN).is_none());
    let served_old_flow = (1..200).any(|step| {
        assert!(grant(&mut scheduler, (step - 1) * 10 * MS, step, OPEN).is_none());
        scheduler.release(step * 10 * MS, Ticket { ..ticket });
        let (flow, next) = scheduler.next(step * 10 * MS).unwrap();
        ticket = next;
        flow == 0
    });
    assert!(served_old_flow);
}

#[test]
fn a_flow_whose_share_is_pinned_still_gets_turns_but_only_one_more_server() {
    let pinned = || {
        let mut scheduler = Scheduler::new(8);
        for _ in 0..5 {
            assert!(matches!(scheduler.request(0, FlowId(0), OPEN, || (0, 0)), Admission::Granted(_)));
        }
        scheduler
    };
    let (busy, late) = (source(500.0, 5 * MS), |source| Source { from: SECOND, ..source });
    let outcomes = simulate(pinned(), &[late(source(2.0, MS)), busy, busy, busy], 60, 8);
    // Until one of its transactions has ended, nothing says that they are short.
    let (first, later) = outcomes[0].latencies.split_at(20);
    assert!(first.iter().all(|latency| *latency < 3 * SECOND), "{first:?}");
    assert!(later.len() > 70 && later.iter().all(|latency| *latency < SECOND), "{later:?}");
    assert!(outcomes[1].time_held > 57 * SECOND);

    let outcomes = simulate(Scheduler::new(8), &[late(source(5.0, 3600 * SECOND)), busy, busy, busy], 30, 9);
    assert_eq!(outcomes[0].latencies.len(), 3, "its share of two, and one more");
}

#[test]
fn a_long_hold_that_hurt_nobody_is_not_held_against_the_flow() {
    let mut scheduler = Scheduler::new(1);
    let long = grant(&mut scheduler, 0, 1, OPEN).unwrap();
    let now = 3600 * SECOND;
    scheduler.release(now, long);
    let busy = grant(&mut scheduler, now, 2, OPEN).unwrap();
    assert!(grant(&mut scheduler, now, 2, OPEN).is_none() && grant(&mut scheduler, now, 1, OPEN).is_none());
    scheduler.release(now + 10 * MS, busy);
    assert_eq!(scheduler.next(now + 10 * MS).unwrap().0, 1);
}

#[test]
fn idle_flows_are_forgotten() {
    let mut scheduler = Scheduler::new(1);
    for flow in 0..10_000 {
        let ticket = grant(&mut scheduler, 0, flow, OPEN).unwrap();
        scheduler.release(0, ticket);
    }
    scheduler.tick(LINGER);
    assert_eq!((scheduler.flows.capacity(), scheduler.known_weight), (0, 0));
}

#[test]
fn a_bucket_allows_its_burst_and_then_its_rate() {
    let (mut bucket, limit) = (Bucket::default(), RateLimit { interval: SECOND, burst: 3 });
    assert_eq!(bucket.remaining(0, limit), 3);
    assert_eq!([0; 4].map(|now| bucket.take(now, limit, 0)), [Ok(0), Ok(0), Ok(0), Err(SECOND)]);
    assert_eq!(bucket.take(400 * MS, limit, SECOND), Ok(600 * MS));
    bucket.refund();
    assert_eq!(bucket.take(SECOND, limit, 0), Ok(0));
    assert_eq!((bucket.remaining(3 * SECOND, limit), bucket.is_full(4 * SECOND)), (2, true));
}

#[test]
fn tokens_charged_afterwards_are_a_debt() {
    let (mut bucket, limit) = (Bucket::default(), RateLimit { interval: SECOND, burst: 3 });
    bucket.charge(0, limit, 10);
    assert_eq!((bucket.remaining(0, limit), bucket.take(SECOND, limit, 0)), (0, Err(7 * SECOND)));
    assert_eq!(bucket.take(8 * SECOND, limit, 0), Ok(0));
}

#[test]
fn a_faster_pace_applies_to_an_empty_bucket_at_once() {
    let mut bucket = Bucket::default();
    assert_eq!(bucket.take(0, RateLimit { interval: 60 * SECOND, burst: 1 }, 0), Ok(0));
    assert_eq!(bucket.wait(0, RateLimit { interval: MS, burst: 1 }), MS);
}

#[derive(Clone, Debug)]
enum Step {
    Request(usize),
    Release(prop::sample::Index),
    Withdraw(prop::sample::Index),
    Tick,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => (0..5usize).prop_map(Step::Request),
        3 => any::<prop::sample::Index>().prop_map(Step::Release),
        1 => any::<prop::sample::Index>().prop_map(Step::Withdraw),
        1 => Just(Step::Tick),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

    #[test]
    fn caps_hold_and_every_waiter_is_served_in_order(
        capacity in 1..8usize,
        tier in (1..5usize, 0..4usize),
        flows in prop::collection::vec((1..5usize, 1..4u32, 0..6usize, any::<bool>()), 5),
        steps in prop::collection::vec((step(), 0..400 * MS), 0..150),
    ) {
        let mut scheduler = Scheduler::new(capacity);
        let tier_id = scheduler.add_group();
        scheduler.set_group(tier_id, GroupTerms { cap: tier.0, reserve: tier.1 });
        let terms: Vec<_> = flows.iter().map(|&(cap, weight, max_queue, in_tier)| {
            Terms { cap, weight, max_queue, group: if in_tier { tier_id } else { GroupId::NONE } }
        }).collect();
        let (mut now, mut held, mut queued) = (0, Vec::<Ticket>::new(), Vec::<(Nanos, Place)>::new());
        let drain = std::iter::repeat_n((None, MS), 100);
        for (step, gap) in steps.into_iter().map(|(step, gap)| (Some(step), gap)).chain(drain) {
            now += gap + 1;
            match step {
                Some(Step::Request(flow)) => match scheduler.request(now, FlowId(flow as u64), terms[flow], || now) {
                    Admission::Granted(ticket) => held.push(ticket),
                    Admission::Queued(place) => queued.push((now, place)),
                    Admission::QueueFull => {
                        prop_assert_eq!(scheduler.load_of(FlowId(flow as u64)).waiting, terms[flow].max_queue);
                    }
                },
                Some(Step::Release(index)) if !held.is_empty() => {
                    scheduler.release(now, held.remove(index.index(held.len())));
                }
                Some(Step::Withdraw(index)) if !queued.is_empty() => {
                    let (waiter, place) = queued.remove(index.index(queued.len()));
                    prop_assert_eq!(scheduler.withdraw(now, place), Some(waiter));
                }
                None if !held.is_empty() => scheduler.release(now, held.remove(0)),
                _ => scheduler.tick(now),
            }
            while let Some((waiter, ticket)) = scheduler.next(now) {
                let oldest = queued.iter().position(|(_, place)| place.flow == ticket.flow).unwrap();
                prop_assert_eq!(queued.remove(oldest).0, waiter);
                held.push(ticket);
            }
            prop_assert_eq!(scheduler.load(), Load { held: held.len(), waiting: queued.len() });
            prop_assert!(held.len() <= capacity);
            prop_assert!(held.iter().filter(|ticket| ticket.group == tier_id).count() <= tier.0);
            for (flow, terms) in terms.iter().enumerate() {
                prop_assert!(held.iter().filter(|ticket| ticket.flow.0 == flow as u64).count() <= terms.cap);
            }
        }
        prop_assert_eq!(scheduler.load(), Load::default());
    }

    #[test]
    fn a_bucket_never_gives_more_than_burst_and_rate(
        interval in 1..50u64,
        burst in 1..10u64,
        gaps in prop::collection::vec(0..60u64, 1..200),
    ) {
        let (mut bucket, limit) = (Bucket::default(), RateLimit { interval, burst });
        let (mut now, mut taken) = (0, Vec::new());
        for gap in gaps {
            now += gap;
            match bucket.take(now, limit, 0) {
                Ok(_) => taken.push(now),
                Err(retry) => prop_assert!(bucket.wait(now + retry, limit) == 0 && bucket.wait(now + retry - 1, limit) > 0),
            }
        }
        let last = taken[taken.len() - 1];
        for (index, first) in taken.iter().enumerate() {
            prop_assert!((taken.len() - index) as u64 <= burst + (last - first) / interval);
        }
    }
}
