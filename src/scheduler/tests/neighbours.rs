//! What one or two flows can do to the others, and what holding them back costs.

use super::*;

const HOUR: Nanos = 3600 * SECOND;

/// How many of `count` requests are granted at once. Their servers are never given back.
fn take(scheduler: &mut Scheduler<u64>, now: Nanos, flow: u64, count: usize) -> usize {
    (0..count).filter_map(|_| grant(scheduler, now, flow, OPEN)).count()
}

#[test]
fn two_flows_never_hold_the_whole_pool() {
    for size in 3..=100 {
        for first in 1..=size {
            let mut scheduler = Scheduler::new(size);
            scheduler.presence.connect(FlowId(3));
            let held = take(&mut scheduler, 0, 1, first.min(size - 2)) + take(&mut scheduler, 0, 2, size);
            assert!(held >= size - scheduler.kept(), "{held} of {size}");
            scheduler.tick(HOUR);
            assert!(scheduler.next(HOUR).is_none(), "not even out of turn");
            assert_eq!(take(&mut scheduler, HOUR, 3, 1), 1, "in a pool of {size}");
        }
    }
}

#[test]
fn a_flow_that_comes_first_leaves_a_server_for_a_second_and_a_third() {
    for size in 3..=100 {
        let mut scheduler = Scheduler::new(size);
        (1..=3).for_each(|flow| scheduler.presence.connect(FlowId(flow)));
        take(&mut scheduler, 0, 1, size);
        assert!(take(&mut scheduler, 0, 2, size) > 0, "in a pool of {size}");
        assert_eq!(take(&mut scheduler, 0, 3, 1), 1, "in a pool of {size}");
    }
}

#[test]
fn a_flow_gets_the_last_servers_once_it_is_alone() {
    let mut scheduler = Scheduler::new(20);
    scheduler.presence.connect(FlowId(2));
    assert_eq!(take(&mut scheduler, 0, 1, 20), 18);
    scheduler.presence.disconnect(FlowId(2));
    assert_eq!(std::iter::from_fn(|| scheduler.next(MS)).count(), 2);
}

#[test]
fn a_quiet_flow_is_served_at_once_beside_two_slow_ones() {
    for (size, hold) in [(3, SECOND), (8, 4 * SECOND), (20, 4 * SECOND), (20, HOUR)] {
        let (slow, quiet) = (source(100.0, hold), Source { from: 2 * SECOND, ..source(5.0, MS) });
        let outcomes = simulate(Scheduler::new(size), &[slow, slow, quiet], 18, 1);
        assert!(outcomes[2].latencies.len() > 50 && outcomes[2].p99() < 5 * MS, "in a pool of {size}");
    }
}

#[test]
fn a_late_choice_of_tenant_does_not_hand_the_last_server_to_a_slow_flow() {
    let mut scheduler = Scheduler::new(4);
    assert_eq!(take(&mut scheduler, 0, 1, 2) + take(&mut scheduler, 0, 2, 2), 3);
    let mut ticket = grant(&mut scheduler, SECOND, 9, OPEN).unwrap();
    assert!(!scheduler.transfer(SECOND, &mut ticket, FlowId(1), OPEN));
    assert!(scheduler.transfer(SECOND, &mut ticket, FlowId(3), OPEN));
}

#[test]
fn a_slow_flow_gets_its_share_of_a_pool_that_quick_ones_fill() {
    let quick = source(400.0, 10 * MS);
    let outcomes = simulate(Scheduler::new(8), &[quick, quick, quick, source(20.0, 500 * MS)], 20, 2);
    assert_servers(&outcomes, 20, &[2.0; 4]);
}

#[test]
fn a_burst_from_three_flows_leaves_a_server_for_a_fourth() {
    let mut scheduler = Scheduler::new(20);
    (1..=4).for_each(|flow| scheduler.presence.connect(FlowId(flow)));
    assert_eq!([1, 2, 3, 4].map(|flow| take(&mut scheduler, 0, flow, 10)), [10, 8, 1, 1]);
}

/// The p99 of the first four flows together, from the third second on.
fn quiet_p99(outcomes: &[Outcome]) -> f64 {
    let latencies = outcomes[..4].iter().flat_map(|outcome| &outcome.latencies[300..]).copied().collect();
    Outcome { time_held: 0, latencies }.p99() as f64
}

/// The fairness benchmark, where a query of 10 ms holds its server for 11.
#[test]
fn a_flow_that_turns_slow_barely_delays_the_quiet() {
    let quiet = source(100.0, 11 * MS);
    let ratio = |seed| {
        let p99 =
            |last| quiet_p99(&simulate(Scheduler::new(8), &[quiet, quiet, quiet, quiet, last], 13, seed));
        p99(Source { slow_from: 3 * SECOND, ..quiet }) / p99(quiet)
    };
    let mut ratios: Vec<_> = (0..15).map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    assert!(ratios[7] < 1.2 && ratios[13] < 1.5, "{ratios:.2?}");
}

/// The throughput benchmark: as many requests in flight as servers, each followed by another.
#[test]
fn quick_flows_fill_the_pool() {
    let spreads: [fn(f64) -> f64; 3] = [|_| 0.0, |chance| chance * 1000.0, |chance| 1000f64.powf(chance)];
    for flow_of in spreads {
        let (mut scheduler, mut random) = (Scheduler::new(16), StdRng::seed_from_u64(1));
        let (mut running, mut held) = (std::collections::VecDeque::new(), 0);
        for step in 0..20_000 {
            let now = step * MS / 10;
            if step >= 16 {
                scheduler.release(now, running.pop_front().unwrap());
                running.extend(std::iter::from_fn(|| scheduler.next(now)).map(|(_, ticket)| ticket));
            }
            running.extend(grant(&mut scheduler, now, flow_of(random.random()) as u64, OPEN));
            held += running.len();
        }
        assert!(held as f64 / 20_000.0 > 15.9, "{held}");
    }
}
