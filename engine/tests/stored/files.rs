//! What lies in the folder, who may use it, and what damage gives.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

use tempfile::tempdir;
use tidegate::{Address, ErrorKind, Node, Position, Store};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, first_error, gate, on_every_transport, segments};
use crate::{read_from, sample, store};

#[test]
fn a_name_never_becomes_a_path_and_the_files_are_private() {
    let (_deadline, root) = (deadline(), tempdir().unwrap());
    let (folder, long) = (root.path().join("new/store"), "n".repeat(255));
    let mut names = ["../escape", "/etc/tide", ".", "a\0b", "Größe\n", &long];
    let node = Node::builder().start().unwrap();
    for name in names {
        let mut partition = node.partition(name).store(&folder).open().unwrap();
        partition.write(0, name.as_bytes()).unwrap();
        partition.finish().wait().unwrap();
    }
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&folder), folder.parent().unwrap().read_dir().unwrap().count()), (0o700, 1));
    assert!(folder.read_dir().unwrap().all(|entry| mode(&entry.unwrap().path()) == 0o600));

    let node = Node::builder().start().unwrap();
    names.sort_unstable();
    assert_eq!(Vec::from_iter(node.serve(&folder).unwrap().iter().map(|served| served.name())), names);
    for name in names {
        assert_eq!(drain(&mut gate(&node, &Address::this_node(), name, 1)), [[Got::record(name), Got::END]]);
    }
}

#[test]
fn a_second_writer_and_an_early_server_are_refused_with_the_cause() {
    let (_deadline, folder) = (deadline(), tempdir().unwrap());
    let (node, other) = (Node::builder().start().unwrap(), Node::builder().start().unwrap());
    let refusal = |replace| {
        other.partition("p").store(Store::new(folder.path()).replace(replace)).open().unwrap_err().to_string()
    };
    assert_eq!(other.serve(folder.path()).unwrap_err().kind(), ErrorKind::PartitionNotFound);
    let partition = node.partition("p").store(folder.path()).open().unwrap();
    assert!(refusal(true).contains("another writer has it"));
    assert!(other.serve(folder.path()).unwrap_err().to_string().contains("still being written"));
    partition.finish().wait().unwrap();
    assert!(refusal(true).contains("a node serves it"));
    drop(node);
    assert!(refusal(false).contains("stored there already"));
    assert_eq!(
        drain(&mut other.serve(folder.path()).map(|_| gate(&other, &Address::this_node(), "p", 1)).unwrap()),
        [[Got::END]]
    );
}

/// What a consumer gets before its error, which must be a front of `stream`, and that error.
#[track_caller]
fn read_damaged(pair: &Pair, stream: &[Got]) -> (usize, String) {
    let mut got = read_from(pair, 0, Position::START);
    let Some(Got::Failed(reason)) = got.pop() else { panic!("there was no error") };
    assert!(stream.starts_with(&got));
    (got.len(), reason)
}

#[test]
fn a_changed_byte_a_shortened_file_and_a_missing_one_give_whole_records_and_then_the_cause() {
    let stream = sample(0, 400);
    on_every_transport(|pair| {
        for (which, cause) in [
            (2, "checksum"),
            (2, "shortened"),
            (usize::MAX, "shortened"),
            (2, "missing"),
            (usize::MAX, "missing"),
        ] {
            let folder = tempdir().unwrap();
            store(Store::new(folder.path()).segment_bytes(300_000), &stream);
            let paths = segments(folder.path());
            let path = &paths[which.min(paths.len() - 1)];
            let (file, len) =
                (File::options().write(true).open(path).unwrap(), path.metadata().unwrap().len());
            match cause {
                "checksum" => file.write_all_at(&[!fs::read(path).unwrap()[len as usize / 2]], len / 2),
                "shortened" => file.set_len(len - 1),
                _ => fs::remove_file(path),
            }
            .unwrap();
            let served = pair.producer.serve(folder.path()).unwrap().remove(0);
            let (count, reason) = read_damaged(pair, &stream);
            assert!(count > 50 && reason.contains(cause) && reason.contains(".segment"), "{count}: {reason}");
            served.close().unwrap();
        }
    });
}

#[test]
fn a_file_that_is_emptied_while_it_is_served_is_an_error_and_no_signal() {
    let (_deadline, folder, pair, stream) =
        (deadline(), tempdir().unwrap(), Pair::new(Via::Shm), sample(0, 400));
    store(folder.path(), &stream);
    pair.producer.serve(folder.path()).unwrap();
    File::create(&segments(folder.path())[0]).unwrap();
    assert!(read_damaged(&pair, &stream).1.contains("shortened"));
}

#[test]
fn a_file_of_another_kind_or_version_is_refused_by_name() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    store(folder.path(), &sample(0, 10));
    let path = &segments(folder.path())[0];
    let mut later = fs::read(path).unwrap();
    later[8] = 3;
    for (bytes, cause) in
        [(&later[..], "format version 3"), (b"text\r\n", "not a segment"), (b"", "inside its header")]
    {
        fs::write(path, bytes).unwrap();
        let error = node.serve(folder.path()).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::InvalidState
                && text.contains(cause)
                && text.contains(path.to_str().unwrap()),
            "{text}"
        );
    }
}

#[test]
fn each_partition_of_a_folder_is_served_or_refused_alone() {
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Shm));
    let writer = Node::builder().start().unwrap();
    let open = |name| writer.partition(name).store(folder.path()).open().unwrap();
    open("headless").finish().wait().unwrap();
    writer.stored("headless").unwrap().close().unwrap();
    File::create(&segments(folder.path())[0]).unwrap();
    ["taken", "whole"].into_iter().for_each(|name| open(name).finish().wait().unwrap());
    let (live, _taken) = (open("live"), pair.producer.partition("taken").open().unwrap());
    let serve = || {
        Vec::from_iter(
            pair.producer.serve(folder.path()).unwrap().iter().map(|served| served.name().to_owned()),
        )
    };

    assert_eq!(serve(), ["whole"]);
    assert_eq!(drain(&mut pair.gate("whole", 1)), [[Got::END]]);
    for (name, cause) in [("headless", "inside its header"), ("live", "still being written")] {
        let error = first_error(&mut pair.gate(name, 1)).to_string();
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
    live.finish().wait().unwrap();
    assert_eq!(serve(), ["live"]);
    assert_eq!(drain(&mut pair.gate("live", 1)), [[Got::END]]);
}

#[test]
fn a_sync_puts_what_was_flushed_into_the_files_and_leaves_the_writer_open() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let mut partition = node.partition("p").store(folder.path()).open().unwrap();
    let stored = node.stored("p").unwrap();
    for record in [b"first record", b"later record"] {
        partition.write(0, record).unwrap();
        partition.flush();
        stored.sync().unwrap();
        assert!(fs::read(&segments(folder.path())[0]).unwrap().ends_with(record));
    }
    fs::remove_file(&segments(folder.path())[0]).unwrap();
    assert!(stored.sync().unwrap_err().to_string().contains("was removed"));
    assert!(partition.finish().wait().is_err());
}

#[test]
fn the_outcome_of_each_partition_names_it() {
    let (_deadline, folder) = (deadline(), tempdir().unwrap());
    let (writer, node) = (Node::builder().start().unwrap(), Node::builder().start().unwrap());
    let _live = writer.partition("live").store(folder.path()).open().unwrap();
    store(folder.path(), &sample(0, 10));
    let [Err(live), Ok(whole)] = &node.serve_each(folder.path()).unwrap()[..] else { panic!("one of each") };
    assert!(live.to_string().contains("\"live\"") && whole.name() == "p", "{live}");
}
