//! A healthy channel beside stalled, idle and slow ones, near and far. Time is virtual.

mod link;

use std::time::Duration;

use tidegate_shm::Lender;
use tidegate_transport::SlabPool;
use tidegate_transport::proto::MIN_CREDIT_BYTES;

use link::{Gate, Link, SLABS};

const FAST: f64 = f64::INFINITY;
const STALLED: f64 = 0.0;
/// A new channel reaches its speed within this many round trips.
const RUN_UP: u32 = 16;

/// Opens a gate that keeps up, and checks that it fills the link without a copy.
#[track_caller]
fn assert_full_speed(link: &mut Link) -> usize {
    let healthy = link.open(1, FAST);
    link.run(RUN_UP);
    let copied_bytes = link.gates[healthy].reader.queue().gauges().copied_bytes;
    let share = link.share_of(healthy);
    assert!(share > 0.95, "{share} of the link, with a window of {}", link.gates[healthy].window_bytes());
    assert_eq!(link.gates[healthy].reader.queue().gauges().copied_bytes, copied_bytes);
    healthy
}

#[test]
fn the_window_follows_the_link() {
    for (round_trip_ms, megabytes_per_second) in [(1, 3000), (20, 10), (20, 200), (80, 50), (600, 5)] {
        let mut link = Link::new(round_trip_ms, megabytes_per_second);
        let gate = assert_full_speed(&mut link);
        let in_flight_bytes = round_trip_ms * 1000 * u64::from(megabytes_per_second);
        let window_bytes = link.gates[gate].window_bytes();
        assert!(window_bytes < in_flight_bytes * 5 / 2 + (2 << 20), "{window_bytes} at {round_trip_ms} ms");
    }
}

#[test]
fn the_window_follows_a_route_that_grows_longer() {
    let mut link = Link::new(1, 80);
    let gate = assert_full_speed(&mut link);
    link.round_trip = Duration::from_millis(60);
    link.run(45);
    assert!(link.share_of(gate) > 0.95);
}

#[test]
fn a_larger_budget_fills_a_longer_link_unless_the_setting_caps_the_window() {
    for (max_window_bytes, shares) in [(None, 0.95..1.05), (Some(1 << 20), 0.06..0.09)] {
        let mut link = Link::with_budget(80, 150, 1 << 30);
        link.max_window_bytes = max_window_bytes;
        let gate = link.open(1, FAST);
        link.run(RUN_UP);
        let share = link.share_of(gate);
        assert!(shares.contains(&share), "{share}");
        assert!(link.gates[gate].window_bytes() <= max_window_bytes.unwrap_or(32 << 20) as u64);
    }
}

#[test]
fn idle_gates_hold_their_minimum_and_cost_nothing() {
    let mut link = Link::new(20, 200);
    link.open(100, FAST);
    link.producers[0].is_idle = true;
    assert_full_speed(&mut link);
    assert!(link.gates[..100].iter().all(|gate| gate.window_bytes() == MIN_CREDIT_BYTES));
}

#[test]
fn a_channel_that_falls_idle_gives_its_window_back_and_can_earn_it_again() {
    let mut link = Link::new(20, 200);
    let gate = assert_full_speed(&mut link);
    link.tick();
    assert!(link.share_of(gate) > 0.95, "a heartbeat slowed a busy channel");
    link.producers[0].is_idle = true;
    for _ in 0..2 {
        link.run(5);
        link.tick();
    }
    link.run(2);
    assert_eq!((link.gates[gate].window_bytes(), link.borrowed_bytes()), (MIN_CREDIT_BYTES, 0));
    link.producers[0].is_idle = false;
    link.run(RUN_UP);
    assert!(link.share_of(gate) > 0.95);
}

#[test]
fn unread_frames_stay_charged_when_the_connection_is_lost_and_their_slabs_return_after_them() {
    let mut link = Link::new(20, 200);
    for _ in 0..10 {
        let gate = link.open(1, FAST);
        link.run(RUN_UP / 2);
        link.gates[gate].bytes_per_second = STALLED;
    }
    link.run(2);
    link.lose_connection();
    let queued_bytes: u64 = link.gates.iter().map(|gate| gate.reader.queue().queued_bytes()).sum();
    assert_eq!(link.borrowed_bytes(), queued_bytes - 10 * MIN_CREDIT_BYTES);
    // A byte in a slab is charged once, not as credit too.
    assert!((queued_bytes..queued_bytes * 5 / 4).contains(&(link.lender.used_bytes() as u64)));
    assert!(link.lender.used_bytes() > (SLABS * 5 / 4) << 20);
    link.gates.clear();
    assert!(link.lender.used_bytes() <= (SLABS * 5 / 4) << 20);
}

#[test]
fn gates_that_never_read_hold_one_frame_each() {
    for (count, round_trip_ms, megabytes_per_second) in [(10, 1, 2000), (10, 20, 200), (200, 20, 180)] {
        let mut link = Link::new(round_trip_ms, megabytes_per_second);
        link.open(count, STALLED);
        link.run(RUN_UP);
        assert!(link.gates.iter().all(|gate| gate.reader.queue().queued_bytes() > 0));
        assert!(link.borrowed_bytes() <= count as u64 * (130 << 10));
        assert_full_speed(&mut link);
    }
}

#[test]
fn slow_gates_keep_their_pace_on_little_credit() {
    let mut link = Link::new(20, 200);
    link.open(20, 1e6);
    link.run(4 * RUN_UP);
    assert!(link.borrowed_bytes() <= 6 << 20, "{}", link.borrowed_bytes());
    let healthy = link.open(1, FAST);
    link.run(RUN_UP);
    assert!(link.share_of(healthy) > 0.85);
    let slow_share: f64 = (0..5).map(|gate| link.share_of(gate)).sum();
    assert!(slow_share * 200.0 > 0.8 * 5.0, "{slow_share}");
}

#[test]
fn a_gate_that_slows_down_gives_its_window_back() {
    let mut link = Link::new(20, 200);
    let gate = assert_full_speed(&mut link);
    link.gates[gate].bytes_per_second = 5e6;
    link.run(200);
    assert!(link.gates[gate].window_bytes() < 512 << 10, "{}", link.gates[gate].window_bytes());
}

/// Each gate in turn has the link to itself, and then stops.
#[test]
fn gates_that_stop_at_full_speed_leave_a_latecomer_most_of_the_link() {
    for (round_trip_ms, megabytes_per_second, cases) in
        [(1, 1880, &[(10, 0.95)][..]), (20, 191, &[(10, 0.95), (30, 0.6)])]
    {
        let mut link = Link::new(round_trip_ms, megabytes_per_second);
        for &(stopped, least_share) in cases {
            while link.gates.len() <= stopped {
                link.gates.iter_mut().for_each(|gate| gate.bytes_per_second = STALLED);
                link.open(1, FAST);
                link.run(RUN_UP);
            }
            let copied_bytes = link.gates[stopped].reader.queue().gauges().copied_bytes;
            let share = link.share_of(stopped);
            assert!(share > least_share, "{share} of the link beside {stopped} at {round_trip_ms} ms");
            assert_eq!(link.gates[stopped].reader.queue().gauges().copied_bytes, copied_bytes);
        }
    }
}

/// Each stalled channel's frames arrive in another slab, between those of the healthy one.
#[test]
fn stalled_channels_pin_a_bounded_part_of_the_slabs() {
    for (bytes_per_second, most_slabs) in [(STALLED, 15), (1e7, 26)] {
        let mut link = Link::new(2, 300);
        let healthy = assert_full_speed(&mut link);
        for _ in 0..SLABS + 4 {
            let gate = link.open(1, bytes_per_second);
            link.gates[gate].reader.set_window(Some(16 << 10));
            link.run(4);
            link.gates[gate].bytes_per_second = STALLED;
        }
        link.run(2);
        let named: usize =
            link.gates.iter().map(|gate| gate.reader.queue().gauges().receive_buffers as usize).sum();
        let pinned_slabs = link.slabs.pinned_bytes() >> 20;
        assert!((most_slabs - 2..=most_slabs + 2).contains(&pinned_slabs), "{pinned_slabs}");
        assert!(named >= pinned_slabs, "a pinned slab has no holder");
        assert!(link.share_of(healthy) > 0.95);
        assert_eq!(link.gates[healthy].reader.queue().gauges().copied_bytes, 0);
    }
}

/// A read that waits holds its memory, so these cannot each have a slab.
#[test]
fn more_connections_than_slabs_share_a_few_without_a_copy() {
    for record_bytes in [1000, 32 << 10] {
        let mut links = Vec::from_iter((0..SLABS + 8).map(|_| Link::new(2, 40)));
        let lender = Lender::new(256 << 20);
        let mut slabs = SlabPool::new(&lender, 1 << 20, SLABS, false).unwrap();
        slabs.set_most_whole_slabs(2);
        let mut run_all = |links: &mut [Link], round_trips| {
            for _ in 0..round_trips {
                for link in &mut *links {
                    std::mem::swap(&mut link.slabs, &mut slabs);
                    link.run(1);
                    std::mem::swap(&mut link.slabs, &mut slabs);
                    assert!(lender.used_bytes() <= (SLABS / 2) << 20);
                }
            }
            let totals = |gate: &Gate| (gate.read_bytes, gate.reader.queue().gauges().copied_bytes);
            Vec::from_iter(links.iter().map(|link| totals(&link.gates[0])))
        };
        for link in &mut links {
            link.set_record_bytes(record_bytes);
            link.open(1, FAST);
        }
        for (before, after) in run_all(&mut links, 4).into_iter().zip(run_all(&mut links, 10)) {
            assert!(after.0 > before.0 + 500_000 && after.1 == before.1, "{before:?}, {after:?}");
        }
    }
}

#[test]
fn the_first_records_of_a_channel_arrive_whole() {
    for record_bytes in [10_000, 100_000, 700_000] {
        let mut link = Link::new(1, 1000);
        link.set_record_bytes(record_bytes);
        let gate = link.open(1, STALLED);
        link.run(5);
        let chunk = link.gates[gate].reader.advance().unwrap();
        assert!(chunk.records > 0 && chunk.value == 0, "a record of {record_bytes} bytes was cut");
    }
}
