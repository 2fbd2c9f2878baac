//! Holds a consumer's messages back while its peer has many task events to handle. Each channel may have
//! its own number of them unhandled, and together those could be more than a peer lets wait.

use std::collections::{BTreeMap, VecDeque};

use super::connections::{Action, ConnectionId};
use crate::limits;
use crate::proto::ConnectionCommand::{Close, Send};
use crate::proto::message::Message::{self, *};

/// The task events that one connection may have unhandled.
const WINDOW_EVENTS: usize = limits::MESSAGE_BACKLOG_BYTES / 8 / limits::EVENT_BYTES;

#[derive(Default)]
struct EventWindow {
    unhandled_events: usize,
    /// A task event, and all that must stay in order behind it.
    held: VecDeque<Action>,
}

#[derive(Default)]
pub(super) struct EventWindows {
    windows: BTreeMap<ConnectionId, EventWindow>,
    released: VecDeque<Action>,
}

/// If the node takes `action` as a consumer: its connection, and whether it is a task event. Its answers as
/// a producer never wait, so a peer cannot make them pile up here, and two full windows cannot block each other.
fn as_consumer(action: &Action) -> Option<(ConnectionId, bool)> {
    match action {
        Action::Unix(id, message, _) | Action::Tcp(id, Send(message)) => match message {
            TaskEvent { .. } => Some((*id, true)),
            Open { .. } | Message::Close { .. } | Hold { .. } => Some((*id, false)),
            Gate { .. } | GateForwarded { .. } | GateGone { .. } => Some((*id, false)),
            Parked { .. } | Seeking { .. } | Opened { .. } | Refused { .. } | TaskEventHandled { .. } => None,
            Memory { .. } | MemoryGone { .. } | Durable { .. } | Announce { .. } | Held { .. } => None,
        },
        // `Receive` never waits. It sends nothing, and its signal entry may have another owner later.
        Action::Tcp(id, Close { .. }) => Some((*id, false)),
        _ => None,
    }
}

fn is_task_event(action: &Action) -> bool {
    matches!(as_consumer(action), Some((_, true)))
}

impl EventWindows {
    /// The next action that may be carried out: one that was held, or else one of `actions`.
    pub(super) fn next(&mut self, actions: &mut VecDeque<Action>) -> Option<Action> {
        let mut new = std::iter::from_fn(|| actions.pop_front());
        self.released.pop_front().or_else(|| new.find_map(|action| self.pass(action)))
    }

    fn pass(&mut self, action: Action) -> Option<Action> {
        if let Action::Disconnect(id, _) = &action {
            self.windows.remove(id);
        }
        let Some((id, is_event)) = as_consumer(&action) else { return Some(action) };
        let window = self.windows.entry(id).or_default();
        if window.held.is_empty() && (window.unhandled_events < WINDOW_EVENTS || !is_event) {
            window.unhandled_events += usize::from(is_event);
            return Some(action);
        }
        window.held.push_back(action);
        None
    }

    /// The peer has handled one task event, so the next may go, with whatever follows it.
    pub(super) fn on_handled(&mut self, id: ConnectionId) {
        let Some(window) = self.windows.get_mut(&id) else { return };
        match window.held.pop_front() {
            Some(event) => self.released.push_back(event),
            None => window.unhandled_events = window.unhandled_events.saturating_sub(1),
        }
        self.released.extend(std::iter::from_fn(|| window.held.pop_front_if(|it| !is_task_event(it))));
    }

    /// The node stops. It drops the task events that wait, and sends the rest.
    pub(super) fn stop(&mut self) {
        let held = std::mem::take(&mut self.windows).into_values().flat_map(|window| window.held);
        self.released.extend(held.filter(|action| !is_task_event(action)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tidegate_shm::{Lender, ReadySet, Signal};

    use super::*;
    use crate::Durability;
    use crate::proto::ConnectionCommand::Receive;
    use crate::proto::{Announcement, GateCredit, Inbound};

    /// A channel that opened before its first `Durable` would count as not stored, and so as durable.
    #[test]
    fn a_stores_news_does_not_wait_behind_the_task_events_of_its_node() {
        let (channel, durability) = (1, Durability { below: 0, has_stopped: false });
        let answers = [
            Message::Seeking { channel },
            Message::Durable { channel, durability },
            Message::Opened { channel, opening: Default::default() },
            Message::Announce { channel, announcement: Announcement { body: vec![], position: 0, flags: 0 } },
            Message::Held { channel, checkpoint: 1, durability },
        ];
        let events = vec![Message::TaskEvent { channel: 2, payload: vec![] }; WINDOW_EVENTS + 1];
        let send = |message: &Message| Action::Tcp(1, Send(message.clone()));
        let mut actions = events.iter().chain(&answers).map(send).collect();
        let mut windows = EventWindows::default();
        let sent = std::iter::from_fn(|| match windows.next(&mut actions)? {
            Action::Tcp(_, Send(message)) => Some(message),
            _ => None,
        });
        assert_eq!(Vec::from_iter(sent.skip(WINDOW_EVENTS)), answers);
    }

    /// A channel that closed meanwhile would give up its entry, and the late command would take that from its next owner.
    #[test]
    fn a_channel_gets_its_signal_entry_at_once_though_its_request_waits() {
        let signal = Signal::new(&Arc::new(ReadySet::new(1).unwrap()), 0).unwrap();
        let (inbound, _) = Inbound::new(signal.clone(), signal, GateCredit::new(&Lender::new(0), None));
        let event = || Send(TaskEvent { channel: 2, payload: vec![] });
        let commands = std::iter::repeat_with(event).take(WINDOW_EVENTS + 1).chain([
            Receive { channel: 1, entry: 1, inbound: inbound.into() },
            Send(Open { channel: 1, partition: "p".into(), request: Default::default() }),
        ]);
        let mut actions = commands.map(|command| Action::Tcp(1, command)).collect();
        let mut windows = EventWindows::default();
        let passed = Vec::from_iter(std::iter::from_fn(|| windows.next(&mut actions)).skip(WINDOW_EVENTS));
        assert!(matches!(passed[..], [Action::Tcp(_, Receive { .. })]));
    }
}
