//! What users save and give back: checkpointed states, positions and addresses.

#![no_main]

use tidegate::{Address, ErrorKind, InputState, Position};

const STATES: [&[u8]; 3] = [
    include_bytes!("../../engine/tests/input/data/state-v1.bin"),
    include_bytes!("../../engine/tests/input/data/state-v2.bin"),
    include_bytes!("../../engine/tests/input/data/state-v3.bin"),
];

/// Each patch is a place, the number of bytes to take out there, and the bytes to put in.
fn check_state(version: u8, patches: &[(u16, u8, &[u8])]) {
    let recorded = STATES[usize::from(version) % STATES.len()];
    let mut bytes = recorded[..recorded.len() - 4].to_vec();
    for &(at, removed, added) in patches {
        let at = usize::from(at) % (bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + usize::from(removed)), added.iter().copied());
    }
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    match InputState::from_bytes(&bytes) {
        Ok(state) => {
            assert!(InputState::from_bytes(&state.to_bytes()).unwrap() == state);
            std::hint::black_box((state.records(), state.size_bytes()));
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidState),
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u16, u8, &[u8])>, &str)| {
    let (version, patches, text) = input;
    check_state(version, &patches);
    if let Ok(position) = text.parse::<Position>() {
        assert_eq!(position.to_string().parse::<Position>().unwrap(), position);
    }
    if let Ok(address) = text.parse::<Address>() {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
});
