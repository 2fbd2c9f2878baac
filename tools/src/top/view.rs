//! Draws the model and answers the keys. Only the visible lines are formatted.

use std::collections::HashSet;
use std::ops::ControlFlow;

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};

use super::bottleneck::{self, Bottleneck, HELD_BACK_SHARE};
use super::model::{Flow, Group, HISTORY, Member, Model, Watched};
use super::rows::{self, GroupId, Order, Row};
use crate::table::{or_dash, printable};
use crate::units;

const HEADER: [&str; 9] = ["NAME", "VIA", "REC/S", "BYTES/S", "HISTORY", "QUEUED", "CREDIT", "POOL", "WAIT"];
const HISTORY_COLUMN: usize = 4;

#[derive(Default)]
pub struct View {
    order: Order,
    unfolded: HashSet<GroupId>,
    /// The selected row. Drawing clamps it, and `first`, to the rows that exist.
    selected: usize,
    first: usize,
    page: usize,
    /// The selected row's group, and the row of its heading.
    selected_group: Option<(GroupId, usize)>,
}

impl View {
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let (page, selected) = (self.page, self.selected);
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Down | KeyCode::Char('j') => self.selected = selected.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.selected = selected.saturating_sub(1),
            KeyCode::PageDown => self.selected = selected.saturating_add(page),
            KeyCode::PageUp => self.selected = selected.saturating_sub(page),
            KeyCode::Home | KeyCode::Char('g') => self.selected = 0,
            KeyCode::End | KeyCode::Char('G') => self.selected = usize::MAX,
            KeyCode::Char('s') => self.order = self.order.next(),
            KeyCode::Enter | KeyCode::Char(' ') => match self.selected_group.clone() {
                Some((group, heading)) if self.unfolded.remove(&group) => self.selected = heading,
                Some((group, _)) => _ = self.unfolded.insert(group),
                None => {}
            },
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>, model: &Model) {
        let heights = [2, 1, 0, 2, 1].map(|height| match height {
            0 => Constraint::Fill(1),
            _ => Constraint::Length(height),
        });
        let [verdict, header, body, detail, keys] = Layout::vertical(heights).areas(frame.area());
        let found = bottleneck::find(model);
        frame.render_widget(Paragraph::new(verdict_lines(model, found.as_ref())), verdict);
        let columns = columns(body);
        let titles = HEADER.map(String::from);
        draw_cells(frame, header, &columns, titles, Style::new().reversed());

        let rows = rows::all(model, self.order, &self.unfolded);
        self.page = usize::from(body.height).max(1);
        self.selected = self.selected.min(rows.len().saturating_sub(1));
        self.first = (self.first.min(rows.len().saturating_sub(self.page)))
            .clamp(self.selected.saturating_sub(self.page - 1), self.selected);
        let visible = rows.iter().enumerate().skip(self.first);
        for ((index, (address, row)), area) in visible.zip(body.rows()) {
            draw_row(frame, area, &columns, address, row, found.as_ref());
            if index == self.selected {
                frame.render_widget("›".bold(), area);
                let text = Paragraph::new(printable(&details(address, row)));
                frame.render_widget(text.wrap(Wrap { trim: true }).dim(), detail);
            }
        }
        self.selected_group = rows.get(self.selected).and_then(|(address, row)| {
            let above = rows[..=self.selected].iter();
            let heading = above.map(|row| &row.1).rposition(|row| matches!(row, Row::Group(_)));
            Some((((*address).into(), row.group()?.key.clone()), heading?))
        });
        let help = format!(
            " q quit   ↑↓ PgUp PgDn move   Enter fold   s sort: {}   line {} of {}",
            self.order.name(),
            rows.len().min(self.selected + 1),
            rows.len(),
        );
        frame.render_widget(Paragraph::new(help).reversed(), keys);
    }
}

fn verdict_lines(model: &Model, found: Option<&Bottleneck<'_>>) -> Vec<Line<'static>> {
    let groups = || model.watched().flat_map(|node| &node.groups);
    if let Some(found) = found {
        let [who, effect] = found.describe().map(|text| printable(&text));
        let first = format!("Bottleneck: {who}").red().bold();
        vec![first.into(), format!("            {effect}").into()]
    } else if groups().next().is_none() {
        vec!["Waiting for a node with a partition or a gate.".into()]
    } else if groups().all(|group| group.flow.rates.is_none()) {
        vec!["Measuring.".into()]
    } else {
        vec!["No consumer holds a watched writer back.".green().into()]
    }
}

/// The left edge and the width of each column. The name and the history share what is left over.
fn columns(body: Rect) -> Vec<Rect> {
    let history = (body.width.saturating_sub(56) / 3).min(HISTORY as u16);
    let widths = [6, 6, 7, history, 7, 7, 4, 4].map(Constraint::Length);
    let all = [Constraint::Fill(1)].into_iter().chain(widths);
    Layout::horizontal(all).spacing(1).split(body).to_vec()
}

fn draw_cells(frame: &mut Frame<'_>, area: Rect, columns: &[Rect], cells: [String; 9], style: Style) {
    frame.buffer_mut().set_style(area, style);
    for (index, (cell, column)) in cells.into_iter().zip(columns).enumerate() {
        let line = match index {
            0 | 1 => Line::from(cell),
            _ => Line::from(cell).right_aligned(),
        };
        let place = Rect::new(column.x, area.y, column.width, area.height);
        let is_cut = line.width() > usize::from(place.width);
        frame.render_widget(line, place);
        if is_cut {
            frame.render_widget(Line::from("…").right_aligned(), place);
        }
    }
}

fn draw_row(
    frame: &mut Frame<'_>,
    area: Rect,
    columns: &[Rect],
    address: &str,
    row: &Row<'_>,
    found: Option<&Bottleneck<'_>>,
) {
    let history = usize::from(columns[HISTORY_COLUMN].width);
    let is_pressed =
        |group: &Group, flow: &Flow| !group.key.is_gate && flow.waiting_share() >= HELD_BACK_SHARE;
    let (cells, is_culprit, is_pressed, style) = match *row {
        Row::Node(node) => {
            let line = format!(" {}", printable(&node_line(node)));
            return frame.render_widget(line.cyan().bold(), area);
        }
        Row::Failed(cause) => {
            return frame.render_widget(printable(&format!(" {address}: {cause}")).red(), area);
        }
        Row::Hidden(_, count) => {
            return frame.render_widget(format!("    … {count} more").dim(), area);
        }
        Row::Group(group) => {
            let reader = found.and_then(|found| found.reader);
            (
                group_cells(group, history),
                reader.is_some_and(|(_, gate)| std::ptr::eq(gate, group)),
                is_pressed(group, &group.flow),
                Style::new().bold(),
            )
        }
        Row::Member(group, member) => (
            member_cells(group, member, history),
            found.is_some_and(|found| std::ptr::eq(found.subpartition, member)),
            is_pressed(group, &member.flow),
            Style::new(),
        ),
    };
    let style = match (is_culprit, is_pressed) {
        (true, _) => style.red(),
        (_, true) => style.yellow(),
        _ => style,
    };
    draw_cells(frame, area, columns, cells, style);
}

fn node_line(node: &Watched) -> String {
    let metrics = &node.metrics;
    let mut parts = vec![node.title()];
    parts.extend(metrics.addresses.first().cloned());
    parts.push(format!(
        "memory {} of {}",
        units::bytes(metrics.used_bytes as f64),
        units::bytes(metrics.budget_bytes as f64)
    ));
    let finished = node.groups.iter().filter_map(|group| group.pool.filter(|pool| pool.finished));
    let finished_bytes = finished.map(|pool| pool.charged_bytes).reduce(u64::saturating_add);
    parts
        .extend(finished_bytes.map(|bytes| format!("{} in finished partitions", units::bytes(bytes as f64))));
    parts.extend(metrics.driver.map(|driver| driver.to_string()));
    let borrowers = || node.groups.iter().filter(|group| group.flow.borrowed_bytes > 0);
    if let Some(most) = borrowers().max_by_key(|group| group.flow.borrowed_bytes) {
        let lent_bytes: f64 = borrowers().map(|group| group.flow.borrowed_bytes as f64).sum();
        parts.push(format!(
            "credit {}, most in gate {}",
            units::bytes(lent_bytes),
            printable(&most.key.name)
        ));
    }
    parts.join("  ")
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn sparkline(flow: &Flow, width: usize) -> String {
    const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let recent = flow.history.iter().skip(flow.history.len().saturating_sub(width));
    let peak = recent.clone().copied().fold(0.0, f32::max);
    let level = |&rate: &f32| match rate {
        0.0 => '·',
        // The full-height block is left out, so that neighbouring rows do not touch.
        _ => LEVELS[(rate / peak * 6.0).round() as usize],
    };
    recent.map(level).collect()
}

fn cells(name: String, via: String, flow: &Flow, history: usize, last: [String; 2]) -> [String; 9] {
    let tight = |text: String| text.replace(' ', "");
    let rate = |text: Option<String>| text.map_or("-".into(), tight);
    let [pool, wait] = last;
    [
        printable(&name),
        via,
        rate(flow.rates.map(|rates| units::count(rates.records))),
        rate(flow.rates.map(|rates| units::bytes(rates.bytes))),
        sparkline(flow, history),
        tight(units::bytes(flow.queued_bytes as f64)),
        rate(flow.credit_bytes.map(|bytes| units::bytes(bytes as f64))),
        pool,
        wait,
    ]
}

fn group_cells(group: &Group, history: usize) -> [String; 9] {
    let mut transports = group.members.iter().filter_map(|m| m.transport.as_deref());
    let via = match transports.next() {
        Some(first) if transports.any(|other| other != first) => Some("mixed"),
        only => only,
    };
    let kind = if group.key.is_gate { "gate" } else { "out" };
    let last = [
        group.pool.map(|pool| percent(pool.used_share)).unwrap_or_default(),
        percent(group.flow.waiting_share()),
    ];
    let held = group.pool.filter(|pool| pool.finished).map(|pool| units::bytes(pool.charged_bytes as f64));
    let note = held.map(|held| format!(" (finished, {held})")).unwrap_or_default();
    let name = format!("  {kind} {}{note}", group.key.name);
    cells(name, or_dash(via), &group.flow, history, last)
}

fn member_cells(group: &Group, member: &Member, history: usize) -> [String; 9] {
    let index = member.subpartition;
    let keeps = if member.kept_buffers > 0 { " (keeps records)" } else { "" };
    let (name, wait) = match group.key.is_gate {
        true => (format!("    [{index}] {}", member.partition), String::new()),
        false => (
            format!("    [{index}] {}{keeps}", member.peer.as_deref().unwrap_or("")),
            percent(member.flow.waiting_share()),
        ),
    };
    let via = match member.ended {
        true => "ended".into(),
        false => or_dash(member.transport.as_ref()),
    };
    cells(name, via, &member.flow, history, [String::new(), wait])
}

fn held_credit(flow: &Flow) -> String {
    match flow.borrowed_bytes {
        0 => String::new(),
        bytes => format!(" Holds {} of credit.", units::bytes(bytes as f64)),
    }
}

/// The selected row in full, for what its columns cut off.
fn details(address: &str, row: &Row<'_>) -> String {
    match *row {
        Row::Node(node) => {
            let note = node.metrics.driver_note.as_deref().unwrap_or_default();
            format!("{}, watched at {address}. {note}", node.title())
        }
        Row::Failed(cause) => cause.into(),
        Row::Group(group) | Row::Hidden(group, _) => {
            let (name, count) = (&group.key.name, group.members.len());
            match group.pool.map(|pool| units::bytes(pool.charged_bytes as f64)) {
                None => format!(
                    "Gate {name}. Channels: {count}.{} WAIT is its time without input.",
                    held_credit(&group.flow)
                ),
                Some(held) => format!(
                    "Partition {name}. Subpartitions: {count}. Holds {held}. WAIT is its time back-pressured."
                ),
            }
        }
        Row::Member(group, member) => format!(
            "{}[{}] {} {}.{}",
            member.partition,
            member.subpartition,
            if group.key.is_gate { "from" } else { "to" },
            member.peer.as_deref().unwrap_or("a place not known yet"),
            held_credit(&member.flow),
        ),
    }
}
