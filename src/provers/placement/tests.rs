use super::*;
use crate::filecoin::{Circuit, Kind::*, SectorSize};

const GIB: u64 = 1 << 30;

fn key(kind: Kind) -> KeyId {
    KeyId { circuit: Circuit { kind, size: SectorSize::GiB32 }, derived: false }
}

fn want(kind: Kind) -> Want<'static> {
    let (least, most) = if kind == WinningPost { (GIB / 16, 2 * GIB) } else { (6 * GIB, 75 * GIB) };
    let goal = Goal::Prove(Step::Quotient);
    Want {
        goal,
        key: key(kind),
        least,
        most,
        avoid: &[],
        alone: false,
        may_load: true,
        is_kept_out: false,
        behind: 0,
    }
}

fn idle(kind: Kind, bytes: u64) -> Held {
    let residency = Some(Residency { bytes, streams: bytes < 50 * GIB, has_side_lane: false });
    Held { key: key(kind), bytes, residency, running: Vec::new(), leaving: false }
}

fn busy(kind: Kind, bytes: u64) -> Held {
    Held { running: vec![Step::Quotient], ..idle(kind, bytes) }
}

fn loading(kind: Kind, bytes: u64) -> Held {
    Held { residency: None, ..idle(kind, bytes) }
}

fn view<const N: usize>(gib: u64, keys: [Held; N]) -> ProverView {
    ProverView {
        in_service: true,
        memory: Memory::private(gib * GIB),
        keys: keys.into(),
        ..ProverView::default()
    }
}

fn run(task: usize, prover: usize) -> Option<Move> {
    Some(Move::Run { task, prover })
}

fn load(task: usize, prover: usize, room: u64) -> Option<Move> {
    Some(Move::Load { task, prover, room })
}

fn evict(prover: usize, keys: &[usize]) -> Option<Move> {
    Some(Move::Evict { prover, keys: keys.into() })
}

#[test]
fn a_task_goes_to_a_prover_that_has_its_key_or_else_to_the_roomiest_that_can_hold_it() {
    let (porep, jobs) = (&[want(Porep)], &[key(Porep)]);
    assert_eq!(place(&[view(80, []), view(9, [idle(Porep, 8 * GIB)])], porep, jobs), run(0, 1));
    let room = share(23 * GIB, Porep);
    assert_eq!(place(&[view(9, []), view(23, []), view(4, [])], porep, jobs), load(0, 1, room));
    let away = ProverView { in_service: false, ..view(23, []) };
    assert_eq!(place(&[view(4, []), away], porep, jobs), None);
}

#[test]
fn a_prover_to_avoid_is_the_last_resort() {
    let wary = &[Want { avoid: &[0], ..want(Porep) }];
    let holder = || view(9, [idle(Porep, 8 * GIB)]);
    assert_eq!(place(&[holder(), holder()], wary, &[]), run(0, 1));
    assert_eq!(place(&[holder(), view(4, [])], wary, &[]), run(0, 0));
}

#[test]
fn a_winning_post_waits_for_no_load_no_task_and_no_eviction() {
    let full = share(9 * GIB, Porep);
    let leaving = Held { leaving: true, ..busy(Porep, full) };
    let waiting = &[want(WindowPost), want(WinningPost)];
    for other in [loading(WindowPost, full), busy(WindowPost, full), leaving] {
        let taken = ProverView {
            is_exclusive: true,
            ..view(9, [other.clone(), idle(WinningPost, GIB / 4)])
        };
        assert_eq!(place(&[taken], waiting, &[]), run(1, 0));
        assert_eq!(place(&[view(9, [other])], waiting, &[]), load(1, 0, 320 << 20));
    }
}

#[test]
fn a_key_is_a_guest_where_there_is_room_and_evicts_only_where_there_is_none() {
    let (window, winning) = (&[want(WindowPost)], || idle(WinningPost, GIB / 4));
    let room = share(80 * GIB, Porep) - 55 * GIB;
    assert_eq!(place(&[view(80, [busy(Porep, 55 * GIB)])], window, &[]), load(0, 0, room));
    let mut small = view(23, [winning(), busy(Porep, 22 * GIB)]);
    assert_eq!(place(&[small.clone()], window, &[]), evict(0, &[1]));

    // While that one clears, no second prover does, and its own tasks do not bring the key back.
    small.keys[1].leaving = true;
    let views = &[small, view(23, [busy(Porep, 22 * GIB)])];
    let waiting = &[want(WindowPost), want(WindowPost), want(Porep)];
    assert_eq!(place(views, waiting, &[WindowPost, Porep, Porep].map(key)), None);
}

#[test]
fn a_key_stays_while_a_job_of_a_higher_rank_wants_it() {
    let (views, jobs) = (&[view(9, [idle(WindowPost, 8 * GIB)])], [WindowPost, Porep].map(key));
    let later = Want { behind: 1, ..want(Porep) };
    assert_eq!(place(views, &[later], &jobs), None);
    assert_eq!(place(views, &[want(Porep)], &jobs[1..]), evict(0, &[0]));
}

#[test]
fn one_job_spreads_only_to_empty_provers_and_several_take_what_others_can_spare() {
    let (first, snaps) = (|| view(23, [busy(Snap, 22 * GIB)]), &[want(Snap), want(Snap)]);
    let other = || view(23, [idle(Porep, 22 * GIB)]);
    assert_eq!(place(&[first(), other()], snaps, &[key(Snap)]), None);
    assert_eq!(
        place(&[first(), view(23, [])], snaps, &[key(Snap)]),
        load(0, 1, share(23 * GIB, Snap))
    );
    assert_eq!(place(&[first(), other()], snaps, &[Snap, Snap].map(key)), evict(1, &[0]));
    assert_eq!(place(&[first(), other()], snaps, &[Snap, Snap, Porep].map(key)), None);

    let warming = &[view(23, [loading(Snap, 22 * GIB)]), view(23, [])];
    assert_eq!(place(warming, &snaps[..1], &[key(Snap)]), None);
}

#[test]
fn a_side_lane_takes_sums_beside_a_quotient() {
    let mut held = busy(Porep, 22 * GIB);
    let waiting = &[want(Porep), Want { goal: Goal::Prove(Step::Sums), ..want(Porep) }];
    assert_eq!(place(&[view(23, [held.clone()])], waiting, &[]), None);
    held.residency.as_mut().unwrap().has_side_lane = true;
    assert_eq!(place(&[view(23, [held])], waiting, &[]), run(1, 0));
}

#[test]
fn a_guest_that_gets_nearly_all_the_tasks_is_given_all_the_room() {
    let mut crowded = view(80, [idle(WindowPost, 68 * GIB), idle(Porep, 8 * GIB)]);
    crowded.recent = vec![key(Porep); MAJORITY - 1];
    assert_eq!(place(&[crowded.clone()], &[want(Porep)], &[]), run(0, 0));
    crowded.recent.push(key(Porep));
    assert_eq!(place(&[crowded.clone()], &[want(Porep)], &[]), evict(0, &[0, 1]));
    let small = ProverView { recent: crowded.recent, ..view(9, [idle(Porep, 8 * GIB)]) };
    assert_eq!(place(&[small], &[want(Porep)], &[]), run(0, 0));
}

#[test]
fn a_task_that_lost_a_worker_runs_alone() {
    let waiting = &[Want { alone: true, ..want(Porep) }, want(Snap)];
    let keys = [idle(Porep, 8 * GIB), idle(Snap, 8 * GIB), busy(WindowPost, 8 * GIB)];
    let mut crowded = view(80, keys);
    assert_eq!(place(&[crowded.clone()], waiting, &[]), None);
    crowded.keys.pop();
    assert_eq!(place(&[crowded.clone()], waiting, &[]), run(0, 0));
    assert_eq!(place(&[ProverView { is_exclusive: true, ..crowded }], &waiting[1..], &[]), None);
}

#[test]
fn a_preload_takes_only_free_room_and_a_load_on_request_evicts() {
    let views = &[view(23, []), view(23, [idle(Porep, 22 * GIB)]), view(4, [])];
    let next = |goal: Goal| place(views, &[Want { goal, ..want(Snap) }], &[]);
    assert_eq!(next(Goal::Preload(0)), load(0, 0, share(23 * GIB, Snap)));
    assert_eq!(next(Goal::Preload(1)), Some(Move::Skip { task: 0 }));
    assert_eq!(next(Goal::Load(1)), evict(1, &[0]));
    assert_eq!(next(Goal::Load(2)), Some(Move::Skip { task: 0 }));
}

#[test]
fn a_key_that_cannot_be_read_stays_where_it_is_and_is_loaded_nowhere_else() {
    let (unread, jobs) =
        (&[Want { may_load: false, avoid: &[0], ..want(Porep) }], &[key(Porep); 2]);
    assert_eq!(place(&[view(23, [busy(Porep, 8 * GIB)]), view(23, [])], unread, jobs), None);
    let recent = vec![key(Porep); MAJORITY];
    let outgrown = ProverView { recent, ..view(80, [idle(Porep, 8 * GIB)]) };
    assert_eq!(place(&[outgrown, view(23, [])], unread, jobs), run(0, 0));
}

/// A card of 23 GiB with 6 GiB of headroom, of which other programs hold `others` GiB.
fn shared<const N: usize>(others: u64, keys: [Held; N]) -> ProverView {
    let held = keys.iter().map(|held| held.bytes).sum();
    let memory = Memory {
        held,
        spare: (23 - others) * GIB - held,
        headroom: 6 * GIB,
        ..Memory::private(23 * GIB)
    };
    ProverView { memory, ..view(23, keys) }
}

#[test]
fn a_key_leaves_the_headroom_or_else_takes_its_least_or_else_waits() {
    let next = |others: u64| place(&[shared(others, [])], &[want(Porep)], &[]);
    assert_eq!(next(0), load(0, 0, share(23 * GIB, Porep) - 6 * GIB));
    assert_eq!(next(10), load(0, 0, 7 * GIB - (320 << 20)));
    assert_eq!([next(12), next(16)], [load(0, 0, 6 * GIB), load(0, 0, 6 * GIB)]);
    assert_eq!(next(17), None);
    assert_eq!(place(&[shared(17, [idle(Porep, 6 * GIB)])], &[want(Porep)], &[]), run(0, 0));
    assert_eq!(place(&[shared(20, [])], &[want(WinningPost)], &[]), load(0, 0, 320 << 20));
    assert_eq!(place(&[shared(0, [idle(Porep, 16 * GIB)])], &[want(Snap)], &[]), evict(0, &[0]));
}

#[test]
fn a_busy_key_grows_once_a_neighbour_has_left() {
    let next = |others: u64| {
        let recent = vec![key(Porep); MAJORITY];
        place(
            &[ProverView { recent, ..shared(others, [idle(Porep, 6 * GIB)]) }],
            &[want(Porep)],
            &[],
        )
    };
    assert_eq!([next(15), next(10), next(0)], [run(0, 0), run(0, 0), evict(0, &[0])]);
}

#[test]
fn winning_post_keys_beyond_the_last_make_room_for_a_key_that_has_no_other() {
    let circuit = Circuit { kind: WinningPost, size: SectorSize::GiB64 };
    let other =
        || Held { key: KeyId { circuit, derived: false }, ..idle(WinningPost, GIB * 3 / 4) };
    let keys = || [other(), idle(WinningPost, GIB / 2), idle(Snap, 5 * GIB)];
    assert_eq!(place(&[view(8, keys())], &[want(Porep)], &[]), evict(0, &[2]));
    assert_eq!(place(&[view(7, keys())], &[want(Porep)], &[]), evict(0, &[2, 0]));
}

#[test]
fn a_task_that_is_kept_out_waits_and_a_preload_is_skipped() {
    let (views, kept_out) =
        (&[view(23, [idle(Porep, 8 * GIB)])], || Want { is_kept_out: true, ..want(Porep) });
    assert_eq!(place(views, &[kept_out()], &[]), None);
    assert_eq!(
        place(views, &[Want { goal: Goal::Preload(0), ..kept_out() }], &[]),
        Some(Move::Skip { task: 0 })
    );
}
