//! Stored partitions on a disk that takes writes and then fails to keep them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::task::Poll;
use std::time::Duration;

use nix::libc;
use tempfile::tempdir;
use tidegate::{
    AbortReason, Address, Barrier, CheckpointMode, ErrorKind, Event, Input, InputBuilder, InputEvent,
    InputItem, Node, Partition, Result, Stage, StageItem, Store,
};
use tidegate_testkit::{become_user, can_run, has_root, role};

use crate::common::{Via, gate};
use crate::support::assert_error;
use crate::support::each;
use crate::support::process::{isolated, run};
use crate::support::seccomp::{forbid, stall_syncs};
use crate::support::stream::Stream;

fn open(node: &Node, store: Store) -> Result<Partition> {
    node.partition("p").store(store.segment_bytes(200_000)).open()
}

/// Writes about a megabyte and a barrier, twice.
fn write(partition: &mut Partition) -> Result<()> {
    (1..=2).try_for_each(|id| {
        Stream::new(1, 20_000).write(partition, 0, 100)?;
        partition.emit(&Event::Barrier(Barrier::new(id, 0)))
    })
}

fn first_segment(folder: &Path) -> Option<PathBuf> {
    let mut paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_str().unwrap().ends_with("-0000000000.segment"))
}

/// From now on, on this thread and those that it starts.
fn fail_every_sync() {
    [libc::SYS_fsync, libc::SYS_fdatasync].into_iter().for_each(|syscall| forbid(syscall, libc::EIO));
}

#[test]
fn a_writer_frees_nothing_and_does_not_finish_while_no_sync_succeeds() {
    isolated(&[], [Via::Thread], |_| {
        fail_every_sync();
        for keep_bytes in [u64::MAX, 300_000] {
            let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
            let mut partition = open(&node, Store::new(folder.path()).keep_bytes(keep_bytes)).unwrap();
            let written = write(&mut partition);
            let freed = node.stored("p").unwrap().free_before_checkpoint(2);
            assert!(first_segment(folder.path()).is_some());
            let synced = node.stored("p").unwrap().sync();
            for outcome in [freed, synced, written.and_then(|()| partition.finish().wait())] {
                assert_error(&outcome.unwrap_err(), ErrorKind::Os, &["os error 5"]);
            }
        }
    });
}

#[test]
fn a_folder_is_synced_when_it_is_freed_deleted_or_replaced() {
    isolated(&[], [Via::Thread], |_| {
        let [served, replaced] = [(); 2].map(|()| {
            let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
            let mut partition = open(&node, Store::new(folder.path())).unwrap();
            write(&mut partition).and_then(|()| partition.finish().wait()).unwrap();
            folder
        });
        fail_every_sync();
        let node = Node::builder().start().unwrap();
        let replacing = open(&node, Store::new(replaced.path()).replace(true)).map(drop);
        assert_error(&replacing.unwrap_err(), ErrorKind::Os, &["os error 5"]);

        let kept = Node::builder().start().unwrap().serve(replaced.path()).unwrap().remove(0).metrics();
        assert!(kept.complete && first_segment(replaced.path()).is_some(), "{kept:?}");

        // Nothing in the files says whether their writer lived to sync them.
        let stored = node.serve(served.path()).unwrap().remove(0);
        let freed = stored.free_before_checkpoint(2);
        assert!(first_segment(served.path()).is_some());
        for outcome in [freed, stored.delete()] {
            assert_error(&outcome.unwrap_err(), ErrorKind::Os, &["os error 5"]);
        }
    });
}

#[test]
fn the_name_of_a_folder_that_was_there_already_is_synced_even_if_its_parent_cannot_be_read() {
    isolated(&[], [Via::Thread], |_| {
        if nix::unistd::geteuid().is_root() {
            become_user(60_301);
        }
        let parent = tempdir().unwrap();
        let store = |name| {
            let (node, folder) = (Node::builder().start().unwrap(), parent.path().join(name));
            fs::create_dir(&folder).unwrap();
            open(&node, Store::new(folder)).unwrap().finish().wait()
        };
        fs::set_permissions(&parent, Permissions::from_mode(0o300)).unwrap();
        let synced = store("one");
        forbid(libc::SYS_syncfs, libc::EIO);
        let unsynced = store("other");
        fs::set_permissions(&parent, Permissions::from_mode(0o700)).unwrap();
        synced.unwrap();
        assert_error(&unsynced.unwrap_err(), ErrorKind::Os, &["os error 5"]);
    });
}

/// The kernel reports a failed write-back to the descriptors that were open when it failed, and to
/// later ones only until one has been told.
#[test]
fn a_failed_write_back_is_reported_though_another_descriptor_saw_it_first() {
    const OWN_MOUNTS: &[&str] = &["unshare", "-m"];
    let needs = "test -w /dev/loop-control && command -v mkfs.ext4";
    if role().is_none() && !(has_root() && can_run(&[OWN_MOUNTS, &["sh", "-c", needs]].concat())) {
        return;
    }
    isolated(OWN_MOUNTS, [Via::Thread], |_| {
        let folders = [(); 2].map(|()| tempdir().unwrap());
        let [backing, disk] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
        run(&format!("mount -t tmpfs -o size=16m tmpfs {backing}"));
        run(&format!("mkfs.ext4 -q -b 4096 -N 64 -E nodiscard,lazy_journal_init=0 {backing}/image 32m"));
        // Only the blocks of file data are left without room behind them.
        run(&format!("fallocate -l 6m {backing}/image"));
        run(&format!("mount -o loop {backing}/image {disk}"));
        fs::write(format!("{disk}/spacer"), vec![1; 4 << 20]).unwrap();
        run(&format!("sync -f {disk}"));
        fs::write(format!("{backing}/filler"), vec![1; 16 << 20]).unwrap_err();

        let node = Node::builder().start().unwrap();
        let mut partition = open(&node, Store::new(disk)).unwrap();
        let written = write(&mut partition);
        // This writes everything out.
        node.stored("p").unwrap().free_before_checkpoint(3).unwrap_err();
        let mut paths = Vec::from_iter(fs::read_dir(disk).unwrap().map(|entry| entry.unwrap().path()));
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "segment"));
        paths.sort();
        paths.pop();
        paths.iter().for_each(|path| _ = File::open(path).unwrap().sync_all());
        fs::remove_file(format!("{backing}/filler")).unwrap();

        let outcome = written.and_then(|()| partition.finish().wait());
        drop(node);
        // The loop device lets go of its file a moment later.
        run(&format!("umount -l {disk} {backing}"));
        assert_error(&outcome.unwrap_err(), ErrorKind::Os, &[disk]);
    });
}

#[test]
fn a_checkpoint_whose_barrier_cannot_be_synced_does_not_complete() {
    isolated(&[], [Via::Thread], |_| {
        let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
        fail_every_sync();
        let mut partition = open(&node, Store::new(folder.path())).unwrap();
        let mut input = Input::builder(gate(&node, &Address::this_node(), "p", 1)).open().unwrap();
        // The second barrier blocks the channel, so the input cannot read on to the store's failure.
        (1..=2).for_each(|id| _ = partition.emit(&Event::Barrier(Barrier::new(id, 0))));
        let mut outcomes = Vec::new();
        let error = loop {
            match input.next() {
                Ok(Some(InputItem::Event(InputEvent::Snapshot(_)))) => {}
                Ok(Some(InputItem::Event(InputEvent::Aborted { id, reason, .. }))) => {
                    outcomes.push((id, reason))
                }
                Ok(other) => panic!("{other:?}"),
                Err(error) => break error,
            }
        };
        assert_eq!(outcomes[0], (1, AbortReason::NotDurable { channel: 0 }));
        assert_error(&error, ErrorKind::ProducerFailed, &["os error 5"]);
    });
}

/// Runs `test` on an unaligned input whose channel 0 is stored and has delivered barrier 1, which never reaches
/// the disk. Channel 1 comes from the partition that `test` is given.
fn with_unsynced_barrier(test: impl FnOnce(&mut Input, &mut Partition)) {
    isolated(&[], [Via::Thread], |_| {
        let (folder, node, here) =
            (tempdir().unwrap(), Node::builder().start().unwrap(), Address::this_node());
        let stall = stall_syncs();
        let mut stored = open(&node, Store::new(folder.path())).unwrap();
        let mut other = node.partition("other").open().unwrap();
        let gate = node.gate().channel(&here, "p", 0).channel(&here, "other", 0).open().unwrap();
        let mut input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1).open().unwrap();
        stored.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        read_until_it_waits_for(&mut input, [false, true]);
        test(&mut input, &mut other);
        drop(stall);
    });
}

/// Until the metrics say that checkpoint 1 waits for exactly these channels.
fn read_until_it_waits_for(input: &mut Input, channels: [bool; 2]) {
    loop {
        match input.next_timeout(Duration::from_millis(1)) {
            Poll::Pending | Poll::Ready(Ok(Some(InputItem::Event(InputEvent::Snapshot(_))))) => {}
            other => panic!("{other:?}"),
        }
        let gate = input.handle().metrics();
        let awaited = gate.channels.iter().map(|channel| !channel.checkpoint_wait.is_zero());
        if gate.pending_checkpoint == Some(1) && awaited.eq(channels) {
            return;
        }
    }
}

#[test]
fn the_metrics_name_the_channel_whose_disk_a_checkpoint_waits_for() {
    with_unsynced_barrier(|input, other| {
        other.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        read_until_it_waits_for(input, [true, false]);
    });
}

#[test]
fn cancelling_a_channel_whose_barrier_is_not_synced_aborts_the_checkpoint() {
    with_unsynced_barrier(|input, other| {
        input.cancel(0).unwrap();
        other.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        let Some(InputItem::Event(outcome)) = input.next().unwrap() else { panic!("an outcome is due") };
        let expected = AbortReason::NotDurable { channel: 0 };
        assert!(matches!(outcome, InputEvent::Aborted { reason, .. } if reason == expected), "{outcome:?}");
    });
}

#[test]
fn a_stage_reads_on_and_completes_no_checkpoint_while_its_output_is_not_synced() {
    isolated(&[], [Via::Thread], |_| {
        let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
        let stall = stall_syncs();
        let (mut source, mut stage) = storing_stage(&node, Store::new(folder.path()), |input| input);
        source.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        source.emit(&Event::Watermark(5)).unwrap();
        assert!(matches!(next_event(&mut stage), InputEvent::Snapshot(_)));
        assert!(matches!(next_event(&mut stage), InputEvent::Watermark(5)));
        // This also passes the watermark on, while the output still takes it.
        assert!(stage.try_next().is_pending());
        drop(stall);
        let (outcome, expected) = (next_event(&mut stage), AbortReason::OutputNotDurable { output: 0 });
        assert!(matches!(outcome, InputEvent::Aborted { reason, .. } if reason == expected), "{outcome:?}");
    });
}

/// A source of barriers, and a stage that reads it and stores its output.
fn storing_stage(
    node: &Node,
    store: Store,
    configure: fn(InputBuilder) -> InputBuilder,
) -> (Partition, Stage) {
    let source = node.partition("source").open().unwrap();
    let input = configure(Input::builder(gate(node, &Address::this_node(), "source", 1)));
    (source, Stage::open(input, [node.partition("p").store(store).open().unwrap()]).unwrap())
}

#[track_caller]
fn next_event(stage: &mut Stage) -> InputEvent {
    match stage.next().unwrap() {
        Some((StageItem::Event(event), _)) => event,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_stage_completes_no_checkpoint_whose_barrier_its_output_has_refused() {
    each([CheckpointMode::ExactlyOnce, CheckpointMode::Unaligned], |mode| {
        let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
        let mut earlier = node.partition("p").store(folder.path()).open().unwrap();
        earlier.emit(&Event::Barrier(Barrier::new(5, 0))).unwrap();
        earlier.finish().wait().unwrap();
        node.stored("p").unwrap().close().unwrap();

        let unaligned = |input: InputBuilder| input.mode(CheckpointMode::Unaligned).consumers(1);
        let configure = if mode == CheckpointMode::Unaligned { unaligned } else { |input| input };
        let (mut source, mut stage) = storing_stage(&node, Store::new(folder.path()).append(true), configure);
        source.emit(&Event::Barrier(Barrier::new(3, 0))).unwrap();
        assert!(matches!(next_event(&mut stage), InputEvent::Snapshot(_)));
        assert_eq!(stage.next().unwrap_err().kind(), ErrorKind::InvalidArgument);
        let (outcome, expected) = (next_event(&mut stage), AbortReason::OutputNotDurable { output: 0 });
        assert!(matches!(outcome, InputEvent::Aborted { reason, .. } if reason == expected), "{outcome:?}");
    });
}

#[test]
fn a_slow_snapshot_does_not_count_against_the_alignment_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(200);
    each([()], |()| {
        let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
        let (mut source, mut stage) =
            storing_stage(&node, Store::new(folder.path()), |input| input.alignment_timeout(TIMEOUT));
        source.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        assert!(matches!(next_event(&mut stage), InputEvent::Snapshot(_)));
        std::thread::sleep(TIMEOUT);
        assert!(matches!(next_event(&mut stage), InputEvent::Completed(_)));
    });
}

#[test]
fn no_timer_comes_while_a_stage_that_has_ended_waits_for_its_disk() {
    isolated(&[], [Via::Thread], |_| {
        let (folder, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
        let _stall = stall_syncs();
        let (mut source, mut stage) = storing_stage(&node, Store::new(folder.path()), |input| input);
        source.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        let _finish = source.finish();
        while !matches!(next_event(&mut stage), InputEvent::Finished { .. }) {}
        while stage.try_next().is_ready() {}
        stage.set_timer(std::time::Instant::now());
        assert!(stage.try_next().is_pending());
    });
}
