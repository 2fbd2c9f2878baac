//! Files and folders that are removed, replaced or changed under their writer.

use std::fs::{self, File};
use std::path::Path;

use tempfile::tempdir;
use tidegate::{Address, Node, Partition, Store};
use tidegate_testkit::deadline;

use crate::common::{drain, gate, segments};
use crate::{assert_whole, sample, store, write};

/// A writer that has put barriers 1 to 4 into several files.
fn begun(node: &Node, folder: &Path) -> Partition {
    let mut partition = node.partition("p").store(Store::new(folder).segment_bytes(200_000)).open().unwrap();
    write(&mut partition, 0, &sample(0, 400));
    node.stored("p").unwrap().sync().unwrap();
    assert!(segments(folder).len() > 4);
    partition
}

fn replace_with_copy(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Each is given one of the files.
type Mishap = (&'static str, fn(&Path));

const MISHAPS: [Mishap; 6] = [
    ("removed", |path| fs::remove_file(path).unwrap()),
    ("replaced", replace_with_copy),
    ("emptied", |path| _ = File::create(path).unwrap()),
    ("its folder removed", |path| fs::remove_dir_all(path.parent().unwrap()).unwrap()),
    ("its folder made anew", |path| {
        fs::remove_dir_all(path.parent().unwrap()).unwrap();
        fs::create_dir(path.parent().unwrap()).unwrap();
    }),
    ("its folder moved", |path| {
        let folder = path.parent().unwrap();
        fs::rename(folder, folder.with_extension("moved")).unwrap();
        fs::create_dir(folder).unwrap();
    }),
];

#[test]
fn a_writer_that_has_lost_a_file_does_not_finish() {
    let (_deadline, mut finished) = (deadline(), Vec::new());
    for (name, mishap) in MISHAPS {
        for (which, more_records) in [(0, 0), (2, 100), (usize::MAX, 0), (usize::MAX, 100)] {
            let (root, node) = (tempdir().unwrap(), Node::builder().start().unwrap());
            let folder = root.path().join("store");
            let mut partition = begun(&node, &folder);
            let paths = segments(&folder);
            mishap(&paths[which.min(paths.len() - 1)]);
            let written = (0..more_records).try_for_each(|_| partition.write(0, &[7; 10_000]));
            match written.and_then(|()| partition.finish().wait()) {
                Ok(()) => finished.push((name, which, more_records)),
                Err(error) => assert!(error.to_string().contains(folder.to_str().unwrap()), "{error}"),
            }
        }
    }
    assert_eq!(finished, []);
}

#[test]
fn nothing_is_freed_if_the_file_with_the_barrier_is_gone() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let _partition = begun(&node, folder.path());
    let mut paths = segments(folder.path());
    fs::remove_file(paths.pop().unwrap()).unwrap();
    let error = node.stored("p").unwrap().free_before_checkpoint(4).unwrap_err();
    assert!(error.to_string().contains("was removed or replaced"), "{error}");
    assert_eq!(segments(folder.path()), paths);
}

#[test]
fn a_writer_whose_folder_was_removed_leaves_its_successor_alone() {
    let (_deadline, root, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let (folder, stream) = (root.path().join("store"), sample(1, 50));
    let mut earlier = begun(&node, &folder);
    fs::remove_dir_all(&folder).unwrap();
    store(&folder, &stream);
    let files = || Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let before = files();

    let written = (0..100).try_for_each(|_| earlier.write(0, &[7; 10_000]));
    assert!(written.and_then(|()| earlier.finish().wait()).is_err());
    node.stored("p").unwrap().delete().unwrap();
    assert_eq!(files(), before);
    node.serve(&folder).unwrap();
    assert_whole(&drain(&mut gate(&node, &Address::this_node(), "p", 1))[0], &stream);
}
