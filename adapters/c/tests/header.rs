//! The committed header is what the source generates. `TIDEGATE_WRITE_HEADER=1` writes it anew.

use std::path::Path;

#[test]
fn the_header_is_fresh() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate();
    let (mut generated, path) = (Vec::new(), folder.join("tidegate.h"));
    bindings.unwrap().write(&mut generated);
    if std::env::var_os("TIDEGATE_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == generated, "run this test with TIDEGATE_WRITE_HEADER=1");
}
