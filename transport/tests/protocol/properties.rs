//! The fuzz targets, on seeded input.

use crate::{hostile, seeds};

fn check(count: u64, target: fn(&[u8]) -> usize) {
    let mut accepted = 0;
    let all = seeds::for_each(count, |mut rng| {
        let mut input = vec![0; rng.usize(..2048)];
        rng.fill(&mut input);
        accepted += target(&input) as u64;
    });
    assert!(!all || accepted > count / 10, "the input hardly gets past the first check: {accepted}");
}

#[test]
fn a_connection_delivers_what_was_sent_or_names_the_fault() {
    check(1000, hostile::frames::run);
}

#[test]
fn a_handshake_is_understood_or_refused() {
    check(1000, hostile::handshake::run);
}

#[test]
fn records_split_as_the_format_says() {
    check(2000, hostile::records::run);
}

#[test]
fn no_word_of_a_region_leads_out_of_bounds() {
    check(1000, hostile::region::run);
}

#[test]
fn a_forged_log_ends_each_channel_without_a_panic_or_a_hang() {
    check(500, hostile::stored::run);
}
