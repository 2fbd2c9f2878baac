//! Holds a connection's messages back while its peer has many task events to handle. Each channel may have
//! its own number of them unhandled, and together those could be more than a peer lets wait.

use std::collections::{BTreeMap, VecDeque};

use super::connections::{Action, ConnectionId};
use crate::limits;
use crate::proto::ConnectionCommand;
use crate::proto::message::Message;

/// The task events that one connection may have unhandled.
const WINDOW_EVENTS: usize = limits::MESSAGE_BACKLOG_BYTES / 8 / limits::EVENT_BYTES;

#[derive(Default)]
struct EventWindow {
    unhandled_events: usize,
    /// It starts with a task event. The peer handles messages in order, so all others may as well wait here.
    held: VecDeque<Action>,
}

/// The windows of the connections that have carried a task event.
#[derive(Default)]
pub(super) struct EventWindows {
    windows: BTreeMap<ConnectionId, EventWindow>,
    released: VecDeque<Action>,
}

/// The connection that `action` writes to, and the message if it is just one.
fn addressed(action: &Action) -> Option<(ConnectionId, Option<&Message>)> {
    match action {
        Action::Unix(id, message, _) | Action::Tcp(id, ConnectionCommand::Send(message)) => {
            Some((*id, Some(message)))
        }
        Action::Tcp(id, _) => Some((*id, None)),
        _ => None,
    }
}

fn is_task_event(action: &Action) -> bool {
    matches!(addressed(action), Some((_, Some(Message::TaskEvent { .. }))))
}

impl EventWindows {
    /// The next action that may be carried out: one that was held, or else one of `actions`.
    pub(super) fn next(&mut self, actions: &mut VecDeque<Action>) -> Option<Action> {
        self.released
            .pop_front()
            .or_else(|| std::iter::from_fn(|| actions.pop_front()).find_map(|it| self.pass(it)))
    }

    fn pass(&mut self, action: Action) -> Option<Action> {
        let window = match (&action, addressed(&action)) {
            (Action::Disconnect(id, _), _) => {
                self.windows.remove(id);
                return Some(action);
            }
            // Two nodes whose windows are both full must still hear from each other.
            (_, None | Some((_, Some(Message::TaskEventHandled { .. })))) => return Some(action),
            (_, Some((id, _))) if is_task_event(&action) => self.windows.entry(id).or_default(),
            (_, Some((id, _))) => match self.windows.get_mut(&id) {
                Some(window) => window,
                None => return Some(action),
            },
        };
        if window.held.is_empty() && (window.unhandled_events < WINDOW_EVENTS || !is_task_event(&action)) {
            window.unhandled_events += usize::from(is_task_event(&action));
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
