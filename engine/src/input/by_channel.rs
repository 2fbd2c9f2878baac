//! Vectors with an item for each channel.

/// Sets the item of `channel`, which is the next number or one that is used again.
pub(super) fn put<T>(items: &mut Vec<T>, channel: usize, item: T) {
    if channel == items.len() { items.push(item) } else { items[channel] = item }
}
